"""Keeps padded average pools away from CUDA's channels-last kernel.

In many releases of torch, that kernel's gradient is silently wrong (pytorch/pytorch#188344).
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ChannelsFirstPools(TorchFunctionMode):
    """Replaces the function, since some models call it without a module."""

    was_needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.avg_pool2d or not _is_padded(*args, **kwargs):
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.was_needed = True
        return _pool_channels_first(*args, **kwargs)


def _is_padded(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> bool:
    return input.dim() == 4 and any([padding] if isinstance(padding, int) else padding)


def _pool_channels_first(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # `contiguous` would leave the strides of 1×1 maps, by which torch chooses the kernel.
    pooled = F.avg_pool2d(input.clone(memory_format=torch.contiguous_format), *args, **kwargs)
    is_channels_last = input.is_contiguous(memory_format=torch.channels_last)
    return pooled.contiguous(memory_format=torch.channels_last) if is_channels_last else pooled

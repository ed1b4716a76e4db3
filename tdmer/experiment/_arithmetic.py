"""How a network's forward pass is computed: the precision, and the CPU's faster convolution."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tdmer.experiment._fused_resnet import fused_resnets
from tdmer.models._registry import is_cifar_resnet
from tdmer.ops import _convolution
from tdmer.ops._backends import CPU_LEVELS, backend_name


def best_precision(device: torch.device, backbone: str) -> str:
    """bf16 where the hardware multiplies in it, unless the CPU's fused float32 kernel is faster."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_fused = is_cifar_resnet(backbone) and backend_name(device) in CPU_LEVELS
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and not is_fused
    return "bf16" if has_bf16 else "fp32"


def forward_in(
    precision: str, network: Callable[[Tensor], Any], images: Tensor, may_fuse: bool = True
) -> Any:
    """The outputs are never bf16, so that no loss is. Fused layers call none of torch's."""
    if precision != "bf16":
        if images.device.type != "cpu":
            return network(images)
        is_fused = may_fuse and not torch.compiler.is_compiling()
        with _WinogradConvolutions(), fused_resnets() if is_fused else nullcontext():
            return network(images)
    with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
        outputs = network(images)
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, outputs)


class _WinogradConvolutions(TorchFunctionMode):
    """Replaces the function, not the modules, so it reaches every backbone."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # nn.Conv2d passes the stride, padding, dilation and groups by position.
        is_plain = func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1)
        if is_plain and not torch.is_autocast_enabled("cpu") and _convolution.takes(*args[:3]):
            return _convolution.convolve(*args[:3])
        return func(*args, **(kwargs or {}))

"""BatchNorm for the cases that torch refuses: across CPU processes, and over a single value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OwnBatchNorm(TorchFunctionMode):
    """Intercepts `F.batch_norm` instead of replacing modules, so timm's layers are covered too."""

    def __init__(self, across_processes: bool) -> None:
        super().__init__()
        total = _SumOverProcesses.apply if across_processes else torch.clone
        self._batch_norm = partial(_batch_norm, total)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.forward(ctx, gradient)


def _batch_norm(
    total: Callable[..., Tensor],
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    # bf16 is too coarse to hold the number of values exactly.
    dtype, x = x.dtype, x.to(torch.promote_types(x.dtype, torch.float32))
    other_dims = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    own_count = x.new_full((x.shape[1],), x.numel() // x.shape[1])
    sums, count = total(torch.stack([x.sum(other_dims), own_count]))
    mean, count = sums / count, count.detach()
    centred = x - mean.view(per_channel)
    variance = total(centred.square().sum(other_dims)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1).clamp_min(1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    normalised = centred * scale.view(per_channel)
    return (normalised if bias is None else normalised + bias.view(per_channel)).to(dtype)

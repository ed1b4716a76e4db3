"""3×3 convolution on a CPU in Winograd's form, with its gradients. The twin is F.conv2d."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from tdmer.ops._backends import CPU_LEVELS, _native_module, backend_name
from tdmer.ops._library import _register

CHANNELS = (16, 32, 64, 128)  # with more, the transformed weights outgrow the cache


def suits_winograd(maps: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _are_maps(maps)
        and _is_float32(weight, (maps.shape[1], maps.shape[1], 3, 3))
        and (bias is None or _is_float32(bias, (maps.shape[1],)))
    )


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.conv2d with a padding of 1, for tensors that it `takes`. The result is channels-last."""
    return _Convolution.apply(channels_last(maps), weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(maps if weight.requires_grad else None, weight)
        return _convolve(maps, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight = ctx.saved_tensors
        of_maps, of_weight, of_bias = ctx.needs_input_grad
        gradient = channels_last(gradient)
        transposed, correlate = _convolve, _correlate
        if torch.is_grad_enabled():  # a second derivative is wanted, which only torch has
            transposed, correlate = _twin_convolve, _twin_correlate
        return (
            transposed(gradient, weight.flip(2, 3).transpose(0, 1), None) if of_maps else None,
            correlate(maps, gradient) if of_weight else None,
            gradient.sum((0, 2, 3)) if of_bias else None,
        )


def _twin_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(maps, weight, bias, padding=1)


def _twin_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    shape = maps.shape[1], maps.shape[1], 3, 3
    return conv2d_weight(maps, shape, gradient, padding=1)


def _is_float32(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32 and tensor.shape == shape


def _are_maps(maps: Tensor) -> bool:
    is_shaped = maps.dim() == 4 and maps.shape[1] in CHANNELS and maps.numel() > 0
    return is_shaped and _is_float32(maps, maps.shape)


def _allocate_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not suits_winograd(maps, weight, bias):
        raise ValueError(
            f"Expected float32 maps and 3×3 weights on the CPU, of {CHANNELS} channels."
        )
    return torch.empty_like(maps, memory_format=torch.channels_last)


@torch.autocast("cpu", enabled=False)
def _run_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _allocate_convolve(maps, weight, bias)
    if backend_name("cpu") not in CPU_LEVELS:
        return out.copy_(_twin_convolve(maps, weight, bias))
    bias = None if bias is None else bias.contiguous()
    maps, weight = channels_last(maps), channels_last(weight)
    launch("convolve", maps, *addresses(maps, weight, bias, out))
    return out


def _allocate_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    if not (_are_maps(maps) and _is_float32(gradient, maps.shape)):
        raise ValueError(f"Expected like float32 maps on the CPU, of {CHANNELS} channels.")
    return channels_last(maps.new_empty(maps.shape[1], maps.shape[1], 3, 3))


@torch.autocast("cpu", enabled=False)
def _run_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    out = _allocate_correlate(maps, gradient)
    if backend_name("cpu") not in CPU_LEVELS:
        return out.copy_(_twin_correlate(maps, gradient))
    maps, gradient = channels_last(maps), channels_last(gradient)
    launch("correlate", maps, *addresses(maps, gradient, out))
    return out


_convolve = _register(
    "_convolve(Tensor maps, Tensor weight, Tensor? bias) -> Tensor",
    _run_convolve,
    _allocate_convolve,
)
_correlate = _register(
    "_correlate(Tensor maps, Tensor gradient) -> Tensor", _run_correlate, _allocate_correlate
)


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def launch(name: str, maps: Tensor, *arguments: Any) -> None:
    """Calls a method of the native Convolver for maps of this shape."""
    kernels, threads = _kernels(backend_name("cpu")), torch.get_num_threads()
    count, channels, height, width = maps.shape
    workspace = maps.new_empty(kernels.workspace_bytes(channels, threads), dtype=torch.uint8)
    convolver = _native_module().Convolver(  # type: ignore[union-attr]
        kernels, (count, height, width, channels), threads, workspace.data_ptr()
    )
    getattr(convolver, name)(*arguments)


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


@functools.cache
def _kernels(level: str) -> Any:
    return _native_module().convolution_kernels(level)  # type: ignore[union-attr]


WINOGRAD_OPS = torch.ops.tdmer._convolve, torch.ops.tdmer._correlate

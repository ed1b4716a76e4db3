"""3×3 convolution on a CPU in Winograd's form, with its gradients. The twin is F.conv2d."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from tdmer.ops._backends import CPU_LEVELS, _native_module, backend_name
from tdmer.ops._library import _register

CHANNELS = (16, 32, 64, 128)  # of the native kernels; with more, their weights outgrow the cache
_TILE, _PATCH = 4, 6

# A wider layer's 36 products are large enough for torch's own matrix product, within these limits.
_MOST_WIDE_CHANNELS, _MOST_WIDE_VALUES = 512, 1 << 23  # since all its points are in memory at once
_LEAST_FILL = 0.7  # the share of its tiles' pixels that lie within the maps


def suits_winograd(maps: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Wide maps must be channels-last, or the result's layout would depend on the batch size."""
    if not _can_convolve(maps, weight, bias):
        return False
    return maps.shape[1] in CHANNELS or maps.is_contiguous(memory_format=torch.channels_last)


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.conv2d with a padding of 1, where `suits_winograd`. The result is channels-last."""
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


def _can_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _are_maps(maps)
        and _is_float32(weight, (maps.shape[1], maps.shape[1], 3, 3))
        and (bias is None or _is_float32(bias, (maps.shape[1],)))
    )


def _are_maps(maps: Tensor) -> bool:
    if not (maps.dim() == 4 and maps.numel() > 0 and _is_float32(maps, maps.shape)):
        return False
    return maps.shape[1] in CHANNELS or _are_wide(maps)


def _are_wide(maps: Tensor) -> bool:
    """Whether the layer is wide, and the maps have enough pixels to repay its transforms."""
    count, channels, height, width = maps.shape
    fill = height * width / ((height + -height % _TILE) * (width + -width % _TILE))
    is_repaid = fill >= _LEAST_FILL and count * height * width >= channels
    is_within = max(CHANNELS) < channels <= _MOST_WIDE_CHANNELS
    return is_repaid and is_within and maps.numel() <= _MOST_WIDE_VALUES


def _needs_twin(maps: Tensor) -> bool:
    """The transforms would magnify the error of a matrix product of reduced precision."""
    matmul = getattr(torch.backends.mkldnn, "matmul", None)  # which older torch lacks
    precision = matmul.fp32_precision if matmul else torch.get_float32_matmul_precision()
    is_exact = precision in ("none", "ieee", "highest")
    return backend_name("cpu") not in CPU_LEVELS or (_are_wide(maps) and not is_exact)


def _allocate_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _can_convolve(maps, weight, bias):
        raise ValueError("Expected float32 maps and 3×3 weights on the CPU that suit Winograd.")
    return torch.empty_like(maps, memory_format=torch.channels_last)


@torch.autocast("cpu", enabled=False)
def _run_convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _allocate_convolve(maps, weight, bias)
    if _needs_twin(maps):
        return out.copy_(_twin_convolve(maps, weight, bias))
    if _are_wide(maps):
        out.copy_(_wide_convolve(maps, weight))
        return out if bias is None else out.add_(bias[:, None, None])
    bias = None if bias is None else bias.contiguous()
    maps, weight = channels_last(maps), channels_last(weight)
    launch("convolve", maps, *addresses(maps, weight, bias, out))
    return out


def _allocate_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    if not (_are_maps(maps) and _is_float32(gradient, maps.shape)):
        raise ValueError("Expected like float32 maps on the CPU that suit Winograd.")
    return channels_last(maps.new_empty(maps.shape[1], maps.shape[1], 3, 3))


@torch.autocast("cpu", enabled=False)
def _run_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    out = _allocate_correlate(maps, gradient)
    if _needs_twin(maps):
        return out.copy_(_twin_correlate(maps, gradient))
    if _are_wide(maps):
        return out.copy_(_wide_correlate(maps, gradient))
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


# Wide layers.


def _wide_convolve(maps: Tensor, weight: Tensor) -> Tensor:
    count, channels, height, width = maps.shape
    of_patches, of_taps, of_tiles = _transforms()
    taps, points = weight.permute(2, 3, 0, 1).reshape(9, -1), _points(maps, of_patches)
    products = torch.empty_like(points)
    # A few of the weights' points at a time, so that they are still in the cache.
    for rows, values, out in zip(*(x.split(6) for x in (of_taps, points, products)), strict=True):
        torch.bmm(values, (rows @ taps).view(-1, channels, channels).mT, out=out)
    down, across = -(-height // _TILE), -(-width // _TILE)
    tiles = (of_tiles.T @ products.flatten(1)).view(_TILE, _TILE, count, down, across, channels)
    pixels = tiles.permute(2, 3, 0, 4, 1, 5).reshape(count, _TILE * down, _TILE * across, channels)
    return pixels[:, :height, :width].permute(0, 3, 1, 2)


def _wide_correlate(maps: Tensor, gradient: Tensor) -> Tensor:
    of_patches, of_taps, of_tiles = _transforms()
    factors = of_taps, _points(gradient, of_tiles), _points(maps, of_patches)
    taps = maps.new_zeros(3, 3, maps.shape[1], maps.shape[1])
    for rows, slopes, values in zip(*(x.split(6) for x in factors), strict=True):
        taps.view(9, -1).addmm_(rows.T, (slopes.mT @ values).flatten(1))
    return taps.permute(2, 3, 0, 1)


def _points(maps: Tensor, transform: Tensor) -> Tensor:
    """(36, tiles, channels), from each tile or from the patch around it, as the transform takes."""
    side, (channels, height, width) = math.isqrt(transform.shape[1]), maps.shape[1:]
    margin = (side - _TILE) // 2
    margins = 0, 0, margin, margin + -width % _TILE, margin, margin + -height % _TILE
    squares = F.pad(maps.permute(0, 2, 3, 1), margins).unfold(1, side, _TILE).unfold(2, side, _TILE)
    points = transform @ squares.permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1)
    return points.view(_PATCH**2, -1, channels)


def _transforms() -> list[Tensor]:
    """To the 36 points: from a patch, from the 9 taps, and from a tile's gradient.

    They are Bᵀ, G and A of csrc/cpu/winograd_tiles.h, applied along both sides.
    """
    of_patch = [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
    divisors = {0: 4, 1: -6, -1: -6, 2: 24, -2: 24}  # by point; the sixth is infinity
    of_taps = [*([x**n / by for n in range(3)] for x, by in divisors.items()), [0, 0, 1]]
    of_tile = [*([x**n for n in range(_TILE)] for x in divisors), [0, 0, 0, 1]]
    sides = (
        torch.tensor(x, dtype=torch.float32, device="cpu") for x in (of_patch, of_taps, of_tile)
    )
    return [torch.kron(x, x) for x in sides]


# A stage of a ResNet on a CPU, with BatchNorm, shortcuts and ReLU inside the convolutions.
#
# csrc/cpu/residual_chain.h says what a chain of units computes, and so does `twin` below.


class Unit(NamedTuple):
    """A convolution and its BatchNorm. Once that is folded, `shift` is a bias and the rest None."""

    weight: Tensor | None  # None in the first unit, which is given its convolution's result
    scale: Tensor | None
    shift: Tensor | None
    mean: Tensor | None
    variance: Tensor | None


def infer_chain(
    maps: Tensor, shortcut: Tensor | None, units: Sequence[Unit], epsilon: float
) -> Tensor:
    """With the running statistics, and without gradients."""
    maps, shortcut = channels_last(maps), _dense(shortcut)
    convolved, kept = ([torch.empty_like(maps) for _ in range(2)] for _ in range(2))
    all_maps = [maps, *(convolved[i % 2] for i in range(1, len(units)))]
    all_kept = [kept[i // 2 % 2] if _ends_block(i, units) else None for i in range(len(units))]
    units = [unit._replace(weight=_dense(unit.weight)) for unit in units]
    statistics = maps.new_empty(len(units), 4, maps.shape[1])
    fields = _fields(units, all_maps, all_kept, statistics)
    launch("chain_forward", maps, fields, *addresses(shortcut), False, 0.0, epsilon)
    return kept[(len(units) - 1) // 2 % 2]


def train_chain(
    maps: Tensor, shortcut: Tensor | None, units: Sequence[Unit], momentum: float, epsilon: float
) -> Tensor:
    """With the batch's statistics, toward which the running ones move."""
    running = [(unit.mean, unit.variance) for unit in units]
    learnt = [x for unit in units for x in (_dense(unit.weight), unit.scale, unit.shift)]
    return _Train.apply(running, momentum, epsilon, channels_last(maps), _dense(shortcut), *learnt)


def twin(
    maps: Tensor,
    shortcut: Tensor | None,
    units: Sequence[Unit],
    epsilon: float,
    momentum: float | None = None,
) -> Tensor:
    """`train_chain` if there is a momentum, and otherwise `infer_chain`."""
    for i, (weight, scale, shift, mean, variance) in enumerate(units):
        if weight is not None:
            maps = F.conv2d(maps, weight, padding=1)
        if scale is not None:
            is_training = momentum is not None
            maps = F.batch_norm(
                maps, mean, variance, scale, shift, is_training, momentum or 0.0, epsilon
            )
        elif shift is not None:
            maps = maps + shift[:, None, None]
        if _ends_block(i, units):
            shortcut = maps = (maps if shortcut is None else maps + shortcut).relu()
        else:
            maps = maps.relu()
    return maps


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        running: list[tuple[Tensor, Tensor]],
        momentum: float,
        epsilon: float,
        maps: Tensor,
        shortcut: Tensor | None,
        *learnt: Tensor | None,
    ) -> Tensor:
        units = _units(learnt, running)
        all_maps = [maps, *(torch.empty_like(maps) for _ in units[1:])]
        kept = [
            torch.empty_like(maps) if _ends_block(i, units) else None for i in range(len(units))
        ]
        statistics = maps.new_empty(len(units), 4, maps.shape[1])
        fields = _fields(units, all_maps, kept, statistics)
        launch("chain_forward", maps, fields, *addresses(shortcut), True, momentum, epsilon)
        ctx.epsilon, ctx.count = epsilon, len(units)
        ctx.save_for_backward(statistics, shortcut, *all_maps, *kept, *learnt)
        return kept[-1]  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A hook that stores these, such as `save_on_cpu`, may change their layout.
        count, (statistics, shortcut, *saved) = ctx.count, map(_dense, ctx.saved_tensors)
        all_maps, kept, learnt = saved[:count], saved[count : 2 * count], saved[2 * count :]
        maps, units = all_maps[0], _units(learnt, [(None, None)] * count)
        if torch.is_grad_enabled():  # a second derivative is wanted, which only torch has
            # Views, or the gradient of one input would also pass through the others' history.
            inputs: Any = [x if x is None else x.view_as(x) for x in (maps, shortcut, *learnt)]
            units = _units(inputs[2:], [(None, None)] * count)
            out = twin(inputs[0], inputs[1], units, ctx.epsilon, momentum=0.0)
            needed = ctx.needs_input_grad[3:]
            wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
            found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=True))
            return None, None, None, *(next(found) if x else None for x in needed)

        gradient, outer, inner = channels_last(gradient), *map(torch.empty_like, (maps, maps))
        of_learnt = [x if x is None else torch.empty_like(x) for x in learnt]
        targets = [addresses(*of_learnt[i : i + 3]) for i in range(0, len(learnt), 3)]
        fields = _fields(units, all_maps, kept, statistics)
        launch("chain_backward", maps, fields, targets, *addresses(gradient, outer, inner))
        of_inputs = (outer, None) if shortcut is None else (inner, outer)
        return None, None, None, *of_inputs, *of_learnt


def _ends_block(index: int, units: Sequence[Unit]) -> bool:
    return (len(units) - index) % 2 == 1


def _dense(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return channels_last(tensor) if tensor.dim() == 4 else tensor.contiguous()


def _units(learnt: Sequence[Tensor | None], running: Sequence[tuple[Any, Any]]) -> list[Unit]:
    return [Unit(*learnt[3 * i : 3 * i + 3], *pair) for i, pair in enumerate(running)]  # type: ignore[call-arg]


def _fields(
    units: Sequence[Unit], maps: Sequence[Tensor], kept: Sequence[Tensor | None], statistics: Tensor
) -> list[list[int]]:
    rows = zip(units, maps, kept, statistics, strict=True)
    return [addresses(*unit, *buffers) for unit, *buffers in rows]

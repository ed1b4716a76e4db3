"""A stage of a CIFAR ResNet on a CPU, with BatchNorm, shortcuts and ReLU inside the convolutions.

csrc/cpu/residual_chain.h says what a chain of units computes, and so does `twin` below.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._convolution import addresses, channels_last, launch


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
    return _Chain.apply(running, momentum, epsilon, channels_last(maps), _dense(shortcut), *learnt)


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


class _Chain(torch.autograd.Function):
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

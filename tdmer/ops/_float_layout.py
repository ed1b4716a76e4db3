"""The sizes, arguments, starts and schedules of the ops on float tensors, for all backends."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.ops._layout import ImageShape, Recipe, Store

# csrc/params.h mirrors these limits and arguments.
MAX_VALUES = 1 << 28
MAX_NATIVE_VALUES, MAX_NATIVE_SIDE, MAX_NATIVE_RANK = 1 << 24, 1 << 16, 128
MIN_ORDER, MAX_ORDER, MAX_RESTARTS = 3, 6, 10_000
MAX_WORK_VALUES, MAX_NATIVE_WORK_VALUES = 1 << 29, 1 << 26  # of `work_values`

NATIVE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*NATIVE_FLOATS, torch.float64)
RAW_TYPE = torch.float16


class FloatBatchInputs(NamedTuple):
    """The checked arguments of the float batch op."""

    store: Store
    positions: Tensor  # int64 (N,)
    new_tensors: Tensor  # (M, I, J, K) in one of NATIVE_FLOATS, with any strides
    new_labels: Tensor  # int64 (M,)


class ParafacInputs(NamedTuple):
    """The checked arguments of the parafac op. A tensor's first mode is its longest."""

    tensors: Tensor  # float32 or float64 (N, I, J, K, ...), with any strides
    mask: Tensor | None  # bool, in the same shape and with any strides
    starts: Tensor  # (1 or N, restarts, R, I + J + K + ...): a component's unit columns a row
    from_svd: bool  # whether singular vectors replace the first restart's start
    non_negative: Sequence[int]
    fixed: Sequence[int]
    sweeps: int
    tolerance: float
    ridge: float  # of the first restart's first sweep, as a share of the squared relative error


class ParafacOutputs(NamedTuple):
    factors: Tensor  # (N, restarts, R, I + J + K + ...), like the starts
    weights: Tensor  # (N, restarts, R)
    reports: (
        Tensor  # (N, restarts, 4): the error, the weights' unit, the sweeps, and 1 if converged
    )


def check_tensor_shape(shape: Sequence[int]) -> ImageShape:
    """The shape of one three-way float tensor, if it is within the size limit."""
    if len(shape) != 3 or min(shape) < 1:
        raise ValueError(f"A tensor needs three positive sizes (I, J, K), not {tuple(shape)}.")
    _check_size(shape)
    return shape[0], shape[1], shape[2]


def check_sides(batch_shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of one tensor of a batch for `parafac`."""
    sides = tuple(batch_shape[1:])
    if not MIN_ORDER <= len(sides) <= MAX_ORDER:
        raise ValueError(
            f"tensors must have the shape (N, I, J, K, ...), with the batch first and then "
            f"{MIN_ORDER} to {MAX_ORDER} modes, not {tuple(batch_shape)}."
            + " Use tensors[None] for a single tensor."
            * (len(batch_shape) == MIN_ORDER)
        )
    if min(sides) < 1:
        raise ValueError(f"A tensor needs positive sizes, not {sides}.")
    _check_size(sides)
    return sides


def _check_size(sides: Sequence[int]) -> None:
    if math.prod(sides) > MAX_VALUES:
        raise ValueError(
            f"A tensor of {'×'.join(map(str, sides))} is past the size limit of {MAX_VALUES:,} "
            "values. Split it into smaller tensors."
        )


def work_values(sides: Sequence[int], rank: int, is_masked: bool) -> int:
    """About the size of a fit's largest array. A mask adds a row for each pair of components."""
    rows = rank + is_masked * rank * (rank + 1) // 2
    return rows * (math.prod(sides) // max(sides) + sum(sides))


def is_native_tensor(sides: Sequence[int], rank: int) -> bool:
    return (
        math.prod(sides) <= MAX_NATIVE_VALUES
        and max(sides) <= MAX_NATIVE_SIDE
        and rank <= MAX_NATIVE_RANK
    )


def mode_order(sides: Sequence[int]) -> list[int]:
    """The long mode, which is the first of the longest, and then the others in order."""
    long = sides.index(max(sides))
    return [long, *(mode for mode in range(len(sides)) if mode != long)]


def raw_float_bytes(shape: ImageShape) -> int:
    """The size of one raw tensor in a store: contiguous float16, at any alignment."""
    return math.prod(shape) * RAW_TYPE.itemsize


DEFAULT_SWEEPS, DEFAULT_CODE_SWEEPS = 500, 100
DEFAULT_TOLERANCE = 1e-4
MAX_SEED = 2**32 - 1
CHECK_INTERVAL = 5  # sweeps between tests of the tolerance

# Ridges are shares of the squared relative error. They keep components from cancelling each other.
FIRST_RIDGE, GIVEN_START_RIDGE, _RIDGE_DECAY = 0.02, 1e-4, 0.8
_FIRST_CODE_RIDGE, _LAST_CODE_RIDGE = 0.1, 0.015  # rounding ruins components that cancel
_FINAL_DECAY = 1 / 3  # with which a short schedule still ends at the last ridge


def ridge_decay(sweeps: int) -> float:
    """The ridge's factor in each sweep of `parafac`. A short fit's ridge falls faster."""
    return min(_RIDGE_DECAY, math.exp(-5 / sweeps))


@functools.lru_cache(maxsize=16)
def random_starts(
    sides: tuple[int, ...],
    rank: int,
    restarts: int,
    seed: int,
    non_negative: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> torch.Tensor:
    """(1, restarts, R, sum of the sides) unit columns. More restarts extend the same list."""
    values = np.random.RandomState(seed).standard_normal((1, restarts, rank, sum(sides)))
    for mode, columns in enumerate(np.split(values, np.cumsum(sides[:-1]), axis=3)):
        columns /= np.linalg.norm(columns, axis=3, keepdims=True)
        if mode in non_negative:
            np.abs(columns, out=columns)
    return torch.tensor(values, dtype=dtype, device=device)


@functools.lru_cache(maxsize=64)
def float_recipe_for(
    shape: ImageShape, rank: int, sweeps: int, seed: int, device: torch.device
) -> Recipe:
    """For codes. The start holds unit columns of the two short modes only, as (R, P + Q).

    The schedule has a row for the start and one for each sweep. Ridges are read in order, and
    momenta by the number of sweeps since the loss last rose.
    """
    random = np.random.RandomState(seed)  # NumPy keeps this stream fixed
    columns = [random.standard_normal((rank, shape[mode])) for mode in mode_order(shape)[1:]]
    start = np.concatenate([x / np.linalg.norm(x, axis=1, keepdims=True) for x in columns], axis=1)
    steps = np.arange(sweeps + 1)
    last = np.log(_LAST_CODE_RIDGE)
    falling = np.log(_FIRST_CODE_RIDGE) + steps * np.log(_RIDGE_DECAY)
    ridges = np.exp(falling.clip(last, last - steps[::-1] * np.log(_FINAL_DECAY)))
    schedule = np.stack([ridges, steps / (steps + 2)], axis=1)
    return Recipe(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (start, schedule)))

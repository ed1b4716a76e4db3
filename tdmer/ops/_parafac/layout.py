"""The sizes, limits and arguments of the ops on float tensors. csrc/params.h is their mirror."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer.ops._layout import ImageShape, Store

MAX_VALUES = 1 << 28
MAX_NATIVE_VALUES, MAX_NATIVE_SIDE, MAX_NATIVE_RANK = 1 << 24, 1 << 16, 128

NATIVE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*NATIVE_FLOATS, torch.float64)
RAW_TYPE = torch.float16


class FloatBatchInputs(NamedTuple):
    """The checked arguments of the float batch op."""

    store: Store
    positions: Tensor  # int64 (N,)
    new_tensors: Tensor  # (M, I, J, K) in one of NATIVE_FLOATS, with any strides
    new_labels: Tensor  # int64 (M,)


def check_tensor_shape(shape: Sequence[int]) -> ImageShape:
    """The shape of one float tensor, if it is within the size limit."""
    if len(shape) != 3 or min(shape) < 1:
        raise ValueError(f"A tensor needs three positive sizes (I, J, K), not {tuple(shape)}.")
    first, second, third = shape
    if first * second * third > MAX_VALUES:
        raise ValueError(
            f"A tensor of {first}×{second}×{third} is past the size limit of {MAX_VALUES:,} "
            "values. Split it into smaller tensors."
        )
    return first, second, third


def is_native_tensor(shape: ImageShape, rank: int) -> bool:
    return (
        math.prod(shape) <= MAX_NATIVE_VALUES
        and max(shape) <= MAX_NATIVE_SIDE
        and rank <= MAX_NATIVE_RANK
    )


def mode_order(shape: ImageShape) -> list[int]:
    """The long mode, which is the first of the longest, and then the other two in order."""
    long = shape.index(max(shape))
    return [long, *(mode for mode in range(3) if mode != long)]


def raw_float_bytes(shape: ImageShape) -> int:
    """The size of one raw tensor in a store: contiguous float16, at any alignment."""
    return math.prod(shape) * RAW_TYPE.itemsize

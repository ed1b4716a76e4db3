"""The start and schedule of CP-ALS, which every backend reads as tables."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.ops._layout import ImageShape

DEFAULT_SWEEPS = 40
DIAGONAL_GAIN = 1e-5
NEGLIGIBLE = 1e-12

_START_NOISE = 0.2
_FIRST_RIDGE, _LAST_RIDGE = 2e-5, 3e-6
_FIRST_MOMENTUM, _LAST_MOMENTUM = 0.7, 1.0
_PLAIN_SWEEPS = 2


class Recipe(NamedTuple):
    start: Tensor  # float32 (R, C + H + W), unit columns
    schedule: Tensor  # float32 (sweeps, 2): ridge, momentum


@functools.lru_cache(maxsize=256)
def recipe_for(shape: ImageShape, rank: int, sweeps: int, device: torch.device) -> Recipe:
    start, schedule = _start(shape, rank), _schedule(sweeps)
    return Recipe(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (start, schedule)))


def _start(shape: ImageShape, rank: int) -> np.ndarray:
    """Grey components of rising frequency.

    The noise keeps columns distinct where the rank exceeds a side, and lets the fit find patterns
    that are orthogonal to every cosine here. NumPy keeps RandomState's stream fixed.
    """
    random = np.random.RandomState(0)
    columns = []
    for mode, side in enumerate(shape):
        frequency = np.arange(rank) % side if mode else np.zeros(rank)
        cosines = np.cos(math.pi / side * np.outer(frequency, np.arange(side) + 0.5))
        noise = random.standard_normal((rank, side))
        columns.append(_unit_rows(_unit_rows(cosines) + _START_NOISE * _unit_rows(noise)))
    return np.concatenate(columns, axis=1)


def _schedule(sweeps: int) -> np.ndarray:
    """A falling ridge keeps early components from growing into terms that cancel."""
    ridge = np.geomspace(_LAST_RIDGE, _FIRST_RIDGE, sweeps)[::-1]
    momentum = np.linspace(_FIRST_MOMENTUM, _LAST_MOMENTUM, sweeps)
    momentum[:_PLAIN_SWEEPS] = 0
    momentum[-2:] = 0
    return np.stack([ridge, momentum], axis=1)


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)

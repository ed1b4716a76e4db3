"""The start and schedule of the fit, which every backend reads as tables."""

import functools

import numpy as np
import torch

from tdmer.ops._layout import ImageShape
from tdmer.ops._parafac.layout import mode_order
from tdmer.ops._recipe import Recipe

DEFAULT_SWEEPS = 100
DEFAULT_TOLERANCE = 1e-4
MAX_SEED = 2**32 - 1
CHECK_INTERVAL = 5  # sweeps between tests of the tolerance

_FIRST_RIDGE, _LAST_RIDGE, _RIDGE_DECAY = 0.1, 1e-4, 0.7


@functools.lru_cache(maxsize=64)
def float_recipe_for(
    shape: ImageShape, rank: int, sweeps: int, seed: int, device: torch.device
) -> Recipe:
    """The start holds unit columns of the two short modes only, as (R, P + Q).

    Ridges are read by the sweep's number, and momenta by the sweeps since the error last rose.
    """
    random = np.random.RandomState(seed)  # NumPy keeps this stream fixed
    columns = [random.standard_normal((rank, shape[mode])) for mode in mode_order(shape)[1:]]
    start = np.concatenate([x / np.linalg.norm(x, axis=1, keepdims=True) for x in columns], axis=1)
    steps = np.arange(sweeps)
    ridges = np.maximum(_FIRST_RIDGE * _RIDGE_DECAY**steps, _LAST_RIDGE)
    schedule = np.stack([ridges, steps / (steps + 2)], axis=1)
    return Recipe(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (start, schedule)))

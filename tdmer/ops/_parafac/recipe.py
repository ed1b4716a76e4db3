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

_FIRST_RIDGE, _RIDGE_DECAY, _LAST_RIDGE = 0.1, 0.8, 1e-4
_LAST_CODE_RIDGE = 0.015  # rounding ruins components that cancel each other
_FINAL_DECAY = 1 / 3  # with which a short schedule still ends at the last ridge


@functools.lru_cache(maxsize=64)
def float_recipe_for(
    shape: ImageShape,
    rank: int,
    sweeps: int,
    seed: int,
    device: torch.device,
    for_codes: bool = False,
) -> Recipe:
    """The start holds unit columns of the two short modes only, as (R, P + Q).

    The schedule has a row for the start and one for each sweep. Ridges are read in order, and
    momenta by the number of sweeps since the loss last rose.
    """
    random = np.random.RandomState(seed)  # NumPy keeps this stream fixed
    columns = [random.standard_normal((rank, shape[mode])) for mode in mode_order(shape)[1:]]
    start = np.concatenate([x / np.linalg.norm(x, axis=1, keepdims=True) for x in columns], axis=1)
    steps = np.arange(sweeps + 1)
    last = np.log(_LAST_CODE_RIDGE if for_codes else _LAST_RIDGE)
    falling = np.log(_FIRST_RIDGE) + steps * np.log(_RIDGE_DECAY)
    ridges = np.exp(falling.clip(last, last - steps[::-1] * np.log(_FINAL_DECAY)))
    schedule = np.stack([ridges, steps / (steps + 2)], axis=1)
    return Recipe(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (start, schedule)))

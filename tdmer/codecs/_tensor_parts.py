"""Rounding the parts of a tensor network to 8 bits, one after the other."""

from collections.abc import Iterable

import numpy as np

PIXEL_AXES = "chw"
ZERO_POINT, LEVELS = 128, 127
WEIGHTS = 2 ** ((np.arange(256) - 128) / 8)  # what a weight byte stands for
_BALANCING_STEPS = 8


class QuantizedParts:
    """Collects the 8-bit parts of one image.

    A bond joins two parts, and stores only the scales of the part that is added later. Each part
    must therefore be fitted to the parts that were added before it.
    """

    def __init__(self) -> None:
        self._fields: dict[str, np.ndarray] = {}

    def add(self, axes: str, part: np.ndarray) -> np.ndarray:
        """Store a part. Returns its rounded entries, from −1 to 1 and without the weights."""
        bonds = {axis: place for place, axis in enumerate(axes) if axis not in PIXEL_AXES}
        scales = _balanced_scales(part, bonds.values())
        for bond, place in bonds.items():
            if place == max(bonds.values()):  # makes up for the rounding of the others
                scales[place] = _peaks(part, place)
            self._fields[bond] = np.searchsorted(WEIGHTS, scales[place]).clip(max=255)
            part = part / WEIGHTS[self._fields[bond]]
        levels = np.rint(part.clip(-1, 1) * LEVELS)
        self._fields[axes] = levels + ZERO_POINT
        return levels / LEVELS

    def weights(self, bond: str) -> np.ndarray:
        return WEIGHTS[self._fields[bond].ravel()]

    def code(self, order: Iterable[str]) -> np.ndarray:
        return np.concatenate([self._fields[axes].ravel() for axes in order]).astype(np.uint8)


def _balanced_scales(part: np.ndarray, places: Iterable[int]) -> dict[int, np.ndarray]:
    """Find scales that bring every slice's peak near 1, spread equally over these axes."""
    scales = {place: np.ones(1) for place in places}
    for _ in range(_BALANCING_STEPS if len(scales) > 1 else 0):
        steps = {place: _peaks(part, place) ** (1 / len(scales)) for place in scales}
        for place, step in steps.items():
            part, scales[place] = part / step, scales[place] * step
    return scales


def _peaks(part: np.ndarray, place: int) -> np.ndarray:
    others = tuple(axis for axis in range(part.ndim) if axis != place)
    return np.abs(part).max(axis=others, keepdims=True).clip(min=1e-12)

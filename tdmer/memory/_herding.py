"""iCaRL's herding: exemplars whose running mean tracks the class mean."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# Scores this close, per pick made, are tied. BLAS may round equal rows differently.
_TIE = 1e-13
_ROUNDING = float(np.finfo(np.float32).eps)


def herd(features: Tensor, count: int) -> np.ndarray:
    """Return the indices of the first `count` rows that herding picks."""
    return np.fromiter(herding_order(features), np.int64, count)


def herding_order(features: Tensor) -> Iterator[int]:
    """The rows of `features` in order of priority, each found when it is asked for.

    With f̂ the unit rows, μ their mean and S the sum of the picks so far, pick k is the unpicked
    row that minimises ‖μ − (S + f̂)/k‖. Ties go to the lowest index.

    Reading the unpicked rows dominates the time, so they are scored in float32. Only rows whose
    scores are within rounding error of the best are scored again in float64.
    """
    unit, penalty = _unit_rows(features)
    mean = unit.mean(axis=0)
    picked_sum = np.zeros_like(mean)

    # The unpicked rows stay at the front. Centring moves all scores alike, and makes errors small.
    rough = np.subtract(unit, mean, out=np.empty_like(unit, "f4"))
    numbers, rough_penalty = np.arange(len(unit)), penalty.copy()
    error = (len(mean) + 2) * _ROUNDING * float(_lengths(rough).max())
    for k, last in enumerate(reversed(range(len(unit))), 1):
        # The distance falls as f̂·(kμ − S) − ‖f̂‖²/2 rises.
        wanted, tie = k * mean - picked_sum, _TIE * k
        with np.errstate(invalid="ignore"):  # OpenBLAS can set this flag for short, finite rows
            scores = rough[: last + 1] @ wanted.astype("f4") - rough_penalty[: last + 1]
        doubt = 2 * (error * math.sqrt(wanted @ wanted) + tie)
        (places,) = (scores >= scores.max() - doubt).nonzero()
        if len(places) > 1:
            scores = unit[numbers[places]] @ wanted - penalty[numbers[places]]
            places = places[scores >= scores.max() - tie]
        place = places[numbers[places].argmin()]
        yield int(numbers[place])
        picked_sum += unit[numbers[place]]
        for column in (numbers, rough, rough_penalty):
            column[place] = column[last]


def _unit_rows(features: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """f̂ and ‖f̂‖²/2 in float64. A row of zeros stays zero."""
    rows = features.cpu().to(torch.float64, copy=True).numpy()
    lengths = _lengths(rows)
    rows /= np.where(lengths > 0, lengths, 1)[:, None]
    return rows, np.where(lengths > 0, 0.5, 0.0)


def _lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's norm, without the copy of all rows that `np.linalg.norm` makes."""
    return np.sqrt(np.einsum("nd,nd->n", rows, rows))

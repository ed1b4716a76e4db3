"""iCaRL's herding: exemplars whose running mean tracks the class mean."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

# Scores this close, per pick made, are tied. BLAS may round equal rows differently.
_TIE = 1e-13


def herd(features: Tensor, count: int) -> np.ndarray:
    """The first `count` picks."""
    return np.fromiter(herding_order(features), np.int64, count)


def herding_order(features: Tensor) -> Iterator[int]:
    """The rows of `features` in order of priority, each found when it is asked for.

    With f̂ the unit rows, μ their mean and S the sum of the picks so far, pick k is the unpicked
    row that minimises ‖μ − (S + f̂)/k‖. Ties go to the lowest index.
    """
    rows = features.cpu().double().numpy()
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    unit = rows / np.where(norms > 0, norms, 1)
    mean = unit.mean(axis=0)

    # The distance falls as f̂·(kμ − S) − ‖f̂‖²/2 rises; the last term differs only for zero rows.
    penalty = np.where(norms[:, 0] > 0, 0.5, 0.0)
    picked_sum = np.zeros_like(mean)
    for k in range(1, len(rows) + 1):
        scores = unit @ (k * mean - picked_sum) - penalty
        pick = np.argmax(scores >= scores.max() - _TIE * k)
        yield int(pick)
        picked_sum += unit[pick]
        penalty[pick] = np.inf

"""The order in which classes arrive, and their division into tasks."""

import numpy as np


def shuffled_classes(count: int, seed: int) -> list[int]:
    """The literature's order for seed 1993, which needs NumPy's legacy generator."""
    return np.random.RandomState(seed).permutation(count).tolist()


def split_into_tasks(classes: int, base: int, increment: int) -> list[range]:
    """Each task's labels: `base` of them first unless that is 0, then `increment` at a time."""
    starts = [0, *range(base or increment, classes, increment)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], classes], strict=True)]

"""What the memory's lock adds to a batch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import tdmer
from bench.batches import AUGMENT, BATCH, memory_of
from bench.rig import Rig, Work
from bench.table import Entry, Row
from tests.photos import TUNED_RANKS

MOST_PERCENT = 3

_ROUNDS = 1001


def rows(rig: Rig) -> Iterator[Row]:
    """Positions and augmentation are drawn beforehand, which leaves the lock its largest share."""
    images, generator = rig.images(32), torch.Generator().manual_seed(0)
    index = torch.randint(len(images), (BATCH,), generator=generator).to(rig.device)
    draws = AUGMENT.draw(BATCH, images.shape[2:], generator).to(rig.device)
    batch = tdmer.ReplayMemory.batch
    for name, codec in {"Raw": tdmer.Raw(), "CP": tdmer.CP(TUNED_RANKS[32])}.items():
        arguments = memory_of(images, codec, rig.device), index, None, AUGMENT, None, draws
        locked, bare = _rounds(
            rig, partial(batch, *arguments), partial(batch.__wrapped__, *arguments)
        )
        yield Row(
            f"Batch of {BATCH}, time added by the lock",
            Entry(name, float(np.median(locked))),
            Entry("without the lock", float(np.median(bare))),
            result=100 * float(np.median(locked / bare) - 1),
            unit="%",
            at_most=MOST_PERCENT,
            per="batch",
        )


def _rounds(rig: Rig, first: Work, second: Work) -> tuple[np.ndarray, np.ndarray]:
    """Each side's seconds a call, by round.

    The difference is smaller than the machine's drift, and than the effect of going first. So a
    round has only four calls, and each side goes first once.
    """
    calls = [first, second, second, first] * (1 if rig.quick else _ROUNDS)
    seconds = np.array([rig.time(work) for work in calls]).reshape(-1, 4)
    return seconds[:, [0, 3]].mean(1), seconds[:, [1, 2]].mean(1)

"""Batches with an augmentation policy, beside the same batches without one."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from bench.batches import AUGMENT, BATCH
from bench.ceilings import threads_suffix
from bench.rig import Rig
from bench.table import Entry, Row
from tdmer.data._images import ResidentImages
from tdmer.data._pool import Pool

TIMES_PLAIN = 2

_NAMES = {"randaugment": "RandAugment", "autoaugment": "AutoAugment", "cutout": "Cutout"}
_AUGMENTS = {32: AUGMENT, 224: replace(AUGMENT, pad=0, resized_crop=True, brightness=0)}
_EPOCH_BATCHES = {32: 40, 224: 4}


def rows(rig: Rig) -> Iterator[Row]:
    for side in rig.sides:
        for threads in [rig.threads] if rig.on_gpu else sorted({1, rig.threads}):
            with rig.limit_threads(threads) as limited:
                yield from _rows_at(limited, side)


def _rows_at(rig: Rig, side: int) -> Iterator[Row]:
    """Epochs of the trainer's own pool, with all their random numbers drawn inside the timing."""
    images = rig.images(side).to(rig.device)
    new = ResidentImages(images, torch.arange(len(images), device=rig.device) % 10)
    batches = 1 if rig.quick else _EPOCH_BATCHES[side]
    generator = torch.Generator().manual_seed(0)

    def run_epoch(pool: Pool) -> None:
        deque(pool.epoch(batches * BATCH, BATCH, generator), maxlen=0)

    pools = {name: Pool(new, None, _AUGMENTS[side], policy=name) for name in ("none", *_NAMES)}
    seconds = rig.race({name: partial(run_epoch, pool) for name, pool in pools.items()})
    for policy, name in _NAMES.items():
        yield Row(
            f"Batch of {BATCH} with a policy, {side}²{threads_suffix(rig)}",
            Entry(name, seconds[policy] / batches),
            Entry("no policy", seconds["none"] / batches),
            seconds[policy] / seconds["none"],
            at_most=TIMES_PLAIN,
            per="batch",
        )

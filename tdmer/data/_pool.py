"""The stream of batches: a task's images and the memory's exemplars, shuffled together."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer import Augment, ReplayMemory
from tdmer.data._adaptation import Adaptation
from tdmer.data._feeds import Epoch, Step, open_feed
from tdmer.data._images import WHOLE, Shard, TaskImages
from tdmer.data._policies import POLICIES, apply_policy
from tdmer.ops._batch import prepare


class Batch(NamedTuple):
    images: Tensor  # float32 (N, C, H, W), normalised, channels-last
    labels: Tensor
    kinds: Tensor  # 0 new, 1 raw exemplar, 2 coded exemplar


class Pool:
    """All that a stage trains on, addressed as exemplars, then new images, then decoded copies.

    Images that `adaptation` has passed through its codec count as new images.
    """

    def __init__(
        self,
        new: TaskImages | None,
        memory: ReplayMemory | None,
        augment: Augment,
        *,
        adaptation: Adaptation | None = None,
        policy: str = "none",
    ) -> None:
        if memory is None:  # an empty one gives every learner the same path to the batch op
            device = "cpu" if new is None else new.labels.device
            memory = ReplayMemory(budget_bytes=1, device=device)
        self._memory = memory
        self._augment = augment
        originals = 0 if new is None else len(new)
        self._new_count = originals + (adaptation.copies if adaptation else 0)
        self._feed = open_feed(new, memory, augment, adaptation)
        self._transforms = [make(min(self._feed.size)) for make in POLICIES[policy]]

    def __len__(self) -> int:
        return len(self._memory) + self._new_count

    def epoch(
        self,
        length: int,
        batch_size: int,
        generator: torch.Generator,
        shard: Shard = WHOLE,
        repeats: int = 1,
    ) -> Iterator[Batch]:
        """`length` images in random order; none is drawn again until all have been drawn.

        A drawn image fills `repeats` places in a row. The shard gets its slice of each batch of
        `batch_size`. The epoch depends on `generator` alone, and its random numbers are all
        drawn at the start, so that a step has nothing to wait for.
        """
        if length == 0 or len(self) == 0:
            return
        self._feed.adapt(generator)
        drawn = -(-length // repeats)
        passes = -(-drawn // len(self))
        order = torch.cat([torch.randperm(len(self), generator=generator) for _ in range(passes)])
        order = order[:drawn, None].expand(-1, repeats).flatten()[:length]
        draws = self._augment.draw(length, self._feed.size, generator)
        policy_seeds = torch.randint(2**31, (length * bool(self._transforms),), generator=generator)
        parts = (shard.of(i, min(i + batch_size, length)) for i in range(0, length, batch_size))
        slices = [slice(part.start, part.stop) for part in parts]
        steps = self._feed.steps(Epoch(order, draws, slices), generator)
        for step, places in zip(steps, slices, strict=True):
            yield self._batch(step, policy_seeds[places])

    def _batch(self, step: Step, policy_seeds: Tensor) -> Batch:
        index, new, draws = step
        augment = self._augment
        if not self._transforms:
            return Batch(*self._memory.batch(index, new, augment, torch.float32, draws, False))
        unnormalised = replace(augment, mean=None, std=None)
        pixels, labels, kinds = self._memory.batch(index, new, unnormalised, None, draws, False)
        pixels = apply_policy(self._transforms, pixels, policy_seeds)
        normalise = Augment(mean=augment.mean, std=augment.std)
        return Batch(prepare(pixels, augment=normalise), labels, kinds)

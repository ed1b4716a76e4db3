"""The stream of batches: a task's images and the memory's exemplars, shuffled together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer import Augment, Codes, ReplayMemory
from tdmer.data._dataset import LabelledImages


class Batch(NamedTuple):
    images: Tensor  # float32 (N, C, H, W), normalised, channels-last
    labels: Tensor
    kinds: Tensor  # 0 new, 1 raw exemplar, 2 coded exemplar


class Pool:
    """All that a stage trains on, addressed as exemplars, then new images, then decoded copies.

    Adaptive training passes `codes`, the new images encoded. Each epoch then decodes a fresh
    random `copies` of them, which count as new images.
    """

    def __init__(
        self,
        new: LabelledImages,
        memory: ReplayMemory | None,
        augment: Augment,
        codes: Codes | None = None,
        copies: int = 0,
    ) -> None:
        if memory is None:  # an empty one gives every learner the same path to the batch op
            memory = ReplayMemory(budget_bytes=1, device=new.images.device)
        self._memory = memory
        self._augment = augment
        self._codes = codes
        self._originals = len(new.labels)
        self._copies = copies
        if copies:
            new = LabelledImages(*(torch.cat([part, part[:copies]]) for part in new))
        self._new = new

    def __len__(self) -> int:
        return len(self._memory) + len(self._new.labels)

    def epoch(self, length: int, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
        """`length` images in random order; none repeats until all have been drawn.

        The epoch depends on `generator` alone. Its random numbers are drawn and sent to the
        device at the start, so that a step has nothing to wait for.
        """
        images = self._new.images
        if self._codes is not None:
            self._renew_copies(self._codes, generator)
        passes = -(-length // len(self))
        order = torch.cat([torch.randperm(len(self), generator=generator) for _ in range(passes)])
        order = order[:length].to(images.device)
        draws = self._augment.draw(length, (images.shape[2], images.shape[3]), generator)
        draws = draws.to(images.device)

        for start in range(0, length, batch_size):
            step = slice(start, start + batch_size)
            yield Batch(
                *self._memory.batch(
                    order[step],
                    new=self._new,
                    augment=self._augment,
                    dtype=torch.float32,
                    draws=draws[step],
                    validate=False,
                )
            )

    def _renew_copies(self, codes: Codes, generator: torch.Generator) -> None:
        images, labels = self._new
        chosen = torch.randperm(self._originals, generator=generator)[: self._copies]
        chosen = chosen.to(images.device)
        images[self._originals :] = codes.decode(chosen)
        labels[self._originals :] = labels[chosen]

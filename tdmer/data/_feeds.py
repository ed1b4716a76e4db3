"""How a pool's new images and their decoded copies reach the batch op."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer import Augment, ReplayMemory, compress
from tdmer.codecs import Codec
from tdmer.data._dataset import LabelledImages
from tdmer.data._images import ResidentImages, TaskImages
from tdmer.ops import Draws


class Epoch(NamedTuple):
    order: Tensor  # each place's position in the pool, on the CPU
    draws: Draws
    slices: list[slice]  # this process's places in each batch


class Step(NamedTuple):
    """The batch op's arguments."""

    positions: Tensor
    new: LabelledImages
    draws: Draws


class ResidentFeed:
    """Images on the device, with room behind them for the copies. All are encoded once."""

    def __init__(self, new: ResidentImages, codec: Codec | None, copies: int) -> None:
        self.size = (new.images.shape[2], new.images.shape[3])
        self._originals, self._copies = len(new), copies
        self._codes = compress(new.images, codec) if codec is not None and copies else None
        parts = (new.images, new.labels)
        self._new = LabelledImages(*(torch.cat([x, x[:copies]]) if copies else x for x in parts))

    def renew_copies(self, generator: torch.Generator) -> None:
        if self._codes is not None:
            images, labels = self._new
            chosen = torch.randperm(self._originals, generator=generator)[: self._copies]
            chosen = chosen.to(images.device)
            images[self._originals :] = self._codes.decode(chosen)
            labels[self._originals :] = labels[chosen]

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        device = self._new.images.device
        order, draws = epoch.order.to(device), epoch.draws.to(device)
        for places in epoch.slices:
            yield Step(order[places], self._new, draws[places])


def open_feed(
    new: TaskImages | None, memory: ReplayMemory, augment: Augment, codec: Codec | None, copies: int
) -> ResidentFeed:
    if new is None:
        shape = memory.image_shape or (3, 1, 1)
        nothing = torch.empty(0, *shape, dtype=torch.uint8, device=memory.device)
        new = ResidentImages(nothing, nothing.new_empty(0, dtype=torch.int64))
    assert isinstance(new, ResidentImages)
    return ResidentFeed(new, codec, copies)

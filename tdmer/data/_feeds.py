"""How a pool's new images and their decoded copies reach the batch op."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer import Augment, Codes, ReplayMemory, compress
from tdmer.codecs import Codec
from tdmer.codecs._packed import Packed
from tdmer.data._dataset import LabelledImages
from tdmer.data._images import Request, ResidentImages, StreamedImages, TaskImages
from tdmer.ops import Draws

MAX_STREAMED_COPIES = 2048
_ENCODE_COUNT = 64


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


class StreamedFeed:
    """Images that workers read for each step. A bounded number are encoded anew each epoch."""

    def __init__(
        self,
        new: StreamedImages,
        memory: ReplayMemory,
        augment: Augment,
        codec: Codec | None,
        copies: int,
    ) -> None:
        self.size = new.shape[1:]
        self._new, self._memory, self._codec = new, memory, codec
        self._distinct_copies = min(copies, MAX_STREAMED_COPIES)
        self._workers_crop = augment.resized_crop and new.has_originals
        self._copies: tuple[Codes, Tensor] | None = None  # with their labels

    def renew_copies(self, generator: torch.Generator) -> None:
        new, codec = self._new, self._codec
        if codec is None or self._distinct_copies == 0:
            return
        self._copies = None
        device = new.labels.device
        chosen = torch.randperm(len(new), generator=generator)[: self._distinct_copies]
        loaded = new.load(map(Request, chosen.split(_ENCODE_COUNT)))
        packed = Packed.cat([codec._encode(images.to(device)) for images in loaded])
        self._copies = Codes(codec, new.shape, packed, None), new.labels[chosen.to(device)]

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        device, stored, originals = self._new.labels.device, len(self._memory), len(self._new)
        numbers = epoch.order - stored
        is_original, is_copy = (numbers >= 0) & (numbers < originals), numbers >= originals
        seeds = None
        if self._workers_crop and epoch.draws.crops is not None:
            seeds = torch.randint(2**31, numbers.shape, generator=generator)
            # What a worker has cropped is left whole by the batch op, which still mirrors it.
            epoch.draws.crops[is_original, :4] = epoch.draws.crops.new_tensor([0, 0, *self.size])

        def request(places: slice) -> Request:
            wanted = is_original[places]
            return Request(
                numbers[places][wanted], None if seeds is None else seeds[places][wanted]
            )

        loaded = self._new.load(map(request, epoch.slices))
        for images, places in zip(loaded, epoch.slices, strict=True):
            read, copied = is_original[places], is_copy[places]
            labels = self._new.labels[numbers[places][read].to(device)]
            new = LabelledImages(images.to(device), labels)
            if copied.any():
                new = self._with_copies(new, numbers[places][copied] - originals)
            positions = epoch.order[places].clone()
            positions[read] = torch.arange(stored, stored + len(images))
            positions[copied] = torch.arange(stored + len(images), stored + len(new.labels))
            yield Step(positions, new, epoch.draws[places])

    def _with_copies(self, new: LabelledImages, numbers: Tensor) -> LabelledImages:
        assert self._copies is not None
        codes, labels = self._copies
        rows = (numbers % len(codes)).to(labels.device)
        images = torch.cat([new.images, codes.decode(rows)])
        return LabelledImages(images, torch.cat([new.labels, labels[rows]]))


def open_feed(
    new: TaskImages | None, memory: ReplayMemory, augment: Augment, codec: Codec | None, copies: int
) -> ResidentFeed | StreamedFeed:
    if isinstance(new, StreamedImages):
        return StreamedFeed(new, memory, augment, codec, copies)
    if new is None:
        shape = memory.image_shape or (3, 1, 1)
        nothing = torch.empty(0, *shape, dtype=torch.uint8, device=memory.device)
        new = ResidentImages(nothing, nothing.new_empty(0, dtype=torch.int64))
    assert isinstance(new, ResidentImages)
    return ResidentFeed(new, codec, copies)

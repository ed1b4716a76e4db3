"""How a pool's new images and their decoded copies reach the batch op."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer.codecs import Codes, Packed
from tdmer.data._adaptation import Adaptation
from tdmer.data._dataset import LabelledImages
from tdmer.data._images import Request, ResidentImages, StreamedImages, TaskImages
from tdmer.memory import ReplayMemory
from tdmer.ops import Augment, Draws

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
    """Images on the device, with room behind them for the copies."""

    def __init__(self, new: ResidentImages, adaptation: Adaptation | None) -> None:
        self.size = (new.images.shape[2], new.images.shape[3])
        self._originals, self._adaptation = new, adaptation
        self._new = LabelledImages(new.images, new.labels)
        self._codes: Packed | None = None
        if adaptation is not None:
            self._new = LabelledImages(*(torch.cat([x, x[: adaptation.copies]]) for x in self._new))
            if adaptation.find_boxes is None:  # boxes follow the network, so they are found anew
                self._codes = adaptation.encode(new.images, new.labels)

    def adapt(self, generator: torch.Generator) -> None:
        if (adaptation := self._adaptation) is None:
            return
        (images, labels), count = self._new, len(self._originals)
        if adaptation.copies:
            chosen = _choose(count, adaptation.copies, generator).to(images.device)
            images[count:], labels[count:] = self._decoded(adaptation, chosen), labels[chosen]
        if adaptation.replaced:
            chosen = _choose(count, adaptation.replaced, generator).to(images.device)
            images[:count] = self._originals.images
            images[chosen] = self._decoded(adaptation, chosen)

    def _decoded(self, adaptation: Adaptation, chosen: Tensor) -> Tensor:
        new = self._originals
        if self._codes is None:
            return adaptation.round_trip(new.images[chosen], new.labels[chosen])
        return adaptation.codec._decode(self._codes, new.shape, chosen)

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        device = self._new.images.device
        order, draws = epoch.order.to(device), epoch.draws.to(device)
        for places in epoch.slices:
            yield Step(order[places], self._new, draws[places])


class StreamedFeed:
    """Images that workers read for each step.

    A bounded number of copies are encoded anew each epoch, and replaced images as they arrive.
    """

    def __init__(
        self,
        new: StreamedImages,
        memory: ReplayMemory,
        augment: Augment,
        adaptation: Adaptation | None,
    ) -> None:
        self.size = new.shape[1:]
        self._new, self._memory, self._adaptation = new, memory, adaptation
        self._workers_crop = augment.resized_crop and new.has_originals
        self._copies: tuple[Codes, Tensor] | None = None  # with their labels
        self._is_replaced = torch.zeros(len(new), dtype=torch.bool)

    def adapt(self, generator: torch.Generator) -> None:
        if (adaptation := self._adaptation) is None:
            return
        new, device = self._new, self._new.labels.device
        if adaptation.copies:
            self._copies = None
            chosen = _choose(len(new), min(adaptation.copies, MAX_STREAMED_COPIES), generator)
            labels = new.labels[chosen.to(device)]
            loaded = new.load(map(Request, chosen.split(_ENCODE_COUNT)))
            batches = zip(loaded, labels.split(_ENCODE_COUNT), strict=True)
            packed = Packed.cat([adaptation.encode(x.to(device), y) for x, y in batches])
            self._copies = Codes(adaptation.codec, new.shape, packed, None), labels
        if adaptation.replaced:
            self._is_replaced.zero_()[_choose(len(new), adaptation.replaced, generator)] = True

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
            replaced = self._is_replaced[numbers[places][read]]
            if self._adaptation is not None and replaced.any():
                new.images[replaced] = self._adaptation.round_trip(*(x[replaced] for x in new))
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
    new: TaskImages | None, memory: ReplayMemory, augment: Augment, adaptation: Adaptation | None
) -> ResidentFeed | StreamedFeed:
    if isinstance(new, StreamedImages):
        return StreamedFeed(new, memory, augment, adaptation)
    if new is None:
        shape = memory.image_shape or (3, 1, 1)
        nothing = torch.empty(0, *shape, dtype=torch.uint8, device=memory.device)
        new = ResidentImages(nothing, nothing.new_empty(0, dtype=torch.int64))
    assert isinstance(new, ResidentImages)
    return ResidentFeed(new, adaptation)


def _choose(total: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(total, generator=generator)[:count]

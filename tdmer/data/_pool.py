"""The stream of batches: a task's images and the memory's exemplars, shuffled together."""

import copy
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdmer.codecs import Codec, FloatCP, Packed, Raw
from tdmer.data._dataset import LabelledImages
from tdmer.data._images import (
    WHOLE,
    Request,
    ResidentImages,
    Shard,
    StreamedImages,
    TaskImages,
    TaskMaps,
    Uploads,
)
from tdmer.data._policies import POLICIES, Policy
from tdmer.memory import BoxFinder, EpochReader, ReplayMemory
from tdmer.ops import Augment, Batch, Draws, is_better_on_host, upload

MAX_STREAMED_COPIES = 2048
_ENCODE_COUNT = 64
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Adaptation:
    """Passes new images through the codec, so that its artefacts do not mark the old classes.

    Each epoch adds `copies` decoded images, and puts `replaced` in their originals' place.
    """

    codec: Codec
    copies: int = 0
    replaced: int = 0
    find_boxes: BoxFinder | None = None  # for a codec that wants them

    def encode(self, images: Tensor, labels: Tensor) -> Packed:
        return self.codec.encode_packed(images, self._boxes(images, labels))

    def round_trip(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.codec.through_codes(images, self._boxes(images, labels))

    def _boxes(self, images: Tensor, labels: Tensor) -> Tensor | None:
        return None if self.find_boxes is None else self.find_boxes(images, labels)


class Step(NamedTuple):
    """The batch op's arguments."""

    positions: Tensor
    new: LabelledImages
    draws: Draws


class Pool:
    """All that a stage trains on, addressed as exemplars, then new images, then decoded copies.

    Images that `adaptation` has passed through its codec count as new images. `extras` has the
    one row of each extra that new images get, and `left_out` names exemplars that are not drawn.
    For a GPU without its kernels, batches are made on the CPU and then uploaded.
    """

    def __init__(
        self,
        new: TaskImages | None,
        memory: ReplayMemory | None,
        augment: Augment,
        *,
        adaptation: Adaptation | None = None,
        policy: str = "none",
        extras: Mapping[str, Tensor] | None = None,
        left_out: Tensor | None = None,
    ) -> None:
        if memory is None:  # an empty one gives every learner the same path to the batch op
            device = "cpu" if new is None else new.labels.device
            codec = FloatCP() if isinstance(new, TaskMaps) else Raw()
            memory = ReplayMemory(1, codec, device=device)
        self._memory = memory
        self._augment, self._adaptation, self._is_paired = augment, adaptation, False
        originals = 0 if new is None else len(new)
        positions = torch.arange(
            len(memory) + originals + (adaptation.copies if adaptation else 0), device="cpu"
        )
        self._positions = (
            positions if left_out is None else positions[~torch.isin(positions, left_out)]
        )
        self._extras = dict(extras or {})  # by position; the last row stands for all new images
        if extras and len(memory):
            stored = memory.get_extras(positions[: len(memory)])
            self._extras = {name: torch.cat([stored[name], row]) for name, row in extras.items()}
        self._device, self._uploads = memory.device, Uploads(memory.device)
        ops = ["batch", "policy"] if POLICIES[policy] else ["batch"]
        self._workplace = _CPU if is_better_on_host(memory.device, *ops) else memory.device
        self._reader = EpochReader(memory, self._workplace)
        self._feed = open_feed(new, memory, augment, adaptation, self._workplace)
        self._policy = Policy(policy, self._feed.size, augment) if POLICIES[policy] else None

    def __len__(self) -> int:
        return len(self._positions)

    def paired(self) -> "Pool":
        """The same pool, whose batches also have a decoded copy of each new image.

        The copies are the field `decoded`, and `decoded_rows` has their originals' rows. A copy is
        augmented like its original. The adaptation must neither add nor replace images.
        """
        pool = copy.copy(self)
        pool._is_paired = True
        return pool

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
        shown = self._feed.draw(generator)
        drawn = -(-length // repeats)
        passes = -(-drawn // len(self))
        order = torch.cat([torch.randperm(len(self), generator=generator) for _ in range(passes)])
        order = self._positions[order[:drawn], None].expand(-1, repeats).flatten()[:length]
        draws = self._augment.draw(length, self._feed.size, generator)
        transforms = self._policy.draw(length, generator) if self._policy else torch.empty(0)
        transforms = upload(transforms, self._workplace)
        parts = (shard.of(i, min(i + batch_size, length)) for i in range(0, length, batch_size))
        slices = [slice(part.start, part.stop) for part in parts]
        steps = self._feed.steps(Epoch(shown, order, draws, slices), generator)
        for step, places in zip(steps, slices, strict=True):
            images, *rest = self._batch(step, order[places], transforms[places])
            batch = Batch(self._uploads.send(images), *(upload(x, self._device) for x in rest))
            batch = self._with_extras(batch, step.positions)
            if self._is_paired:
                batch = self._with_copies(batch, step, order[places], transforms[places])
            yield batch

    def _with_copies(self, batch: Batch, step: Step, order: Tensor, transforms: Tensor) -> Batch:
        assert not isinstance(self._feed, MapFeed)
        stored, host_rows = len(self._memory), (order >= len(self._memory)).nonzero()[:, 0]
        rows, device_rows = (upload(host_rows, x) for x in (self._workplace, self._device))
        if self._adaptation is None or not len(rows):
            copies = batch.images[device_rows]
        else:
            chosen, positions = step.positions[rows] - stored, stored + torch.arange(len(rows))
            pixels = self._feed.decoded(self._adaptation, step, chosen)
            new = LabelledImages(pixels, step.new.labels[chosen])
            step = Step(upload(positions, self._workplace), new, step.draws[rows])
            own_transforms = transforms[rows] if self._policy else transforms
            copies = upload(self._batch(step, positions, own_transforms).images, self._device)
        return _batch_type(*self._extras, "decoded", "decoded_rows")(*batch, copies, device_rows)

    def _with_extras(self, batch: Batch, positions: Tensor) -> Batch:
        if not self._extras:
            return batch
        rows = upload(positions, self._device).clamp(max=len(self._memory))
        return _batch_type(*self._extras)(*batch, *(x[rows] for x in self._extras.values()))

    def _batch(self, step: Step, order: Tensor, transforms: Tensor) -> Batch:
        index, new, draws = step
        augment, policy = self._augment, self._policy
        if policy is None:
            return Batch(*self._reader.batch(index, order, new, augment, torch.float32, draws))
        pixels, labels, kinds = self._reader.batch(index, order, new, policy.before, None, draws)
        return Batch(policy.apply(pixels, transforms), labels, kinds)


@cache
def _batch_type(*extras: str) -> Any:
    return namedtuple("Batch", [*Batch._fields, *extras])


# Feeds: how a pool's new images and their decoded copies reach the batch op.


class Shown(NamedTuple):
    """An epoch's table of new images: a row for each original, and then for each copy."""

    sources: Tensor  # the original's number, on the CPU
    is_decoded: Tensor


class Epoch(NamedTuple):
    shown: Shown
    order: Tensor  # each place's position in the pool, on the CPU
    draws: Draws
    slices: list[slice]  # this process's places in each batch


class Feed(ABC):
    """Brings an epoch's new images to `device`. In the pool, they follow `stored` exemplars."""

    # Whether choosing no image uses up random numbers. A stored run resumes exactly only with this.
    draws_for_none = False

    def __init__(
        self, new: TaskImages, stored: int, adaptation: Adaptation | None, device: torch.device
    ) -> None:
        self.size, self._count, self._stored = new.shape[1:], len(new), stored
        self._adaptation, self._device, self._uploads = adaptation, device, Uploads(device)
        self._distinct_copies = adaptation.copies if adaptation else 0

    def draw(self, generator: torch.Generator) -> Shown:
        """Choose which images an epoch copies, and which it replaces."""
        sources = torch.arange(self._count, device="cpu")
        if (adaptation := self._adaptation) is None:
            return Shown(sources, torch.zeros_like(sources, dtype=torch.bool))
        copied, replaced = (
            torch.randperm(self._count, generator=generator)[:count]
            if count or self.draws_for_none
            else sources[:0]
            for count in (self._distinct_copies, adaptation.replaced)
        )
        copies = copied[torch.arange(adaptation.copies) % max(1, len(copied))]
        is_decoded = torch.arange(self._count + len(copies)) >= self._count
        is_decoded[replaced] = True
        return Shown(torch.cat([sources, copies]), is_decoded)

    @abstractmethod
    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]: ...

    def decoded(self, adaptation: Adaptation, step: Step, chosen: Tensor) -> Tensor:
        """Some of the step's new images, passed through the codec."""
        return adaptation.round_trip(step.new.images[chosen], step.new.labels[chosen])

    def _rows(self, order: Tensor) -> Tensor:
        """The table's rows for the new images among these positions."""
        return order[order >= self._stored] - self._stored

    def _step(
        self, order: Tensor, is_late: Tensor, images: Tensor, labels: Tensor, draws: Draws
    ) -> Step:
        """`is_late` and `labels` follow the `_rows`. `images` has the late rows last."""
        sorting, positions = is_late.argsort(stable=True), order.clone()
        places = (order >= self._stored).nonzero()[:, 0]
        positions[places[sorting]] = self._stored + torch.arange(len(places))
        new = LabelledImages(images, upload(labels[sorting], self._device))
        return Step(upload(positions, self._device), new, draws)


class ResidentFeed(Feed):
    """Images on the device, with room behind them for the copies."""

    def __init__(self, new: ResidentImages, stored: int, adaptation: Adaptation | None) -> None:
        super().__init__(new, stored, adaptation, new.images.device)
        self._originals, self._new = new, LabelledImages(new.images, new.labels)
        self._codes: Packed | None = None
        if adaptation is not None:
            self._new = LabelledImages(*(torch.cat([x, x[: adaptation.copies]]) for x in self._new))
            if adaptation.find_boxes is None:  # boxes follow the network, so they are found anew
                self._codes = adaptation.encode(new.images, new.labels)

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        device, (images, labels), (sources, is_decoded) = self._device, self._new, epoch.shown
        if self._adaptation is not None and len(rows := is_decoded.nonzero()[:, 0]):
            rows, chosen = upload(rows, device), upload(sources[rows], device)
            if self._adaptation.replaced:
                images[: self._count] = self._originals.images
            images[rows], labels[rows] = self._decoded(self._adaptation, chosen), labels[chosen]
        order, draws = upload(epoch.order, device), _upload_draws(epoch.draws, device)
        for places in epoch.slices:
            yield Step(order[places], self._new, draws[places])

    def decoded(self, adaptation: Adaptation, step: Step, chosen: Tensor) -> Tensor:
        return self._decoded(adaptation, chosen)

    def _decoded(self, adaptation: Adaptation, chosen: Tensor) -> Tensor:
        new = self._originals
        if self._codes is None:
            return adaptation.round_trip(new.images[chosen], new.labels[chosen])
        return adaptation.codec.decode_packed(self._codes, new.shape, chosen)


class StreamedFeed(Feed):
    """Images that workers read for each step.

    A bounded number of copies are encoded anew each epoch, and replaced images as they arrive.
    """

    def __init__(
        self,
        new: StreamedImages,
        stored: int,
        augment: Augment,
        adaptation: Adaptation | None,
        device: torch.device,
    ) -> None:
        super().__init__(new, stored, adaptation, device)
        self._new, self._labels = new, new.labels.cpu()
        self._workers_crop = augment.resized_crop and new.has_originals
        self._distinct_copies = min(self._distinct_copies, MAX_STREAMED_COPIES)

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        (sources, is_decoded), count, device = epoch.shown, self._count, self._device
        codes = self._encoded(sources[count : count + self._distinct_copies])
        numbers, seeds = epoch.order - self._stored, None
        is_original = (numbers >= 0) & (numbers < count)
        if self._workers_crop and epoch.draws.crops is not None:
            seeds = torch.randint(2**31, numbers.shape, generator=generator)
            # What a worker has cropped is left whole by the batch op, which still mirrors it.
            epoch.draws.crops[is_original, :4] = epoch.draws.crops.new_tensor([0, 0, *self.size])

        def request(places: slice) -> Request:
            wanted = is_original[places]
            return Request(
                numbers[places][wanted], None if seeds is None else seeds[places][wanted]
            )

        draws = _upload_draws(epoch.draws, device)
        loaded = self._new.load(map(request, epoch.slices))
        for images, places in zip(loaded, epoch.slices, strict=True):
            rows = self._rows(epoch.order[places])
            is_copy = rows >= count
            images = self._uploads.send(self._with_replaced(images, rows[~is_copy], is_decoded))
            if self._adaptation is not None and codes is not None and is_copy.any():
                index = upload((rows[is_copy] - count) % len(codes), codes.device)
                copies = self._adaptation.codec.decode_packed(codes, self._new.shape, index)
                images = torch.cat([images, upload(copies, device)])
            labels = self._labels[sources[rows]]
            yield self._step(epoch.order[places], is_copy, images, labels, draws[places])

    def _encoded(self, chosen: Tensor) -> Packed | None:
        """The codes of these originals, where the codec decodes them."""
        if (adaptation := self._adaptation) is None or not len(chosen):
            return None
        loaded = self._new.load(map(Request, chosen.split(_ENCODE_COUNT)))
        batches = zip(loaded, self._labels[chosen].split(_ENCODE_COUNT), strict=True)
        packed = Packed.cat([adaptation.encode(*self._for_encoder(*x)) for x in batches])
        return packed.to(self._device if adaptation.codec.decodes_on_device else "cpu")

    def _for_encoder(self, images: Tensor, labels: Tensor) -> LabelledImages:
        """Moves images and labels from the CPU to where the codec encodes them."""
        if self._adaptation is not None and self._adaptation.codec.encodes_on_host:
            return LabelledImages(images, labels)
        return LabelledImages(self._uploads.send(images), upload(labels, self._device))

    def _with_replaced(self, images: Tensor, numbers: Tensor, is_decoded: Tensor) -> Tensor:
        (rows,) = is_decoded[numbers].nonzero().T
        if self._adaptation is None or not len(rows):
            return images
        images, labels = self._for_encoder(images, self._labels[numbers[rows]])
        rows = upload(rows, images.device)
        images[rows] = self._adaptation.round_trip(images[rows], labels)
        return images


class MapFeed(Feed):
    """Feature maps that are read for each step. Those to be decoded are encoded only once."""

    draws_for_none = True

    def __init__(
        self, new: TaskMaps, stored: int, adaptation: Adaptation | None, device: torch.device
    ) -> None:
        super().__init__(new, stored, adaptation, device)
        self._new, self._labels = new, new.labels.cpu()
        if adaptation is not None:
            batches = new.batches(_ENCODE_COUNT)
            self._codes = Packed.cat([adaptation.encode(*batch) for batch in batches]).to(device)

    def steps(self, epoch: Epoch, generator: torch.Generator) -> Iterator[Step]:
        for places in epoch.slices:
            order = epoch.order[places]
            sources, is_decoded = (column[self._rows(order)] for column in epoch.shown)
            maps = self._uploads.send(self._new.read(sources[~is_decoded].numpy()))
            if self._adaptation is not None and is_decoded.any():
                codec, rows = self._adaptation.codec, upload(sources[is_decoded], self._device)
                maps = torch.cat([maps, codec.decode_packed(self._codes, self._new.shape, rows)])
            yield self._step(order, is_decoded, maps, self._labels[sources], Draws())


def open_feed(
    new: TaskImages | None,
    memory: ReplayMemory,
    augment: Augment,
    adaptation: Adaptation | None,
    device: torch.device,
) -> Feed:
    """A feed whose steps are on `device`."""
    if new is None and memory.codec.stores_maps:
        no_maps = torch.empty(0, *(memory.image_shape or (1, 1, 1)))
        new = TaskMaps(no_maps, torch.empty(0, dtype=torch.int64))
    if isinstance(new, TaskMaps):
        return MapFeed(new, len(memory), adaptation, device)
    if isinstance(new, StreamedImages):
        return StreamedFeed(new, len(memory), augment, adaptation, device)
    if new is None:
        nothing = torch.empty(0, *(memory.image_shape or (3, 1, 1)), dtype=torch.uint8)
        new = ResidentImages(nothing, nothing.new_empty(0, dtype=torch.int64))
    assert isinstance(new, ResidentImages)
    on_device = ResidentImages(new.images.to(device), new.labels.to(device))
    return ResidentFeed(on_device, len(memory), adaptation)


def _upload_draws(draws: Draws, device: torch.device) -> Draws:
    return Draws(
        *(None if x is None else upload(x, device) for x in (draws.crops, draws.brightness))
    )

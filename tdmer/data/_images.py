"""Some classes' images, on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdmer import ReplayMemory
from tdmer.data._dataset import Dataset, LabelledImages, Split, read_classes


class Shard(NamedTuple):
    """One of `count` processes."""

    rank: int = 0
    count: int = 1  # type: ignore[assignment]

    def of(self, start: int, stop: int) -> range:
        """This process's contiguous, near-equal part of a range. It may be empty."""
        length = stop - start
        first, last = (start + length * rank // self.count for rank in (self.rank, self.rank + 1))
        return range(first, last)


WHOLE = Shard()


class TaskImages(ABC):
    labels: Tensor  # int64, on the device

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def batches(self, batch_size: int, shard: Shard = WHOLE) -> Iterator[LabelledImages]:
        """The shard's uint8 test views, in order, on the device."""

    @abstractmethod
    def add_to(self, memory: ReplayMemory, features: Tensor | None) -> None:
        """Offer every image to `memory`, with a row of `features` each."""


class ResidentImages(TaskImages):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def batches(self, batch_size: int, shard: Shard = WHOLE) -> Iterator[LabelledImages]:
        part = shard.of(0, len(self))
        for start in part[::batch_size]:
            step = slice(start, min(start + batch_size, part.stop))
            yield LabelledImages(self.images[step], self.labels[step])

    def add_to(self, memory: ReplayMemory, features: Tensor | None) -> None:
        memory.add(self.images, self.labels, features)


def open_images(
    split: Split,
    classes: Sequence[int],
    first_label: int,
    device: torch.device,
    *,
    stream: bool,
    workers: int,
) -> TaskImages:
    """The images of `classes`, the j-th of which gets the label `first_label + j`."""
    images, labels = read_classes(split, classes, first_label)
    return ResidentImages(images.contiguous().to(device), labels.to(device))


def must_stream(dataset: Dataset, image_count: int, device: torch.device) -> bool:
    """Whether `image_count` images stay in their files. These sets all fit on a device."""
    return False

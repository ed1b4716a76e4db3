"""A split whose images stay encoded, in files or in Parquet cells, until they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tdmer.data._decode import Source, View
from tdmer.data._workers import Job, find_faults, in_workers, render

GROUP = 32  # images that go to a worker at a time, where no batch size decides


class Sources(Protocol):
    """Numbered encoded images."""

    def scan(self, numbers: np.ndarray) -> Iterator[Source]:
        """Those with the given ascending numbers."""

    def random_access(self, numbers: np.ndarray) -> Callable[[int], Source]:
        """A quick way to the image at any position in the ascending `numbers`."""


@dataclass(frozen=True, eq=False)
class EncodedSplit:
    sources: Sources
    numbers: np.ndarray  # each row's number in `sources`, ascending
    classes: Tensor
    view: View
    workers: int = 0
    trusted: bool = False  # not worth decoding in advance

    def read(self, rows: Tensor) -> Tensor:
        images = torch.empty(len(rows), 3, self.view.size, self.view.size, dtype=torch.uint8)
        for index, pixels in enumerate(self.stream(rows)):
            images[index * GROUP : (index + 1) * GROUP] = pixels
        return images

    def stream(self, rows: Tensor) -> Iterator[Tensor]:
        """What `read` gives, `GROUP` images at a time."""
        jobs = (Job(group, self.view) for group in self._groups(rows))
        return in_workers(render, jobs, self.workers if len(rows) > GROUP else 0)

    def without_faults(self, rows: Tensor, workers: int) -> tuple["EncodedSplit", dict[str, str]]:
        """Decode `rows`. Returns the split without those that fail, and complaints by name."""
        keep = torch.ones(len(self.classes), dtype=torch.bool)
        complaints = {}
        for index, faults in enumerate(in_workers(find_faults, self._groups(rows), workers)):
            for position, name, complaint in faults:
                keep[rows[index * GROUP + position]] = False
                complaints[name] = complaint
        kept = replace(self, numbers=self.numbers[keep.numpy()], classes=self.classes[keep])
        return kept, complaints

    def _groups(self, rows: Tensor) -> Iterator[list[Source]]:
        sources = self.sources.scan(self.numbers[rows.numpy()])
        while group := list(islice(sources, GROUP)):
            yield group

"""A split whose images stay encoded, in files or in Parquet cells, until they are read."""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tdmer.data._decode import Source, View
from tdmer.data._workers import Job, Workers, find_faults, render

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
    checksums: np.ndarray | None = None  # of each row's bytes, where `without_faults` has read them

    def read(self, rows: Tensor) -> Tensor:
        images = torch.empty(len(rows), 3, self.view.size, self.view.size, dtype=torch.uint8)
        for index, pixels in enumerate(self.stream(rows)):
            images[index * GROUP : (index + 1) * GROUP] = pixels
        return images

    def stream(self, rows: Tensor) -> Iterator[Tensor]:
        """What `read` gives, `GROUP` images at a time."""
        jobs = (Job(group, self.view) for group in self._groups(rows))
        return Workers(self.workers if len(rows) > GROUP else 0).map(render, jobs)

    def without_faults(
        self, rows: Tensor, workers: int, left_out: Collection[str] = ()
    ) -> tuple["EncodedSplit", dict[str, str]]:
        """Decode `rows`. Returns the split without those that fail, and complaints by name.

        The images named in `left_out` go too, with no complaint.
        """
        keep = np.ones(len(self.classes), dtype=bool)
        checksums = np.zeros(len(self.classes), dtype=np.uint32)
        complaints = {}
        examined = chain.from_iterable(Workers(workers).map(_examine, self._groups(rows)))
        for row, (name, complaint, checksum) in zip(rows.tolist(), examined, strict=True):
            keep[row], checksums[row] = not complaint and name not in left_out, checksum
            if complaint:
                complaints[name] = complaint
        numbers, classes = self.numbers[keep], self.classes[torch.from_numpy(keep)]
        kept = replace(self, numbers=numbers, classes=classes, checksums=checksums[keep])
        return kept, complaints

    def _groups(self, rows: Tensor) -> Iterator[list[Source]]:
        sources = self.sources.scan(self.numbers[rows.numpy()])
        while group := list(islice(sources, GROUP)):
            yield group


def _examine(sources: Sequence[Source]) -> list[tuple[str, str | None, int]]:
    """Each image's name, its fault if it has one, and otherwise the checksum of its bytes."""
    faults = {position: complaint for position, _, complaint in find_faults(sources)}
    return [
        (name, faults.get(position), 0 if position in faults else _checksum(content))
        for position, (name, content) in enumerate(sources)
    ]


def _checksum(content: Path | bytes | None) -> int:
    return zlib.crc32(content.read_bytes() if isinstance(content, Path) else content or b"")

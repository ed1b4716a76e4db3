"""Which file an image came from, as tensors that a memory can store with it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor

from tdmer.data._dataset import Dataset, Split, find_classes
from tdmer.data._encoded import EncodedSplit
from tdmer.data._files import plain_name

FILE, CHECKSUM = "origin_file", "origin_checksum"
NAME_BYTES = 160  # a longer path loses its beginning
ORIGIN_BYTES = NAME_BYTES + 8


def origins(
    split: Split, classes: Sequence[int], left_out: Tensor | None = None
) -> dict[str, Tensor]:
    """A row for each image of these classes, but for those at the positions `left_out`.

    The row is blank for an image that has no file.
    """
    rows = find_classes(split, classes)[0].numpy()
    if left_out is not None:
        rows = np.delete(rows, left_out.numpy())
    names, checksums = np.zeros(len(rows), f"S{NAME_BYTES}"), np.zeros(len(rows), np.int64)
    if isinstance(split, EncodedSplit):
        names[:] = [_tail(source.name) for source in split.sources.scan(split.numbers[rows])]
        if split.checksums is not None:
            checksums[:] = split.checksums[rows]
    files = names.view(np.uint8).reshape(len(rows), NAME_BYTES)
    return {FILE: torch.from_numpy(files), CHECKSUM: torch.from_numpy(checksums)}


def file_names(rows: Tensor) -> list[str]:
    """The text in the `FILE` rows of `origins`."""
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows.cpu().numpy()]


def is_same_file(stored: str, typed: str) -> bool:
    """Whether one path ends with the other, so that either may start from any folder above."""
    kept, given = (
        PurePath(_tail(name).decode(errors="ignore")).parts for name in (stored, plain_name(typed))
    )
    pairs = list(zip(reversed(kept), reversed(given), strict=False))
    return bool(pairs) and all(ours == theirs for ours, theirs in pairs)


def without_known(dataset: Dataset, known: Collection[tuple[int, int]]) -> tuple[Dataset, int]:
    """The data set without the images whose class and checksum are known, and their number."""

    def only_new(split: Split) -> Split:
        if not known or not isinstance(split, EncodedSplit) or split.checksums is None:
            return split
        pairs = zip(split.classes.tolist(), split.checksums.tolist(), strict=True)
        keep = np.array([pair not in known for pair in pairs], dtype=bool)
        numbers, classes = split.numbers[keep], split.classes[torch.from_numpy(keep)]
        return replace(split, numbers=numbers, classes=classes, checksums=split.checksums[keep])

    train, test = only_new(dataset.train), only_new(dataset.test)
    before = len(dataset.train.classes) + len(dataset.test.classes)
    return replace(dataset, train=train, test=test), before - len(train.classes) - len(test.classes)


def _tail(name: str) -> bytes:
    return PurePath(name).as_posix().encode(errors="backslashreplace")[-NAME_BYTES:]

"""A memory's exemplars as a torch Dataset."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from tdmer.memory._arena import Arena
from tdmer.memory._decoding import batch_from
from tdmer.ops import as_integers, check_positions

Transform = Callable[[Tensor], Any]


class ExemplarDataset(Dataset[tuple[Any, ...]]):
    """(image, label), or (image, label, extras), from a snapshot that is still compressed.

    The snapshot is one tensor that nobody writes. Forked workers share its pages, and torch hands
    it to spawned ones in shared memory.
    """

    def __init__(self, snapshot: Arena, transform: Transform | None) -> None:
        self._arena, self._transform = snapshot, transform

    def __len__(self) -> int:
        return self._arena.count

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        position = operator.index(index)
        is_from_end = -len(self) <= position < 0
        return self.__getitems__([position + len(self) * is_from_end])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, ...]]:
        """What a DataLoader calls: it decodes the whole batch in one op."""
        arena, positions = self._arena, as_integers(indices, "index")
        check_positions(positions, len(self))
        if arena.image_shape is None or len(positions) == 0:
            return []
        pixels, labels, _ = batch_from(
            arena, arena.image_shape, positions, None, None, None, None, validate=False
        )
        images = pixels.contiguous().unbind()
        columns: list[Any] = [map(self._transform, images) if self._transform else images]
        columns.append(labels.tolist())
        if extras := arena.read_extras(positions):
            rows = range(len(positions))
            columns.append({name: values[row] for name, values in extras.items()} for row in rows)
        return list(zip(*columns, strict=True))

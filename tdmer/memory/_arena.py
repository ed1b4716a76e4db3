"""The bytes of a memory, and the table that says where each class lies in them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import CP
from tdmer.codecs._base import Codec
from tdmer.memory._quota import Quota
from tdmer.ops._layout import CLASS_COLUMNS, ImageShape, Store

# Columns of the class table, which files store as it is.
COLUMNS = ("label", "raw", "coded", "seen", "tested", "passed")
LABEL, RAW, CODED, SEEN, TESTED, PASSED = range(len(COLUMNS))

_MOVE_BYTES = 4 << 20  # the most scratch that moving exemplars takes


class ClassContent(NamedTuple):
    """One class's exemplars, in order of priority, and what they were chosen from."""

    label: int
    raw: Tensor  # uint8 (raw, C·H·W)
    coded: Tensor  # uint8 (coded, code bytes)
    seen: int  # images offered so far
    tested: int  # those that were encoded
    passed: int  # those of them that were within the error limit


class Arena:
    """One byte buffer, cut into an equal slot per class: room for raw images, then for codes."""

    def __init__(self, size: int, codec: Codec, device: torch.device) -> None:
        self.codec = codec
        self.buffer = _allocate(size, device)
        self.image_shape: ImageShape | None = None
        self.quota = Quota(0, 0)
        self.table = np.zeros((0, len(COLUMNS)), dtype=np.int64)
        self.rows: dict[int, int] = {}  # label to row of the table
        self.count = 0
        self.nbytes = 0
        self._starts = np.zeros((0, 2), dtype=np.int64)  # of each row's raw images and codes
        self._kernel_table = torch.zeros((0, CLASS_COLUMNS), dtype=torch.int64, device=device)

    def store(self, image_shape: ImageShape) -> Store:
        """What the batch op reads."""
        rank = self.codec.rank if isinstance(self.codec, CP) and self.quota.coded else 0
        return Store(self.buffer, self._kernel_table, self.count, image_shape, rank)

    def read(self, row: int, image_shape: ImageShape) -> ClassContent:
        """Views of a class's exemplars, valid until the next `update`."""
        label, raw_count, coded_count, seen, tested, passed = self.table[row].tolist()
        raw_start, coded_start = self._starts[row].tolist()
        image_bytes, code_bytes = exemplar_bytes(self.codec, image_shape)
        raw = self._view(raw_start, raw_count, image_bytes)
        coded = self._view(coded_start, coded_count, code_bytes)
        return ClassContent(label, raw, coded, seen, tested, passed)

    def update(
        self, image_shape: ImageShape, quota: Quota, contents: Mapping[int, ClassContent], size: int
    ) -> None:
        """Write `contents` by row, and cut the other classes to `quota`, in `size` bytes.

        Rows past the table's end add classes. `contents` must not be views of the arena.
        """
        sizes = np.array(exemplar_bytes(self.codec, image_shape))
        old_count = len(self.table)
        added = sum(row >= old_count for row in contents)
        table = np.concatenate([self.table, np.zeros((added, len(COLUMNS)), dtype=np.int64)])
        table[:, [RAW, CODED]] = np.minimum(table[:, [RAW, CODED]], quota)
        kept_bytes = table[:old_count, [RAW, CODED]] * sizes
        for row, (label, raw, coded, *history) in contents.items():
            table[row] = (label, len(raw), len(coded), *history)
            kept_bytes[row : row + 1] = 0

        raw_room, coded_room = sizes * quota
        starts = np.arange(len(table))[:, None] * (raw_room + coded_room) + [0, raw_room]
        lengths = table[:, RAW] + table[:, CODED]
        kernel_columns = [table[:, LABEL], lengths.cumsum() - lengths, table[:, RAW], *starts.T]

        # Everything that can run out of memory comes before the first write.
        device = self.buffer.device
        kernel_table = torch.from_numpy(np.stack(kernel_columns, axis=1)).to(device)
        scratch = _allocate(min(_MOVE_BYTES, int(kept_bytes.max(initial=0))), device)
        buffer = self.buffer
        if size > len(buffer):
            buffer = _allocate(size, device)
            buffer[: len(self.buffer)] = self.buffer

        moves = np.stack([self._starts, starts[:old_count], kept_bytes], axis=2).reshape(-1, 3)
        _move_segments(buffer, moves, scratch)
        for row, content in contents.items():
            for start, data in zip(starts[row].tolist(), (content.raw, content.coded), strict=True):
                buffer[start : start + data.numel()] = data.flatten()
            self.rows[content.label] = row

        self.buffer, self.image_shape, self.quota, self.table = buffer, image_shape, quota, table
        self._starts, self._kernel_table = starts, kernel_table
        self.count = int(lengths.sum())
        self.nbytes = int((table[:, [RAW, CODED]] * sizes).sum())

    def _view(self, start: int, count: int, row_bytes: int) -> Tensor:
        return self.buffer[start : start + count * row_bytes].view(count, row_bytes)


def exemplar_bytes(codec: Codec, image_shape: ImageShape) -> tuple[int, int]:
    """The sizes of a raw exemplar and of a coded one."""
    return math.prod(image_shape), codec._code_bytes(image_shape)


def _allocate(size: int, device: torch.device) -> Tensor:
    try:
        # A tensor made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise MemoryError(
            f"Cannot allocate {size} bytes for the replay memory on {device}. "
            "Lower the budget, or use a device with more memory."
        ) from error


def _move_segments(buffer: Tensor, moves: np.ndarray, scratch: Tensor) -> None:
    """Apply (source, target, length) rows, whose sources and targets both ascend, in place.

    Leftward moves go first to last and rightward ones last to first, so that no byte is
    overwritten before it is read.
    """
    moves = moves[moves[:, 2] > 0]
    leftward, rightward = moves[moves[:, 1] < moves[:, 0]], moves[moves[:, 1] > moves[:, 0]]
    for source, target, length in leftward.tolist() + rightward[::-1].tolist():
        steps = range(0, length, len(scratch))
        for offset in steps if target < source else reversed(steps):
            piece = scratch[: length - offset]
            piece.copy_(buffer.narrow(0, source + offset, len(piece)))
            buffer.narrow(0, target + offset, len(piece)).copy_(piece)

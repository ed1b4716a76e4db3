"""The bytes of a memory, and the table that says where each class lies in them."""

import copy
from collections.abc import Collection, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import OFFSET_BYTES, Codec, Packed, gather_spans
from tdmer.memory._content import ClassContent
from tdmer.memory._extras import NO_EXTRAS, Schema
from tdmer.memory._quota import Quota
from tdmer.ops import (
    Decoder,
    ImageShape,
    Store,
    code_spans,
    is_better_on_host,
    is_native_shape,
    upload,
)

# Columns of the class table. Files store all but the last as they are.
COLUMNS = ("label", "raw", "coded", "seen", "tested", "passed", "unordered")
LABEL, RAW, CODED, SEEN, TESTED, PASSED, UNORDERED = range(len(COLUMNS))

# Segments of a class's slot. Only codes that vary in size have ends.
_SEGMENTS = 5
IMAGES, IMAGE_EXTRAS, ENDS, CODE_EXTRAS, CODES = range(_SEGMENTS)

_MOVE_BYTES = 4 << 20  # the size limit of the scratch buffer for moving exemplars


class BudgetError(MemoryError):
    """The device cannot hold the replay memory."""


class FoundCodes(NamedTuple):
    places: Tensor  # among the positions that were asked for
    labels: Tensor
    codes: Packed


class Patch(NamedTuple):
    """A change within one class's slot."""

    entry: list[int]  # its row of the table
    starts: list[int]  # of its segments
    lengths: list[int]
    writes: list[tuple[int, Tensor]]  # offsets in the buffer, and bytes that are not views of it


class _Lookup(NamedTuple):
    """From positions to bytes, on the arena's device."""

    classes: Tensor  # as the batch op reads them
    firsts: Tensor
    extras: Tensor  # (K, 2): where the extras of raw and of coded exemplars start


class Arena:
    """One byte buffer, cut into a slot per class. The slots are equal unless the quota has shares.

    Each of a slot's segments is followed by room to grow, so that a stream can fill it in place.
    """

    def __init__(self, size: int, codec: Codec, device: torch.device) -> None:
        self.codec = codec
        self.buffer = _allocate(size, device)
        self.image_shape: ImageShape | None = None
        self.schema = NO_EXTRAS
        self.quota = Quota(0, 0)
        self.table = np.zeros((0, len(COLUMNS)), dtype=np.int64)
        self.starts = np.zeros((0, _SEGMENTS), dtype=np.int64)
        self.lengths = np.zeros((0, _SEGMENTS), dtype=np.int64)
        self.rows: dict[int, int] = {}  # label to row of the table
        self.count = 0
        self.nbytes = 0
        # What a batch needs is kept ready, so that its cost does not grow with the classes.
        self._code_count = 0
        self._decoder = Decoder()
        self._lookup: _Lookup | None = None  # None once positions have shifted

    @property
    def has_codes(self) -> bool:
        return self._code_count > 0

    @property
    def has_other_codes(self) -> bool:
        """Whether it holds codes that their codec must decode, instead of the batch op."""
        is_slow = bool(self._decoder.inverse_step) and is_better_on_host(
            self.buffer.device, "batch"
        )
        return self.has_codes and (is_slow or not any(self._decoder))

    @property
    def coded_bytes(self) -> np.ndarray:
        """The bytes of each class's codes, including their offsets and extras."""
        return self.lengths[:, ENDS:].sum(1)

    def store(self, image_shape: ImageShape) -> Store:
        """What the batch op reads."""
        decoder = self._decoder if self.has_codes and not self.has_other_codes else Decoder()
        return Store(self.buffer, self._find().classes, self.count, image_shape, decoder)

    def read(self, row: int, image_shape: ImageShape) -> ClassContent:
        """A class's exemplars, as views that are valid until the next change."""
        label, raw_count, coded_count, seen, tested, passed, unordered = self.table[row].tolist()
        spans = zip(self.starts[row].tolist(), self.lengths[row].tolist(), strict=True)
        raw, raw_extras, ends, code_extras, data = (self.buffer[a : a + n] for a, n in spans)
        if (code_bytes := self.codec._code_bytes(image_shape)) is None:
            coded = Packed(data, ends.clone().view(torch.int32))  # a slot is not aligned
        else:
            coded = Packed(data.view(coded_count, code_bytes))
        images, extras = raw.view(raw_count, self.codec._raw_bytes(image_shape)), None
        if size := self.schema.nbytes:
            extras = raw_extras.view(raw_count, size), code_extras.view(coded_count, size)
        return ClassContent(label, images, coded, seen, tested, passed, bool(unordered), extras)

    def find_codes(self, positions: Tensor, image_shape: ImageShape) -> FoundCodes:
        """Copy the codes at `positions`, skipping positions that hold no coded exemplar."""
        classes = self._find().classes[self._rows_at(positions)]
        labels, first, raw_count, _, ends_offset, coded_offset = classes.unbind(1)
        numbers = positions - first - raw_count
        (places,) = ((positions >= 0) & (positions < self.count) & (numbers >= 0)).nonzero().T
        numbers, ends_offset, coded_offset = (
            column[places] for column in (numbers, ends_offset, coded_offset)
        )
        if (size := self.codec._code_bytes(image_shape)) is not None:
            offsets = upload(coded_offset + numbers * size, self.buffer.device)
            codes = Packed(self.buffer.unfold(0, size, 1)[offsets])
        else:
            starts, stops = code_spans(self.buffer, ends_offset, numbers)
            codes = gather_spans(self.buffer, coded_offset + starts, coded_offset + stops)
        return FoundCodes(places, labels[places], codes)

    def read_extras(self, positions: Tensor) -> dict[str, Tensor]:
        """Copies of the extras at positions that are in range."""
        if not self.schema.extras:
            return {}
        rows = self.buffer.unfold(0, self.schema.nbytes, 1)[self._extras_at(positions)]
        return self.schema.unpack(rows)

    def write_extras(self, positions: Tensor, columns: Tensor, rows: Tensor) -> None:
        """Overwrite some bytes of the extras at distinct positions that are in range."""
        self.buffer[self._extras_at(positions)[:, None] + columns.to(self.buffer.device)] = rows

    def snapshot(self) -> "Arena":
        """A copy on the CPU without the unused room. It can be read, but not changed."""
        other = copy.copy(self)
        other.table, other.lengths = self.table.copy(), self.lengths.copy()
        other.starts = self.lengths.cumsum().reshape(self.lengths.shape) - self.lengths
        other.rows, other._lookup = dict(self.rows), None
        other.buffer = _allocate(self.nbytes, torch.device("cpu"))
        moves = np.stack([self.starts, other.starts, self.lengths], axis=2).reshape(-1, 3)
        _copy_segments(self.buffer, other.buffer, moves)
        return other

    def for_host(self) -> "Arena":
        """An arena whose `find_codes` takes positions on the CPU, and never waits for a GPU."""
        if not self.codec._decodes_on_device:
            return self.snapshot()
        other = copy.copy(self)
        other._lookup = _make_lookup(self.table, self.starts, torch.device("cpu"))
        return other

    def for_pickle(self) -> tuple["Arena", Tensor]:
        """Return a snapshot, and an empty tensor that records the device for `map_location`."""
        snapshot: Any = self.snapshot()
        # torch would send a tensor as shared memory, which is freed before the new process starts.
        if get_spawning_popen() is not None:
            snapshot.buffer = snapshot.buffer.numpy()
        return snapshot, self.buffer.new_empty(0)

    @classmethod
    def from_pickle(cls, snapshot: "Arena", place: Tensor, size: int) -> "Arena":
        if isinstance(snapshot.buffer, np.ndarray):
            snapshot.buffer = torch.from_numpy(snapshot.buffer)
        arena = cls(size, snapshot.codec, place.device)
        if (shape := snapshot.image_shape) is not None:
            contents = {row: snapshot.read(row, shape) for row in range(len(snapshot.table))}
            arena.update(shape, snapshot.quota, contents, size, snapshot.schema)
        return arena

    def apply(self, patches: Mapping[int, Patch]) -> None:
        """Change some rows, at a cost that does not depend on the others. It allocates nothing."""
        for row, (entry, starts, lengths, writes) in patches.items():
            for start, data in writes:
                self.buffer[start : start + len(data)] = data
            raw, coded = self.table[row, RAW : CODED + 1].tolist()
            if [raw, coded] != entry[RAW : CODED + 1] or starts != self.starts[row].tolist():
                self._lookup = None
            self.count += entry[RAW] + entry[CODED] - raw - coded
            self._code_count += entry[CODED] - coded
            self.nbytes += sum(lengths) - sum(self.lengths[row].tolist())
            self.table[row], self.starts[row], self.lengths[row] = entry, starts, lengths

    def reallocate(self, size: int) -> None:
        """Give an arena that has no classes a new buffer of `size` bytes."""
        self.buffer = _allocate(size, self.buffer.device)

    def emptied(
        self, image_shape: ImageShape, quota: Quota, contents: Mapping[int, ClassContent]
    ) -> set[int]:
        """The labels that `update` would leave without an exemplar, given these arguments."""
        table, _ = self._cut(image_shape, quota, contents)
        is_lost = self.table[:, [RAW, CODED]].any(1) & ~table[:, [RAW, CODED]].any(1)
        cut = {int(table[row, LABEL]) for row in np.flatnonzero(is_lost) if row not in contents}
        return cut | {c.label for c in contents.values() if len(c.raw) + len(c.coded) == 0}

    def update(
        self,
        image_shape: ImageShape,
        quota: Quota,
        contents: Mapping[int, ClassContent],
        size: int,
        schema: Schema = NO_EXTRAS,
    ) -> None:
        """Write `contents` by row, and cut the other classes to `quota`, in `size` bytes.

        Rows past the table's end add classes. `contents` must not be views of the arena.
        If `size` differs from the buffer's size, a new buffer replaces the old one.
        """
        old_count = len(self.table)
        added = [(0, sum(row >= old_count for row in contents)), (0, 0)]
        table, lengths = (np.pad(x, added) for x in self._cut(image_shape, quota, contents))
        kept_bytes = lengths[:old_count].copy()
        segments = {row: _segments(content) for row, content in contents.items()}
        for row, (label, raw, coded, *history, _) in contents.items():
            table[row] = (label, len(raw), len(coded), *history)
            lengths[row] = [len(segment) for segment in segments[row]]
            kept_bytes[row : row + 1] = 0

        code_bytes, extra_bytes = self.codec._code_bytes(image_shape), schema.nbytes
        reserved = np.zeros_like(lengths)
        most_raw, room = quota.columns(table[:, LABEL])
        reserved[:, IMAGES] = most_raw * self.codec._raw_bytes(image_shape)
        reserved[:, IMAGE_EXTRAS] = most_raw * extra_bytes
        if code_bytes is None:
            # How many more codes will fit is a guess, which a stream corrects when it must.
            used = lengths[:, ENDS:].sum(1)
            places = table[:, CODED] * room // used.clip(min=1)
            reserved[:, ENDS] = places * OFFSET_BYTES
            reserved[:, CODE_EXTRAS] = places * extra_bytes
        else:
            reserved[:, CODE_EXTRAS] = room // (code_bytes + extra_bytes) * extra_bytes
        slots = np.arange(len(table)) * (size // len(table))
        if quota.shares:
            slot_bytes = reserved[:, :ENDS].sum(1) + room
            slots = slot_bytes.cumsum() - slot_bytes
        starts = slots[:, None] + reserved.cumsum(1) - reserved

        # Everything that can run out of memory comes before the first write.
        device = self.buffer.device
        lookup = _make_lookup(table, starts, device)
        scratch = _allocate(min(_MOVE_BYTES, int(kept_bytes.max(initial=0))), device)
        buffer = self.buffer if size == len(self.buffer) else _allocate(size, device)
        if size > len(self.buffer):
            buffer[: len(self.buffer)] = self.buffer

        moves = np.stack([self.starts, starts[:old_count], kept_bytes], axis=2).reshape(-1, 3)
        if size < len(self.buffer):
            _copy_segments(self.buffer, buffer, moves)
        else:
            _move_segments(buffer, moves, scratch)
        for row, content in contents.items():
            for start, segment in zip(starts[row].tolist(), segments[row], strict=True):
                if len(segment):
                    buffer[start : start + len(segment)] = segment
            self.rows[content.label] = row

        self.buffer, self.image_shape, self.schema, self.quota = buffer, image_shape, schema, quota
        self.table, self.starts, self.lengths, self._lookup = table, starts, lengths, lookup
        self._code_count = int(table[:, CODED].sum())
        self.count, self.nbytes = int(table[:, RAW].sum()) + self._code_count, int(lengths.sum())
        self._decoder = _decoder_for(self.codec, image_shape)

    def _cut(
        self, image_shape: ImageShape, quota: Quota, replaced: Collection[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the table and the segment lengths as they would be after a cut to `quota`."""
        table, lengths, extra_bytes = self.table.copy(), self.lengths.copy(), self.schema.nbytes
        most_raw, room = quota.columns(table[:, LABEL])
        table[:, RAW] = np.minimum(table[:, RAW], most_raw)
        if code_bytes := self.codec._code_bytes(image_shape):
            table[:, CODED] = np.minimum(table[:, CODED], room // (code_bytes + extra_bytes))
            lengths[:, CODES] = table[:, CODED] * code_bytes
        else:
            for row in np.flatnonzero(self.coded_bytes > room).tolist():
                if row not in replaced:
                    coded = self.read(row, image_shape).coded
                    kept = coded.prefix_within(int(room[row]), extra_bytes)
                    table[row, CODED], lengths[row, CODES] = len(kept), kept.data.numel()
            lengths[:, ENDS] = table[:, CODED] * OFFSET_BYTES
        lengths[:, IMAGES] = table[:, RAW] * self.codec._raw_bytes(image_shape)
        lengths[:, [IMAGE_EXTRAS, CODE_EXTRAS]] = table[:, [RAW, CODED]] * extra_bytes
        return table, lengths

    def _find(self) -> _Lookup:
        if self._lookup is None:
            self._lookup = _make_lookup(self.table, self.starts, self.buffer.device)
        return self._lookup

    def _rows_at(self, positions: Tensor) -> Tensor:
        return torch.searchsorted(self._find().firsts, positions.contiguous(), right=True) - 1

    def _extras_at(self, positions: Tensor) -> Tensor:
        positions = positions.to(self.buffer.device)
        lookup, rows = self._find(), self._rows_at(positions)
        numbers, raw_count = positions - lookup.firsts[rows], lookup.classes[rows, 2]
        is_coded = (numbers >= raw_count).long()
        return lookup.extras[rows, is_coded] + (numbers - raw_count * is_coded) * self.schema.nbytes


def _make_lookup(table: np.ndarray, starts: np.ndarray, device: torch.device) -> _Lookup:
    counts = table[:, RAW] + table[:, CODED]
    firsts = counts.cumsum() - counts
    offsets = (starts[:, segment] for segment in (IMAGES, ENDS, CODES))
    classes = np.stack([table[:, LABEL], firsts, table[:, RAW], *offsets], axis=1)
    parts = classes, firsts, starts[:, [IMAGE_EXTRAS, CODE_EXTRAS]]
    return _Lookup(*(torch.from_numpy(part).to(device) for part in parts))


def _decoder_for(codec: Codec, image_shape: ImageShape) -> Decoder:
    """The batch op's decoder, which is all zeros if the op cannot read the codes."""
    decoder = codec._decoder() or Decoder()
    # SparseTucker's own kernel takes shapes that the batch op's does not.
    return Decoder() if decoder.inverse_step and not is_native_shape(image_shape, 0) else decoder


def _segments(content: ClassContent) -> list[Tensor]:
    data, ends = content.coded.data.flatten(), content.coded.ends
    nothing = data[:0]
    offsets = nothing if ends is None or len(ends) == 0 else ends.view(torch.uint8)
    raw_extras, code_extras = content.extras or (nothing, nothing)
    return [content.raw.flatten(), raw_extras.flatten(), offsets, code_extras.flatten(), data]


def _allocate(size: int, device: torch.device) -> Tensor:
    try:
        # A tensor made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise BudgetError(
            f"Cannot allocate {size} bytes for the replay memory on {device}. "
            "Lower the budget, or use a device with more memory."
        ) from error


def _copy_segments(old: Tensor, new: Tensor, moves: np.ndarray) -> None:
    """Apply (source, target, length) rows from one buffer to another."""
    for source, target, length in moves[moves[:, 2] > 0].tolist():
        new[target : target + length] = old[source : source + length]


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

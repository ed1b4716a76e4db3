"""Adding images to stored classes in place, at a cost independent of the memory's size."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import OFFSET_BYTES, Packed
from tdmer.memory._arena import (
    CODED,
    LABEL,
    PASSED,
    RAW,
    SEEN,
    TESTED,
    UNORDERED,
    Arena,
    Patch,
    count_levels,
)
from tdmer.memory._checks import Shortage
from tdmer.memory._quota import MAX_VARYING_BYTES
from tdmer.memory._selection import Offer, encode_limit
from tdmer.memory._slots import CODE_EXTRAS, CODES, ENDS, IMAGE_EXTRAS, IMAGES

# The random choices of a stream, for one class. They touch no pixels.
#
# There are two reservoirs. The first holds a uniform sample of the class as raw images. The images
# that it rejects or evicts go to the second, which holds a uniform sample of them as codes.


# Codes that vary in size cannot replace one another in place. A class that fills its room past the
# high mark is rewritten once, down to the low mark, and then appends. The high mark is below 1
# because the space for offsets and for codes runs out unevenly. Small classes are always rewritten.
_LOW_MARK, _HIGH_MARK = 31 / 32, 127 / 128
_SMALL_CLASS = 64

Source = int  # an image's position among the new ones, or ~n for the class's nth stored exemplar


class NewCode(NamedTuple):
    key: float
    cost: int  # with its offset and extras
    data: Tensor
    extras: Tensor | None


def choose_raw(
    members: list[int], stored: int, seen: int, quota: int, rng: np.random.Generator
) -> tuple[dict[int, Source], list[Source]]:
    """Return the image for each raw place that changes, and the images that are left over.

    Each image joins by one step of a Fisher-Yates shuffle, so every prefix is a uniform sample.
    """
    places: dict[int, Source] = {}
    left = []
    for member, draw in zip(members, rng.random(len(members)).tolist(), strict=True):
        seen += 1
        if stored < quota:
            place = int(draw * (stored + 1))
            places[stored] = places.get(place, ~place)
            places[place] = member
            stored += 1
        elif (place := int(draw * seen)) < quota:
            left.append(places.get(place, ~place))
            places[place] = member
        else:
            left.append(member)
    return places, left


class CodeReservoir:
    """Keeps the codes of the images whose keys lie below a threshold, which falls to make room.

    Each image has a uniform random key, so neither its age nor its size decides its rank. No key
    is stored: given the counts, the threshold and the old keys can be drawn afresh at each `add`.
    `tested` counts the images below the threshold, and `passed` those of them that can be kept.
    """

    def __init__(
        self,
        offered: list[Source],
        earlier: int,
        counts: tuple[int, int, int],
        used: int,
        room: int,
        rng: np.random.Generator,
    ) -> None:
        """`earlier` images were offered before. `counts` are the codes, `tested` and `passed`."""
        self.stored, tested, passed = counts
        self._failures = tested - passed
        if self._failures and passed > self.stored:
            # Some codes that passed were dropped later, so scale the failures down to match.
            share = rng.beta(self.stored + 1, passed - self.stored)
            self._failures = int(rng.binomial(self._failures, share))
        below = self.stored + self._failures
        self._start = rng.beta(below + 1, earlier - below) if earlier > below else 1.0
        self._threshold = self._start
        keyed = zip(rng.random(len(offered)).tolist(), offered, strict=True)
        self._queue = sorted(pair for pair in keyed if pair[0] < self._threshold)
        self._round: list[tuple[float, Source]] = []
        self._failed_keys: list[float] = []
        self._top: float | None = None  # the highest key of a stored code, once it is needed
        self._swaps: dict[int, int] = {}  # a lazy shuffle of the stored codes
        self._room, self._rng = room, rng
        self.used = used
        self.kept: list[NewCode] = []  # by key
        self.evicted: list[int] = []  # places of stored codes

    @property
    def finished(self) -> bool:
        return not self._queue

    @property
    def ran_out(self) -> bool:
        """Whether room is left because images were rejected and no candidate remains."""
        return bool(self._failed_keys) and self._threshold == 1 and self.used < self._room

    def start_round(self, usual_cost: int, limit: int) -> list[Source]:
        """The candidates with the lowest keys, no more than could fill the class."""
        count = self.stored + len(self.kept)
        cost = self.used / count if count else usual_cost
        pass_rate = (count + 1) / (count + self._failures + len(self._failed_keys) + 1)
        take = min(math.ceil((self._room / cost + 1) / pass_rate), limit)
        self._round, self._queue = self._queue[:take], self._queue[take:]
        return [source for _, source in self._round]

    def finish_round(
        self,
        codes: list[tuple[int, Tensor, Tensor | None] | None],
        stored_cost: Callable[[int], int],
        sizes_vary: bool,
    ) -> None:
        """Take each candidate's cost, code and extras, or None if it is over the error limit."""
        for (key, _), code in zip(self._round, codes, strict=True):
            if code is None or code[0] > self._room:
                self._failed_keys.append(key)
            else:
                self.kept.append(NewCode(key, *code))
                self.used += code[0]
        is_large = sizes_vary and self.stored + len(self.kept) > _SMALL_CLASS
        low, high = (_LOW_MARK, _HIGH_MARK) if is_large else (1, 1)
        if self.kept and self.used > high * self._room:
            while self.used > low * self._room:
                self.used -= self._drop_highest(stored_cost)
            del self._queue[bisect.bisect(self._queue, (self._threshold,)) :]

    def history(self) -> tuple[int, int]:
        """The new `tested` and `passed`."""
        passed, failures = self.stored + len(self.kept), self._failures
        if failures and self._threshold < self._start:
            failures = int(self._rng.binomial(failures, self._threshold / self._start))
        return passed + failures + sum(key < self._threshold for key in self._failed_keys), passed

    def _drop_highest(self, stored_cost: Callable[[int], int]) -> int:
        """Lower the threshold to the highest key, and return the bytes that this frees."""
        if self._top is None and self.stored:
            self._top = self._threshold * self._rng.random() ** (1 / self.stored)
        if self._top is None or (self.kept and self.kept[-1].key > self._top):
            self._threshold, cost, _, _ = self.kept.pop()
            return cost
        self._threshold, self._top = self._top, None
        pick = int(self._rng.random() * self.stored)
        self.stored -= 1
        self.evicted.append(self._swaps.get(pick, pick))
        self._swaps[pick] = self._swaps.get(self.stored, self.stored)
        return stored_cost(self.evicted[-1])


_RECENT_CODES = 64  # the mean size of this many codes predicts the size of the next ones


class Plan(NamedTuple):
    patches: dict[int, Patch]  # by row
    short: list[Shortage]


def plan_stream(
    arena: Arena, members: Mapping[int, np.ndarray], offer: Offer, rng: np.random.Generator
) -> Plan:
    """Plan how new images change stored classes. `members` holds their positions by label."""
    classes = [
        _Class(arena, arena.rows[label], positions.tolist(), offer, rng)
        for label, positions in members.items()
    ]
    waiting = classes
    while waiting := [one for one in waiting if not one.reservoir.finished]:
        for group in _start_rounds(waiting, encode_limit(offer.shape)):
            _encode(group, offer)
    entering = [(one, list(one.raw_places.values())) for one in classes if one.raw_places]
    exemplars = iter(_fetch(entering, offer))
    for one, _ in entering:
        for place in one.raw_places:
            values, row = next(exemplars)
            one.write(IMAGES, IMAGE_EXTRAS, place, offer.codec.to_raw_rows(values[None])[0], row)
    patches = {one.row: one.finish() for one in classes}
    short = [
        Shortage(one.entry[LABEL], one.entry[RAW], one.entry[CODED], one.reservoir.used)
        for one in classes
        if one.reservoir.ran_out
    ]
    return Plan(patches, short)


class _Class:
    """Builds the patch for one class."""

    def __init__(
        self, arena: Arena, row: int, members: list[int], offer: Offer, rng: np.random.Generator
    ) -> None:
        self._arena, self.row, self._shape, self._rng = arena, row, offer.shape, rng
        self.entry: list[int] = arena.table[row].tolist()
        self._starts: list[int] = arena.starts[row].tolist()
        self._lengths: list[int] = arena.lengths[row].tolist()
        self._writes: list[tuple[int, int, Tensor]] = []
        self._levels = arena.levels[row].copy()
        self._sizes: np.ndarray | None = None
        self.image_bytes, self._extra_bytes = (
            offer.codec.raw_exemplar_bytes(offer.shape),
            arena.schema.nbytes,
        )
        self._code_bytes = arena.codec.fixed_code_bytes(offer.shape)
        self._overhead = self._extra_bytes + (OFFSET_BYTES if self._code_bytes is None else 0)

        _, raw, coded, seen, tested, passed, _ = self.entry
        quota = arena.quota.of(self.entry[LABEL])
        if arena.is_pooled and quota.room:  # the codes are appended, and made to fit afterwards
            quota = quota._replace(room=MAX_VARYING_BYTES)
        self._quota = quota
        self.raw_places, left = choose_raw(members, raw, seen, quota.raw, rng)
        self.entry[RAW], self.entry[SEEN] = raw + len(members) - len(left), seen + len(members)
        counts, used = (coded, tested, passed), sum(self._lengths[ENDS:])
        offered = left if quota.room else []
        self.reservoir = CodeReservoir(offered, seen - raw, counts, used, quota.room, rng)

    def start_round(self, limit: int) -> list[Source]:
        guess = (self._code_bytes or self.image_bytes) + self._overhead
        return self.reservoir.start_round(guess, limit)

    def finish_round(self, codes: list[tuple[Tensor, Tensor | None] | None]) -> None:
        priced = [code and (len(code[0]) + self._overhead, *code) for code in codes]
        self.reservoir.finish_round(priced, self._stored_cost, self._code_bytes is None)

    def read(
        self, segment: int, extras: int, place: int, size: int
    ) -> tuple[Tensor, Tensor | None]:
        """A copy of a stored exemplar of fixed size, and of its extras."""
        buffer, count = self._arena.buffer, self._extra_bytes
        data = buffer.narrow(0, self._starts[segment] + place * size, size).clone()
        if count == 0:
            return data, None
        return data, buffer.narrow(0, self._starts[extras] + place * count, count).clone()

    def read_raw(self, place: int) -> tuple[Tensor, Tensor | None]:
        """A raw exemplar's values, and its extras."""
        data, row = self.read(IMAGES, IMAGE_EXTRAS, place, self.image_bytes)
        return self._arena.codec.from_raw_rows(data[None])[0], row

    def write(
        self, segment: int, extras: int, place: int, data: Tensor, row: Tensor | None
    ) -> None:
        self._put(segment, place * len(data), data)
        if row is not None:
            self._put(extras, place * len(row), row)

    def finish(self) -> Patch:
        kept, evicted = self.reservoir.kept, self.reservoir.evicted
        if self._code_bytes is not None:
            self._place_codes(kept, evicted, self._code_bytes)
        elif evicted or (kept and not self._has_places_for(kept)):
            self._rewrite_codes(kept, evicted)
        elif kept:
            self._append_codes(*_join(kept))
        if kept and self._arena.codec.level_count > 1:
            sizes, data, _ = _join(kept)
            codes = Packed.of_sizes(torch.from_numpy(data), torch.from_numpy(sizes))
            self._levels += count_levels(self._arena.codec, codes)
        self.entry[TESTED], self.entry[PASSED] = self.reservoir.history()
        self.entry[CODED] = self.entry[PASSED]
        return Patch(self.entry, self._starts, self._lengths, self._levels, self._writes)

    def _put(self, segment: int, offset: int, data: Tensor) -> None:
        self._writes.append((segment, offset, data))
        self._lengths[segment] = max(self._lengths[segment], offset + len(data))

    def _stored_cost(self, place: int) -> int:
        if self._code_bytes is not None:
            return self._code_bytes + self._overhead
        return int(self._stored_sizes()[place]) + self._overhead

    def _stored_sizes(self) -> np.ndarray:
        """The stored codes' sizes. They are read only for a rewrite, whose cost is far larger."""
        if self._sizes is None:
            self._sizes = np.diff(self._segment(ENDS).view("<i4"), prepend=0)
        return self._sizes

    def _segment(self, segment: int) -> np.ndarray:
        start, length = self._starts[segment], self._lengths[segment]
        return self._arena.buffer[start : start + length].cpu().numpy()

    def _place_codes(self, kept: list[NewCode], evicted: list[int], size: int) -> None:
        """Put new codes in the evicted places. Swap in the rest to keep the order random."""
        codes = [(code.data, code.extras) for code in kept]
        places = dict(zip(evicted, codes, strict=False))
        for end, code in enumerate(codes[len(evicted) :], self.entry[CODED]):
            place = int(self._rng.random() * (end + 1))
            if place < end:
                places[end] = places.get(place) or self.read(CODES, CODE_EXTRAS, place, size)
            places[place] = code
        for place, code in places.items():
            self.write(CODES, CODE_EXTRAS, place, *code)

    def _has_places_for(self, kept: list[NewCode]) -> bool:
        if self._arena.is_pooled:
            return True
        places = (self._starts[CODE_EXTRAS] - self._starts[ENDS]) // OFFSET_BYTES
        free = self._starts[ENDS] + self._quota.room - self._starts[CODES]
        needed = self._lengths[CODES] + sum(len(code.data) for code in kept)
        return self.entry[CODED] + len(kept) <= places and needed <= free

    def _append_codes(self, sizes: np.ndarray, data: np.ndarray, extras: np.ndarray) -> None:
        ends = (self._lengths[CODES] + sizes.cumsum()).astype("<i4").view(np.uint8)
        for segment, part in ((ENDS, ends), (CODES, data), (CODE_EXTRAS, extras)):
            if len(part):
                self._put(segment, self._lengths[segment], torch.from_numpy(part))
        self.entry[UNORDERED] = 1

    def _rewrite_codes(self, kept: list[NewCode], evicted: list[int]) -> None:
        """Close the gaps, and divide the free bytes among the segments to suit future codes."""
        sizes = self._stored_sizes()
        stays = np.ones(len(sizes), dtype=bool)
        stays[evicted] = False
        data = self._segment(CODES)[stays.repeat(sizes)]
        extras = self._segment(CODE_EXTRAS)[stays.repeat(self._extra_bytes)]
        parts = [(sizes[stays], data, extras), *([_join(kept)] if kept else [])]

        sizes = np.concatenate([part[0] for part in parts])
        if places := len(sizes):
            usual_cost = sizes[-_RECENT_CODES:].mean() + self._overhead
            places += int((self._quota.room - self.reservoir.used) / usual_cost)
        self._starts[CODE_EXTRAS] = self._starts[ENDS] + places * OFFSET_BYTES
        self._starts[CODES] = self._starts[ENDS] + places * self._overhead
        self._lengths[ENDS:] = 0, 0, 0
        for part in parts:
            self._append_codes(*part)


def _join(codes: list[NewCode]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the codes' sizes, their concatenated bytes and their concatenated extras."""
    data = torch.cat([code.data for code in codes]).numpy()
    rows = [code.extras for code in codes if code.extras is not None]
    extras = torch.cat(rows).cpu().numpy() if rows else data[:0]
    return np.array([len(code.data) for code in codes]), data, extras


_Request = tuple[_Class, list[Source]]


def _start_rounds(classes: list[_Class], limit: int) -> Iterator[list[_Request]]:
    """Start a round of each class, in groups of about `limit` images."""
    group, count = [], 0
    for one in classes:
        group.append((one, one.start_round(limit)))
        count += len(group[-1][1])
        if count >= limit or one is classes[-1]:
            yield group
            group, count = [], 0


def _fetch(requests: Sequence[_Request], offer: Offer) -> list[tuple[Tensor, Tensor | None]]:
    """Each source's pixels and extras, in order."""
    positions = np.array([s for _, sources in requests for s in sources if s >= 0], dtype=np.int64)
    new: Iterator[tuple[Tensor, Tensor | None]] = iter(())
    if len(positions):
        pixels, rows = offer.read(positions).flatten(1).unbind(), offer.extras_at(positions)
        new = zip(pixels, [None] * len(pixels) if rows is None else rows.unbind(), strict=True)
    return [
        next(new) if source >= 0 else one.read_raw(~source)
        for one, sources in requests
        for source in sources
    ]


def _encode(group: Sequence[_Request], offer: Offer) -> None:
    exemplars = _fetch(group, offer)
    pixels = torch.stack([image.to(offer.device) for image, _ in exemplars])
    labels = [one.entry[LABEL] for one, sources in group for _ in sources]
    codes, passed = offer.encode(pixels, np.array(labels))
    parts = codes.data.flatten().split(codes.sizes().tolist())
    results = (
        (data, row) if is_good else None
        for data, (_, row), is_good in zip(parts, exemplars, passed.tolist(), strict=True)
    )
    for one, sources in group:
        one.finish_round([next(results) for _ in sources])

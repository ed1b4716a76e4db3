"""The random choices of a stream, for one class. They touch no pixels.

There are two reservoirs. The first holds a uniform sample of the class as raw images. The images
that it rejects or evicts go to the second, which holds a uniform sample of them as codes.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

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

"""Choosing the exemplars of the classes that an `add` touches.

A class's images stand in one random order. The first are kept raw, and the next that are within
the error limit are kept coded. Stored exemplars are thus the front of that order, and new images
join it at random places, which keeps old and new ones with equal probability.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import Codec, Packed
from tdmer.memory._checks import Shortage
from tdmer.memory._quota import ClassContent, Quota
from tdmer.ops import ImageShape

# iCaRL's herding: exemplars whose running mean tracks the class mean.


# Scores this close, per pick made, are tied. BLAS may round equal rows differently.
_TIE = 1e-13
_ROUNDING = float(np.finfo(np.float32).eps)


def herd(features: Tensor, count: int) -> np.ndarray:
    """Return the indices of the first `count` rows that herding picks."""
    return np.fromiter(herding_order(features), np.int64, count)


def herding_order(features: Tensor) -> Iterator[int]:
    """The rows of `features` in order of priority, each found when it is asked for.

    With f̂ the unit rows, μ their mean and S the sum of the picks so far, pick k is the unpicked
    row that minimises ‖μ − (S + f̂)/k‖. Ties go to the lowest index.

    Reading the unpicked rows dominates the time, so they are scored in float32. Only rows whose
    scores are within rounding error of the best are scored again in float64.
    """
    unit, penalty = _unit_rows(features)
    mean = unit.mean(axis=0)
    picked_sum = np.zeros_like(mean)

    # The unpicked rows stay at the front. Centring moves all scores alike, and makes errors small.
    rough = np.subtract(unit, mean, out=np.empty_like(unit, "f4"))
    numbers, rough_penalty = np.arange(len(unit)), penalty.copy()
    error = (len(mean) + 2) * _ROUNDING * float(_lengths(rough).max())
    for k, last in enumerate(reversed(range(len(unit))), 1):
        # The distance falls as f̂·(kμ − S) − ‖f̂‖²/2 rises.
        wanted, tie = k * mean - picked_sum, _TIE * k
        with np.errstate(invalid="ignore"):  # OpenBLAS can set this flag for short, finite rows
            scores = rough[: last + 1] @ wanted.astype("f4") - rough_penalty[: last + 1]
        doubt = 2 * (error * math.sqrt(wanted @ wanted) + tie)
        (places,) = (scores >= scores.max() - doubt).nonzero()
        if len(places) > 1:
            scores = unit[numbers[places]] @ wanted - penalty[numbers[places]]
            places = places[scores >= scores.max() - tie]
        place = places[numbers[places].argmin()]
        yield int(numbers[place])
        picked_sum += unit[numbers[place]]
        for column in (numbers, rough, rough_penalty):
            column[place] = column[last]


def _unit_rows(features: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """f̂ and ‖f̂‖²/2 in float64. A row of zeros stays zero."""
    rows = features.cpu().to(torch.float64, copy=True).numpy()
    lengths = _lengths(rows)
    rows /= np.where(lengths > 0, lengths, 1)[:, None]
    return rows, np.where(lengths > 0, 0.5, 0.0)


def _lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's norm, without the copy of all rows that `np.linalg.norm` makes."""
    return np.sqrt(np.einsum("nd,nd->n", rows, rows))


_ENCODE_BYTES = 32 << 20  # about this many bytes of pixels go to the encoder at a time

Reader = Callable[[np.ndarray], Tensor]  # the (N, C, H, W) images or maps at some positions
BoxFinder = Callable[
    [Tensor, Tensor], Tensor
]  # uint8 images and their labels to `encode_packed`'s boxes


class Offer(NamedTuple):
    """The images of one `add`, and how they become codes."""

    read: Reader
    shape: ImageShape
    extras: Tensor | None  # a uint8 row for each image
    codec: Codec
    find_boxes: BoxFinder | None
    max_error: float | None
    device: torch.device
    encoder: Codec | None = None  # makes the codes, if not `codec`, which still judges the errors

    def extras_at(self, positions: np.ndarray) -> Tensor | None:
        return None if self.extras is None else gather(self.extras, positions)

    def encode(self, rows: Tensor, labels: np.ndarray) -> tuple[Packed, Tensor]:
        """Return the codes of (N, C·H·W) pixels and a mask of the accepted ones, on the CPU."""
        images, boxes = rows.unflatten(1, self.shape), None
        if self.find_boxes and len(images):
            boxes = self.find_boxes(images, torch.from_numpy(labels).to(self.device))
        if self.encoder is not None and self.max_error is None:
            codes = self.encoder.encode_packed(images, boxes).to("cpu")
            return codes, torch.ones(len(codes), dtype=torch.bool, device="cpu")
        codes, errors = self.codec.encode_and_measure(images, boxes)
        if self.encoder is not None:
            codes = self.encoder.encode_packed(images, boxes)
        limit = math.inf if self.max_error is None else self.max_error
        return codes.to("cpu"), errors.cpu().double() <= limit


class Selection:
    """One class's choice between its stored exemplars and its `members` among the new images.

    Candidates are numbered: stored raw images, then stored codes, then the new members. What is
    chosen waits on the CPU, so that the device holds no second copy of the memory.
    """

    def __init__(
        self,
        stored: ClassContent,
        offer: Offer,
        members: np.ndarray,
        features: Tensor | None,
        quota: Quota,
        rng: np.random.Generator,
        herd_coded: bool,
    ) -> None:
        self._stored, self._offer, self._members = stored, offer, members
        self._extra_bytes = 0 if offer.extras is None else offer.extras.shape[1]
        self._first_code = len(stored.raw)
        self._first_new = len(stored.raw) + len(stored.coded)
        self._tested, self._passed = stored.tested, stored.passed
        self._whole_room = self._room = quota.room
        self._rejected = self._has_misfit = False
        self._codes = [stored.coded.narrow(0, 0).to("cpu")]
        self._round = np.empty(0, dtype=np.int64)
        self._coded = [self._round]  # the candidates behind `_codes`

        order, eligible = _random_order(stored, len(members), rng)
        raw_places = np.flatnonzero(~self._is_code(order))[: quota.raw]
        self._raw, self._queue = order[raw_places], np.delete(order, raw_places)
        self._picks: Iterator[int] | None = None
        if features is not None and herd_coded:
            self._picks = herding_order(gather(features, members))
            self._give_new_places_to_picks(self._raw)
        elif features is not None:
            self._herd_new_raw(features, rng)
        self._queue = self._queue[: max(0, eligible - len(self._raw))]
        self._is_closed = eligible < len(order)

    @property
    def label(self) -> int:
        return self._stored.label

    @property
    def finished(self) -> bool:
        return self._room == 0 or len(self._queue) == 0

    @property
    def is_filled(self) -> bool:
        """Whether more room could have given the class more codes."""
        return self._has_misfit or 0 == self._room < self._whole_room

    def sources(self) -> np.ndarray:
        """For each chosen code, the position of its image among the new ones, or -1."""
        numbers = np.concatenate(self._coded) - self._first_new
        return np.append(self._members, -1)[numbers.clip(min=-1)]

    def shortage(self) -> Shortage | None:
        """The class's shortage, or None if the error limit left no room unused."""
        if not self._rejected or self._room == 0 or self._is_closed:
            return None
        coded = sum(map(len, self._codes))
        return Shortage(self.label, len(self._raw), coded, self._whole_room - self._room)

    def start_round(self, limit: int, device: torch.device) -> Tensor:
        """Take as many candidates as should fill the room; return those to encode, as rows."""
        pass_rate = (self._passed + 1) / (self._tested + 1)
        cost = self._usual_cost() + self._extra_bytes
        count = min(math.ceil(self._room / cost / pass_rate), limit)
        self._round, self._queue = self._queue[:count], self._queue[count:]
        self._give_new_places_to_picks(self._round)
        return self._pixels(self._round[~self._is_code(self._round)], device)

    def finish_round(self, codes: Packed, passed: Tensor) -> None:
        """Keep the round's stored codes, and the new `codes` that passed, in candidate order."""
        is_code = self._is_code(self._round)
        stored = self._stored.coded.take(torch.from_numpy(self._round[is_code] - self._first_code))
        places = np.where(is_code, is_code.cumsum(), len(stored) + (~is_code).cumsum()) - 1
        keep = is_code.copy()
        keep[~is_code] = passed.numpy()
        joined = Packed.cat([stored.to("cpu"), codes])
        costs = joined.costs().numpy()[places] + self._extra_bytes
        self._rejected |= not keep.all()
        self._has_misfit |= bool((costs * keep).sum() > self._room)
        keep &= costs <= self._whole_room
        if misfits := np.flatnonzero((costs * keep).cumsum() > self._room)[:1].tolist():
            # Stop taking new codes once one does not fit, or small codes would be favoured.
            # Stored codes are still kept while they fit.
            self._is_closed = True
            keep[misfits[0] :] &= is_code[misfits[0] :]
            keep &= (costs * keep).cumsum() <= self._room
            self._queue = self._queue[self._is_code(self._queue)]
            if is_code[misfits[0]]:
                self._queue = self._queue[:0]
        self._codes.append(joined.take(torch.from_numpy(places[keep])))
        self._coded.append(self._round[keep])
        self._room -= int(costs[keep].sum())
        self._tested += len(passed)
        self._passed += int(passed.sum())

    def content(self) -> ClassContent:
        raw = self._offer.codec.to_raw_rows(self._pixels(self._raw, torch.device("cpu")))
        seen = self._stored.seen + len(self._members)
        coded = Packed.cat(self._codes)
        extras = None
        if (new := self._offer.extras_at(self._members)) is not None:
            rows = torch.cat([part.cpu() for part in (*(self._stored.extras or ()), new)])
            extras = gather(rows, self._raw), gather(rows, np.concatenate(self._coded))
        return ClassContent(self.label, raw, coded, seen, self._tested, self._passed, False, extras)

    def _usual_cost(self) -> float:
        """Estimate a code's bytes. If nothing is known yet, guess high to avoid wasted work."""
        for codes in (self._codes[-1], self._stored.coded):
            if len(codes):
                return codes.nbytes / len(codes)
        is_fixed = self._stored.coded.ends is None
        return (self._stored.coded.data if is_fixed else self._stored.raw).shape[1]

    def _is_code(self, candidates: np.ndarray) -> np.ndarray:
        return (self._first_code <= candidates) & (candidates < self._first_new)

    def _give_new_places_to_picks(self, candidates: np.ndarray) -> None:
        if self._picks is not None:
            is_new = candidates >= self._first_new
            candidates[is_new] = self._first_new + np.fromiter(self._picks, np.int64, is_new.sum())

    def _herd_new_raw(self, features: Tensor, rng: np.random.Generator) -> None:
        """Fill the raw places that new images won by herding. Shuffle the other new images."""
        is_new = self._raw >= self._first_new
        if is_new.any():
            picks = herd(gather(features, self._members), int(is_new.sum()))
            others = rng.permutation(np.delete(np.arange(len(self._members)), picks))
            self._raw[is_new] = self._first_new + picks
            self._queue[self._queue >= self._first_new] = self._first_new + others

    def _pixels(self, candidates: np.ndarray, device: torch.device) -> Tensor:
        """The (N, C·H·W) pixels of stored raw images and new ones."""
        is_new = candidates >= self._first_new
        new = self._offer.read(self._members[candidates[is_new] - self._first_new])
        new = new.flatten(1).to(device)
        if is_new.all():
            return new
        old = self._offer.codec.from_raw_rows(gather(self._stored.raw, candidates[~is_new])).to(
            device
        )
        old_then_new = np.argsort(is_new, kind="stable")
        return gather(torch.cat([old, new]), np.argsort(old_then_new))


def empty_class(label: int, offer: Offer) -> ClassContent:
    raw = Packed.empty(offer.codec.raw_exemplar_bytes(offer.shape)).data
    coded = Packed.empty(offer.codec.fixed_code_bytes(offer.shape))
    return ClassContent(label, raw, coded, seen=0, tested=0, passed=0)


def encode_limit(image_shape: ImageShape) -> int:
    return max(1, _ENCODE_BYTES // math.prod(image_shape))


def fill_coded(selections: Sequence[Selection], offer: Offer) -> None:
    """Encode candidates, many classes at a time, until each is full or has no more."""
    while selections := [selection for selection in selections if not selection.finished]:
        for group, pixels in _start_rounds(selections, encode_limit(offer.shape), offer.device):
            counts = [len(rows) for rows in pixels]
            labels = np.repeat([selection.label for selection in group], counts)
            codes, passed = offer.encode(torch.cat(pixels), labels)
            parts = zip(group, codes.split(counts), passed.split(counts), strict=True)
            for selection, class_codes, class_passed in parts:
                selection.finish_round(class_codes, class_passed)


def _start_rounds(
    selections: Sequence[Selection], limit: int, device: torch.device
) -> Iterator[tuple[list[Selection], list[Tensor]]]:
    """Start a round of each selection, in groups of about `limit` images."""
    group, pixels, count = [], [], 0
    for selection in selections:
        group.append(selection)
        pixels.append(selection.start_round(limit, device))
        count += len(pixels[-1])
        if count >= limit or selection is selections[-1]:
            yield group, pixels
            group, pixels, count = [], [], 0


def _random_order(
    stored: ClassContent, new_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Candidate numbers, sorted as if every image ever seen had drawn an exponential key.

    The stored raw images had the smallest keys of all. The stored codes had the smallest of the
    other images within the error limit, whose number is estimated from those that were tested.
    Also returns how many candidates precede the first old code that did not fit. Later candidates
    must not fill the gap that this code left, because that would favour new images.
    """
    raw_count, coded_count = len(stored.raw), len(stored.coded)
    eligible = (stored.seen - raw_count) * stored.passed / max(stored.tested, 1)
    # The gap up to the next smallest of n exponential keys is exponential with rate n.
    rates = np.concatenate(
        [stored.seen - np.arange(raw_count), max(eligible, coded_count) - np.arange(coded_count)]
    )
    stored_keys = np.cumsum(rng.standard_exponential(len(rates)) / rates)
    keys = np.concatenate([stored_keys, rng.standard_exponential(new_count)])
    misfit = math.inf
    if new_count and stored.coded.ends is not None and eligible >= coded_count + 1:
        misfit = stored_keys.max(initial=0) + rng.standard_exponential() / (eligible - coded_count)
    return np.argsort(keys, kind="stable"), int((keys < misfit).sum())


def gather(rows: Tensor, index: np.ndarray) -> Tensor:
    return rows[torch.from_numpy(index).to(rows.device)]

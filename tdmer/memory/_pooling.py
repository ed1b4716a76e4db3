"""Plans for a pooled memory, whose classes have no fixed slots and may hold codes of any level.

With a total budget, all classes form one pool. With `bytes_per_class`, each is a pool of its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import Codec, Packed
from tdmer.memory._arena import CODED, LABEL, PASSED, RAW, SEEN, TESTED, Arena, Patch
from tdmer.memory._checks import Shortage
from tdmer.memory._quota import MAX_VARYING_BYTES, ClassContent, Quota
from tdmer.memory._selection import (
    Offer,
    Reader,
    Selection,
    empty_class,
    encode_limit,
    fill_coded,
    gather,
)
from tdmer.memory._stream import Plan, plan_stream
from tdmer.ops import ImageShape

# Fitting classes into the bytes that they share: first by coarser codes, then by fewer.
#
# A graded codec has levels, of which 0 is the coarsest. All classes get the same mixture of levels,
# so that quality says nothing about an exemplar's class.


_ROOMY = 1 / 16  # with more of its bytes free, a memory stores new images at the finest level
_USUAL_SAVING = 0.5  # of a code's bytes, by going down one level


class Originals(NamedTuple):
    """The images behind new codes of level 0, from which finer codes can be made."""

    read: Reader
    positions: Mapping[int, np.ndarray]  # by label: for each code, its image's position or -1


def is_roomy(used: int, size: int) -> bool:
    return size - used > size * _ROOMY


class Fitter(NamedTuple):
    codec: Codec
    shape: ImageShape
    extra_bytes: int  # of each exemplar
    device: torch.device  # that encodes and decodes
    shares: Mapping[int, float]  # of the labels whose share is not 1
    rng: np.random.Generator
    max_error: float | None

    def with_raw_quota(self, content: ClassContent, quota: Quota) -> ClassContent:
        """The class with its surplus raw images as its first codes, at the finest level."""
        kept, surplus = content.with_first_raw(quota.raw), np.arange(quota.raw, len(content.raw))
        if not (len(surplus) and quota.room):
            return kept
        codec = self.codec
        finest = (
            codec.with_level_mix(np.eye(codec.level_count)[-1].tolist())
            if codec.is_graded
            else None
        )

        def read(places: np.ndarray) -> Tensor:
            return codec.from_raw_rows(gather(content.raw, places)).to(self.device)

        offer = Offer(read, self.shape, None, codec, None, self.max_error, self.device, finest)
        parts, passed = [], []
        for places in _pieces(surplus, encode_limit(self.shape)):
            codes, is_good = offer.encode(read(places), np.full(len(places), content.label))
            parts.append(codes.take(is_good.nonzero()[:, 0]))
            passed.append(places[is_good.numpy()])
        encoded, extras = np.concatenate(passed), content.extras
        if extras:
            extras = extras[0][: quota.raw], torch.cat([gather(extras[0], encoded), extras[1]])
        tested = min(content.tested + len(surplus), content.seen)
        return kept._replace(
            coded=Packed.cat([*parts, content.coded]),
            tested=tested,
            passed=min(content.passed + len(encoded), tested),
            extras=extras,
        )

    def fit(
        self,
        classes: Sequence[ClassContent],
        size: int,
        spare: int = 0,
        originals: Originals | None = None,
    ) -> list[ClassContent]:
        """The classes, which are on the CPU, in at most `size` bytes. Their raw images must fit.

        It frees `spare` bytes more, but drops nothing for them if all exemplars fit in `size`.
        """
        if self.codec.level_count > 1:
            classes = self._graded(classes, size - spare, originals)
        if sum(x.nbytes for x in classes) > size:
            size -= spare
        elif all(x.coded.nbytes <= MAX_VARYING_BYTES for x in classes):
            return list(classes)
        return self._thinned([x.ordered(self.rng) for x in classes], size)

    def _graded(
        self, classes: Sequence[ClassContent], size: int, originals: Originals | None
    ) -> Sequence[ClassContent]:
        """The classes with the finest mixture of levels that fits, or else with the coarsest."""
        excess = sum(x.nbytes for x in classes) - size
        if excess <= 0 and originals is None:
            return classes
        codes = _Recoding(self, classes, originals)
        ranks = _ranks(codes.levels, 2 * codes.owners + codes.is_new, self.rng)

        # At a grade of 1.25, the first quarter of each class has level 2, and the rest has level 1.
        grade = (codes.levels - 1 + ranks).max(initial=0)
        if is_roomy(size + excess, size) or (codes.is_new.all() and excess < 0):
            grade = self.codec.level_count - 1
        wanted = np.ceil(grade - ranks) * codes.is_new
        for level in range(1, self.codec.level_count):
            for part in _pieces(np.flatnonzero(wanted == level), encode_limit(self.shape)):
                excess -= codes.recode(part, level)

        while excess > 0 and (level := codes.levels.max(initial=0)):
            finest = np.flatnonzero(codes.levels == level)
            finest = finest[np.argsort(-ranks[finest], kind="stable")][: encode_limit(self.shape)]
            count = np.searchsorted(codes.sizes[finest].cumsum() * _USUAL_SAVING, excess) + 1
            excess -= codes.recode(finest[:count], level - 1, enough=excess)
        return codes.classes()

    def _thinned(self, classes: Sequence[ClassContent], size: int) -> list[ClassContent]:
        """Cut the largest classes to equal bytes, so that they get all that the others leave."""
        costs = [x.coded.costs().numpy() + self.extra_bytes for x in classes]
        raw_bytes = [x.nbytes - int(cost.sum()) for x, cost in zip(classes, costs, strict=True)]
        room = size - sum(raw_bytes)
        places, heights = [], []  # of each code that could stay, and its class's bytes before it
        for content, cost, raw in zip(classes, costs, raw_bytes, strict=True):
            own = np.flatnonzero(cost <= room)
            own = own[cost[own].cumsum() <= MAX_VARYING_BYTES]
            places.append(own)
            heights.append(
                (raw + cost[own].cumsum() - cost[own]) / self.shares.get(content.label, 1)
            )
        owners = np.repeat(np.arange(len(classes)), [len(own) for own in places])
        all_costs = np.concatenate([cost[own] for cost, own in zip(costs, places, strict=True)])
        order = np.lexsort((all_costs, np.concatenate(heights)))
        kept = np.bincount(owners[order[all_costs[order].cumsum() <= room]], minlength=len(classes))
        return [x.with_codes(own[:n]) for x, own, n in zip(classes, places, kept, strict=True)]


class _Recoding:
    """All codes of some classes, end to end, with the level that each has reached."""

    def __init__(
        self, fitter: Fitter, classes: Sequence[ClassContent], originals: Originals | None
    ) -> None:
        self._fitter, self._classes, self._originals = fitter, classes, originals
        self._counts = [len(x.coded) for x in classes]
        known = originals.positions if originals else {}
        self._sources = np.concatenate(
            [known.get(x.label, np.full(len(x.coded), -1)) for x in classes]
        )
        self._versions = [Packed.cat([x.coded for x in classes])]
        self._latest = np.arange(sum(self._counts))  # each code's place among all the versions
        self.owners = np.repeat(np.arange(len(classes)), self._counts)
        self.is_new = self._sources >= 0
        self.levels = fitter.codec.levels_of(self._versions[0])
        self.sizes = self._versions[0].sizes().numpy()

    def recode(self, index: np.ndarray, level: int, enough: int | None = None) -> int:
        """Give these codes a level, or only the first that save `enough`. Return the saving."""
        codec = self._fitter.codec
        encoder = codec.with_level_mix(np.eye(codec.level_count)[level].tolist())
        codes = encoder.encode_packed(self._images(index)).to("cpu")
        sizes = codes.sizes().numpy()
        savings = (self.sizes[index] - sizes).cumsum()
        if enough is not None and savings.max() >= enough:
            index = index[: (savings >= enough).argmax() + 1]
        self._latest[index] = sum(map(len, self._versions)) + np.arange(len(index))
        self._versions.append(codes)
        self.levels[index], self.sizes[index] = level, sizes[: len(index)]
        return int(savings[len(index) - 1])

    def classes(self) -> list[ClassContent]:
        codes, stored = Packed.cat(self._versions), len(self._latest)
        parts = np.split(self._latest, np.cumsum(self._counts)[:-1])
        return [
            x._replace(coded=codes.take(torch.from_numpy(own))) if (own >= stored).any() else x
            for x, own in zip(self._classes, parts, strict=True)
        ]

    def _images(self, index: np.ndarray) -> Tensor:
        """The best that is left of each image: its original, or the code that it came with."""
        codec, shape, _, device, *_ = self._fitter
        is_new = self.is_new[index]
        stored = self._versions[0].take(torch.from_numpy(index[~is_new])).to(device)
        images = codec.decode_packed(stored, shape, None)
        if self._originals is None or not is_new.any():
            return images
        images = torch.cat([images, self._originals.read(self._sources[index[is_new]]).to(device)])
        return images[torch.from_numpy(np.argsort(np.argsort(is_new, kind="stable"))).to(device)]


def _ranks(levels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each code's place in its group, from 0 to 1. Finer codes come first, in a random order."""
    order = np.lexsort((rng.random(len(levels)), -levels, groups))
    counts = np.bincount(groups)
    places = np.argsort(order) - (counts.cumsum() - counts)[groups]
    return (places + rng.random(len(counts))[groups]) / counts[groups]


def _pieces(index: np.ndarray, limit: int) -> list[np.ndarray]:
    return [index[start : start + limit] for start in range(0, len(index), limit)]


# A stream that fills a pool frees this share of it, so that the cost of fitting it is spread out.
_SPARE = 1 / 32
_SLACK = 1 / 256  # with fewer bytes free, most appends would have to move other classes
_NOBODY = np.empty(0, dtype=np.int64)


class Pools(NamedTuple):
    size: int  # the bytes of all classes together
    classes: int
    quota: Quota  # of a class, if the classes shared them equally
    are_separate: bool  # each class keeps to its own share
    fitter: Fitter

    def share_of(self, label: int) -> int:
        if not self.quota.shares:
            return self.size // self.classes
        raw, room = self.quota.of(label)
        codec, shape, extra_bytes, *_ = self.fitter
        return raw * (codec.raw_exemplar_bytes(shape) + extra_bytes) + room

    def fit(
        self, classes: Sequence[ClassContent], originals: Originals | None = None
    ) -> dict[int, ClassContent]:
        """All classes, by row, made to fit."""
        fitted = []
        for members, size in self._pools_of(classes):
            fitted += self.fit_pool(members, size, 0, originals)
        return dict(enumerate(fitted))

    def fit_pool(
        self,
        classes: Sequence[ClassContent],
        size: int,
        spare: int,
        originals: Originals | None = None,
    ) -> list[ClassContent]:
        """An edit can leave a class more raw images than its quota, until the bytes are needed."""
        if sum(x.nbytes for x in classes) > size - spare:
            classes = [self.fitter.with_raw_quota(x, self.quota.of(x.label)) for x in classes]
        return self.fitter.fit(classes, size, spare, originals)

    def refit(self, classes: Sequence[ClassContent]) -> dict[int, ClassContent]:
        """`fit` after an edit. Where that has made room, the next images are all welcome."""
        opened = []
        for members, size in self._pools_of(classes):
            has_room = is_roomy(sum(x.nbytes for x in members), size)
            opened += [x.without_losses() if has_room else x for x in members]
        return self.fit(opened)

    def _pools_of(
        self, classes: Sequence[ClassContent]
    ) -> list[tuple[Sequence[ClassContent], int]]:
        if self.are_separate:
            return [([x], self.share_of(x.label)) for x in classes]
        return [(classes, self.size)]


def plan_pooled_add(
    arena: Arena,
    pools: Pools,
    members: Mapping[int, np.ndarray],
    offer: Offer,
    features: Tensor | None,
    herd_coded: bool,
) -> tuple[dict[int, ClassContent], list[Shortage]]:
    """The contents, by row, after an `add` with new classes or features.

    Candidates are chosen as codes of the coarsest level, and refined if there is room.
    """
    stored = {x.label: x for x in map(arena.copy_of, range(len(arena.table)))}
    stored |= {label: empty_class(label, offer) for label in members if label not in stored}
    quota, rng = pools.quota, pools.fitter.rng
    chosen_from = {x.label: _NOBODY for x in stored.values() if len(x.raw) > quota.of(x.label).raw}
    chosen_from |= members

    # How much a class can get is known only after fitting, and encoding every image would be slow.
    reach = 1 if pools.are_separate else 2
    while True:
        selections = {}
        for label, positions in chosen_from.items():
            old, own = stored[label].ordered(rng), quota.of(label)
            room = own.room and old.nbytes + reach * pools.share_of(label)
            bound = Quota(own.raw, room)
            selections[label] = Selection(old, offer, positions, features, bound, rng, herd_coded)
        fill_coded(list(selections.values()), offer)
        offered = stored | {label: x.content() for label, x in selections.items()}
        originals = Originals(offer.read, {label: x.sources() for label, x in selections.items()})
        contents = pools.fit(list(offered.values()), originals)
        uncut = [
            selections[x.label]
            for x in contents.values()
            if x.label in selections and len(x.coded) == len(offered[x.label].coded)
        ]
        if pools.are_separate or reach >= len(stored) or not any(x.is_filled for x in uncut):
            return contents, [shortage for x in uncut if (shortage := x.shortage())]
        reach *= 4


def plan_pooled_stream(
    arena: Arena, pools: Pools, members: Mapping[int, np.ndarray], offer: Offer
) -> Plan:
    """Append the new codes. If that overfills a pool, fit it, with some bytes to spare."""
    fitter, has_room = pools.fitter, pools.are_separate or is_roomy(arena.nbytes, pools.size)
    encoder = arena.encoder(fitter.rng.random(), finest=has_room)
    patches, short = plan_stream(arena, members, offer._replace(encoder=encoder), fitter.rng)

    used = {row: sum(patch.lengths) for row, patch in patches.items()}
    added = {row: used[row] - int(arena.lengths[row].sum()) for row in patches}
    overfull = _overfull(arena, pools, used, arena.nbytes + sum(added.values()))
    for rows, size in overfull:
        spare = max(0, _in_exemplars(size * _SPARE - sum(added.get(x, 0) for x in rows), arena))
        copies = [arena.copy_of(row, patches.get(row)) for row in rows]
        classes = pools.fit_pool(copies, size, spare)
        patches |= {row: Patch.of(x, arena.codec) for row, x in zip(rows, classes, strict=True)}
    return Plan(patches, short)


def _overfull(
    arena: Arena, pools: Pools, used: Mapping[int, int], total: int
) -> list[tuple[Sequence[int], int]]:
    """The groups of rows to fit, and the bytes of each, once some rows have grown to `used`."""
    table, every_row = arena.table, range(len(arena.table))
    if pools.are_separate:
        limits = {row: pools.share_of(int(table[row, LABEL])) for row in used}
        return [([row], limit) for row, limit in limits.items() if used[row] > limit]
    if is_roomy(total, pools.size):
        return []
    rejected = table[:, TESTED] - table[:, PASSED]
    has_dropped = table[:, SEEN] > table[:, RAW] + table[:, CODED] + rejected
    nearly_all = pools.size - _in_exemplars(pools.size * _SLACK, arena)
    if arena.levels[:, 1:].any():
        return [(every_row, pools.size)] * (total > nearly_all)
    if not has_dropped.any():
        return [(every_row, pools.size)] * (total > pools.size)
    if total > nearly_all:
        return [(every_row, nearly_all)]

    # Without a limit of their own, the classes that arrive now would take all the spare bytes.
    needs, shares = arena.lengths.sum(1).astype(float), np.ones(len(table))
    needs[list(used)] = list(used.values())
    needs[has_dropped] = np.inf
    for label, share in pools.quota.shares.items():
        shares[arena.rows[label]] = share
    limit = water_level(needs, shares, pools.size) * shares
    return [([row], int(limit[row])) for row in used if used[row] > limit[row]]


def _in_exemplars(size: float, arena: Arena) -> int:
    """Rounded down to whole exemplars of average size, so that a small pool loses none to it."""
    return int(size - size % (arena.nbytes / arena.count)) if arena.count else 0


def water_level(needs: np.ndarray, shares: np.ndarray, size: float) -> float:
    """The limit on a share of 1 at which the classes use `size`, if none takes more than it needs.

    If all needs fit, no class reaches the limit.
    """
    order = np.argsort(needs / shares)
    met = np.append(0, needs[order].cumsum()[:-1])
    return float(((size - met) / shares[order][::-1].cumsum()[::-1]).max())


def expected_counts(
    sizes: Sequence[int],
    quota: Quota,
    exemplar_bytes: tuple[float, float],
    pooled_bytes: int | None,
) -> list[tuple[int, int]]:
    """About how many (raw, coded) exemplars a memory keeps of classes with this many images.

    `exemplar_bytes` has a raw and a coded exemplar's size. `pooled_bytes` is the whole budget, if
    large classes get what small ones leave.
    """
    raw = np.minimum(sizes, quota.raw)
    needs, (raw_bytes, code_bytes) = np.array(sizes) - raw, exemplar_bytes
    if pooled_bytes is None:
        coded = needs.clip(max=int(quota.room / code_bytes))
    else:
        total = (pooled_bytes - raw.sum() * raw_bytes) / code_bytes
        coded = needs.clip(max=int(water_level(needs, np.ones(len(sizes)), total)))
        coded[np.flatnonzero(needs > coded)[: int(total) - coded.sum()]] += 1
    return list(zip(raw.tolist(), coded.tolist(), strict=True))

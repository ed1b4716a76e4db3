"""Plans each change of a memory, for fixed slots or for pooled ones. Nothing is written here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs import Codec, Packed
from tdmer.memory._arena import LABEL, RAW, UNORDERED, Arena
from tdmer.memory._checks import Shortage
from tdmer.memory._extras import Schema
from tdmer.memory._pooling import Fitter, Pools, plan_pooled_add, plan_pooled_stream
from tdmer.memory._quota import ClassContent, Held, Quota, divide_bytes, plan_quota, sparing
from tdmer.memory._selection import Offer, Selection, empty_class, fill_coded
from tdmer.memory._stream import plan_stream
from tdmer.ops import ImageShape

# Plans that take exemplars out, or give them other labels or extras. Nothing is encoded.


def plan_removal(arena: Arena, positions: Tensor) -> list[ClassContent]:
    """The classes without these exemplars. A class that loses its last one is left out."""
    is_kept = torch.ones(arena.count, dtype=torch.bool, device="cpu")
    is_kept[positions.cpu()] = False
    remaining = []
    for content, raw, coded in _with_rows(arena, is_kept):
        if raw.all() and coded.all():
            remaining.append(content)
        elif raw.any() or coded.any():
            remaining.append(_never_offered(content, raw, coded))
    return remaining


def plan_relabelling(
    arena: Arena, mapping: Mapping[int, int], rng: np.random.Generator
) -> list[ClassContent]:
    """The classes under their new labels. Those that get the same label become one."""
    groups: dict[int, list[ClassContent]] = {}
    for content in _classes(arena):
        groups.setdefault(mapping.get(content.label, content.label), []).append(content)
    return [
        (parts[0] if len(parts) == 1 else _merged([x.ordered(rng) for x in parts]))._replace(
            label=label
        )
        for label, parts in groups.items()
    ]


def plan_moving(arena: Arena, labels: Tensor) -> list[ClassContent]:
    """The classes in which the exemplar at each position has that entry of `labels`."""
    groups: dict[int, list[ClassContent]] = {}
    for content, raw, coded in _with_rows(arena, labels):
        for label in torch.cat([raw, coded]).unique().tolist():
            groups.setdefault(label, []).append(
                _never_offered(content, raw == label, coded == label)
            )
    return [_merged(parts)._replace(label=label) for label, parts in groups.items()]


def plan_extras(arena: Arena, rows: Tensor) -> list[ClassContent]:
    """The classes with other extras, given as a row of bytes for each position."""
    return [x._replace(extras=(raw, coded)) for x, raw, coded in _with_rows(arena, rows.cpu())]


def cut_to(
    classes: Sequence[ClassContent], schema: Schema, quota: Quota
) -> dict[int, ClassContent]:
    """As much of each class as `quota` allows, by row."""
    fitted = {}
    for row, content in enumerate(classes):
        own = quota.of(content.label)
        codes = len(content.coded.prefix_within(own.room, schema.nbytes))
        fitted[row] = _part(content, torch.arange(len(content.raw))[: own.raw], torch.arange(codes))
    return fitted


def _classes(arena: Arena) -> list[ClassContent]:
    if (shape := arena.image_shape) is None:
        return []
    snapshot = arena.snapshot()
    return [snapshot.read(row, shape) for row in range(len(arena.table))]


def _with_rows(arena: Arena, rows: Tensor) -> list[tuple[ClassContent, Tensor, Tensor]]:
    """Each class, with the rows at the positions of its raw and of its coded exemplars."""
    classes = _classes(arena)
    parts = rows.split([len(part) for x in classes for part in (x.raw, x.coded)]) if classes else ()
    return list(zip(classes, parts[::2], parts[1::2], strict=True))


def _part(content: ClassContent, raw: Tensor, coded: Tensor) -> ClassContent:
    extras = content.extras and (content.extras[0][raw], content.extras[1][coded])
    return content._replace(raw=content.raw[raw], coded=content.coded.take(coded), extras=extras)


def _never_offered(content: ClassContent, raw: Tensor, coded: Tensor) -> ClassContent:
    """Keep the exemplars that the masks name, and take the others out of the counts too."""
    lost_raw, lost_codes = int((~raw).sum()), int((~coded).sum())
    seen = content.seen - lost_raw - lost_codes
    tested = min(content.tested - lost_codes, seen)
    part = _part(content, raw.nonzero()[:, 0], coded.nonzero()[:, 0])
    return part._replace(seen=seen, tested=tested, passed=min(content.passed - lost_codes, tested))


def _merged(parts: Sequence[ClassContent]) -> ClassContent:
    """Interleaved, so that each prefix draws on the parts in proportion to their images."""

    def order(counts: list[int]) -> Tensor:
        pairs = zip(counts, parts, strict=True)
        return torch.cat([(torch.arange(n) + 0.5) / max(1, x.seen) for n, x in pairs]).argsort(
            stable=True
        )

    extras = [x.extras for x in parts if x.extras]
    whole = ClassContent(
        label=parts[0].label,
        raw=torch.cat([x.raw for x in parts]),
        coded=Packed.cat([x.coded for x in parts]),
        seen=sum(x.seen for x in parts),
        tested=sum(x.tested for x in parts),
        passed=sum(x.passed for x in parts),
        extras=(torch.cat([x for x, _ in extras]), torch.cat([x for _, x in extras]))
        if extras
        else None,
    )
    return _part(whole, order([len(x.raw) for x in parts]), order([len(x.coded) for x in parts]))


# Plans that rewrite whole classes: for a `resize`, or an `add` with new classes or features.


_FULL_ENOUGH = 0.99  # of its room for codes; a class is not rewritten to gain less
_NOBODY = np.empty(0, dtype=np.int64)


def plan_rebuild(
    arena: Arena,
    members: Mapping[int, np.ndarray],
    offer: Offer,
    features: Tensor | None,
    quota: Quota,
    rng: np.random.Generator,
    herd_coded: bool,
) -> tuple[dict[int, ClassContent], list[Shortage]]:
    """Plan the new contents, by row, of the classes that need more than a cut to `quota`."""
    new_labels = [label for label in members if label not in arena.rows]
    new_rows = {label: row for row, label in enumerate(new_labels, len(arena.table))}
    streamed = {k: v for k, v in members.items() if features is None and k not in new_rows}
    chosen_from = {k: _NOBODY if k in streamed else v for k, v in members.items()}
    for label in _labels_to_rewrite(arena, quota):
        chosen_from.setdefault(label, _NOBODY)

    selections = {}
    for label, positions in chosen_from.items():
        if label in new_rows:
            row, stored = new_rows[label], empty_class(label, offer)
        else:
            row = arena.rows[label]
            stored = arena.read(row, offer.shape).ordered(rng)
        own = quota.of(label)
        selections[row] = Selection(stored, offer, positions, features, own, rng, herd_coded)
    fill_coded(list(selections.values()), offer)
    contents = {row: selection.content() for row, selection in selections.items()}
    short = [shortage for selection in selections.values() if (shortage := selection.shortage())]

    if streamed:
        # These classes have now shrunk, in copies. Their new images join as in any other step.
        rows = [arena.rows[label] for label in streamed]
        draft = _draft(arena, quota, [contents[row] for row in rows])
        plan = plan_stream(draft, streamed, offer, rng)
        draft.apply(plan.patches)
        contents |= {row: draft.read(number, offer.shape) for number, row in enumerate(rows)}
        short = [shortage for shortage in short if shortage.label not in streamed] + plan.short
    return contents, short


def plan_resize(arena: Arena, quota: Quota, seed: int) -> dict[int, ClassContent]:
    """The unordered classes by row, shuffled and cut to `quota`. `Arena.update` cuts the rest."""
    shape, contents = arena.image_shape, {}
    assert shape is not None
    # Seeded Avalanche runs depend on this generator, and on the classes staying marked unordered.
    generator = torch.Generator("cpu").manual_seed(seed)
    for row in np.flatnonzero(arena.table[:, UNORDERED]).tolist():
        stored = arena.read(row, shape)
        order = torch.randperm(len(stored.coded), generator=generator, device="cpu")
        draft = _draft(arena, arena.quota, [stored.permuted(order)])
        own = quota.of(stored.label)
        draft.update(shape, own, {}, _slot_bytes(arena, own), arena.schema)
        contents[row] = draft.read(0, shape)
    return contents


def _draft(arena: Arena, quota: Quota, classes: list[ClassContent]) -> Arena:
    """A scratch arena on the CPU that holds copies of some of `arena`'s classes."""
    assert arena.image_shape is not None
    size = sum(_slot_bytes(arena, quota.of(content.label)) for content in classes)
    draft = Arena(size, arena.codec, torch.device("cpu"))
    draft.update(arena.image_shape, quota, dict(enumerate(classes)), size, arena.schema)
    return draft


def _slot_bytes(arena: Arena, quota: Quota) -> int:
    assert arena.image_shape is not None
    return (
        quota.raw * (arena.codec.raw_exemplar_bytes(arena.image_shape) + arena.schema.nbytes)
        + quota.room
    )


def _labels_to_rewrite(arena: Arena, quota: Quota) -> list[int]:
    """Classes that need a shuffle before a cut, or whose surplus raw images could fit as codes."""
    table, used = arena.table, arena.coded_bytes
    most_raw, room = quota.columns(table[:, LABEL])
    can_recode = (table[:, RAW] > most_raw) & (used < room * _FULL_ENOUGH)
    needs_shuffle = (table[:, UNORDERED] > 0) & (used > room)
    return table[can_recode | needs_shuffle, LABEL].tolist()


class Change(NamedTuple):
    write: Callable[[], None]
    quota: Quota
    emptied: set[int]  # the labels that it leaves without an exemplar
    short: Sequence[Shortage] = ()
    contents: Sequence[ClassContent] = ()  # of the classes that it rewrites


class Rules(NamedTuple):
    """The settings that divide a memory's bytes. One of the two budgets is None."""

    codec: Codec
    budget_bytes: int | None
    bytes_per_class: int | None
    raw_fraction: float
    herd_coded: bool
    max_error: float | None

    def size(self, classes: int) -> int:
        return self.budget_bytes or classes * (self.bytes_per_class or 0)

    def quota(
        self,
        classes: int,
        shape: ImageShape,
        extra_bytes: int = 0,
        shares: Mapping[int, float] | None = None,
        held: Sequence[Held] = (),
        keeps_raw: bool = True,
    ) -> Quota:
        """The classes' quota, bent so that it drops none of `held` that their bytes could keep."""

        def plan(class_bytes: int) -> Quota:
            return plan_quota(class_bytes, shape, self.codec, self.raw_fraction, extra_bytes)

        size, image_bytes = self.size(classes), self.codec.raw_exemplar_bytes(shape) + extra_bytes
        quota = divide_bytes(size, classes, shares or {}, plan)
        return sparing(quota, held, size, classes, image_bytes, keeps_raw)

    def holding(
        self,
        arena: Arena,
        classes: Sequence[ClassContent],
        shape: ImageShape,
        schema: Schema,
        shares: Mapping[int, float],
    ) -> Quota:
        """The quota for an arena like `arena` that is to hold just these classes."""
        held = [
            Held(x.label, len(x.raw), x.coded.nbytes + len(x.coded) * schema.nbytes)
            for x in classes
            if not arena.is_pooled
        ]
        return self.quota(len(classes), shape, schema.nbytes, shares, held)

    def add(
        self,
        arena: Arena,
        members: Mapping[int, np.ndarray],
        offer: Offer,
        features: Tensor | None,
        schema: Schema,
        shares: Mapping[int, float],
        rng: np.random.Generator,
    ) -> Change:
        """`members` holds the offered images' positions by label."""
        count = len(arena.table) + sum(label not in arena.rows for label in members)
        shape, size, is_herded = offer.shape, self.size(count), self.herd_coded
        if count == len(arena.table) and features is None:
            return self._stream(arena, members, offer, rng)
        shares = {label: x for label, x in shares.items() if label in members}
        shares, held = shares | {**arena.quota.shares}, _held_in(arena, but=members)
        quota = self.quota(count, shape, schema.nbytes, shares, held, keeps_raw=False)
        if arena.is_pooled:
            pools = self._pools(arena, count, quota, shape, schema, rng)
            contents, short = plan_pooled_add(arena, pools, members, offer, features, is_herded)
        else:
            contents, short = plan_rebuild(arena, members, offer, features, quota, rng, is_herded)
        write = partial(arena.update, shape, quota, contents, size, schema)
        return Change(
            write, quota, arena.emptied(shape, quota, contents), short, [*contents.values()]
        )

    def resize(self, arena: Arena, seed: int, rng: np.random.Generator) -> Change:
        """Bring the arena to these rules' budget."""
        shape, schema, size = arena.image_shape, arena.schema, self.size(len(arena.table))
        if shape is None:
            return Change(partial(arena.reallocate, size), arena.quota, set())
        shares = arena.quota.shares
        quota = self.quota(len(arena.table), shape, schema.nbytes, shares, _held_in(arena))
        if arena.is_pooled:
            classes = list(map(arena.copy_of, range(len(arena.table))))
            contents = self._pools(arena, len(classes), quota, shape, schema, rng).refit(classes)
        else:
            contents = plan_resize(arena, quota, seed)
        write = partial(arena.update, shape, quota, contents, size, schema)
        return Change(write, quota, arena.emptied(shape, quota, contents))

    def rebuilt(
        self,
        arena: Arena,
        classes: Sequence[ClassContent],
        schema: Schema,
        shares: Mapping[int, float],
        rng: np.random.Generator,
    ) -> Arena:
        """A new arena like `arena`, with as much of these classes as fits."""
        shape, size = arena.image_shape, self.size(len(classes))
        other = Arena(size, self.codec, arena.buffer.device, arena.is_pooled)
        if classes and shape:
            quota = self.holding(arena, classes, shape, schema, shares)
            if arena.is_pooled:
                contents = self._pools(arena, len(classes), quota, shape, schema, rng).refit(
                    classes
                )
            else:
                contents = cut_to(classes, schema, quota)
            other.update(shape, quota, contents, size, schema)
        return other

    def _stream(
        self,
        arena: Arena,
        members: Mapping[int, np.ndarray],
        offer: Offer,
        rng: np.random.Generator,
    ) -> Change:
        if arena.is_pooled:
            pools = self._pools(
                arena, len(arena.table), arena.quota, offer.shape, arena.schema, rng
            )
            patches, short = plan_pooled_stream(arena, pools, members, offer)
        else:
            patches, short = plan_stream(arena, members, offer, rng)
        emptied = {x.entry[LABEL] for x in patches.values() if not any(x.lengths)}
        return Change(partial(arena.apply, patches), arena.quota, emptied, short)

    def _pools(
        self,
        arena: Arena,
        classes: int,
        quota: Quota,
        shape: ImageShape,
        schema: Schema,
        rng: np.random.Generator,
    ) -> Pools:
        device = arena.buffer.device
        fitter = Fitter(self.codec, shape, schema.nbytes, device, quota.shares, rng, self.max_error)
        return Pools(self.size(classes), classes, quota, self.bytes_per_class is not None, fitter)


def _held_in(arena: Arena, but: Collection[int] = ()) -> list[Held]:
    """A pooled arena's quota limits no code, so it needs no bending."""
    rows = np.column_stack([arena.table[:, [LABEL, RAW]], arena.coded_bytes]).tolist()
    return [] if arena.is_pooled else [Held(*row) for row in rows if row[0] not in but]

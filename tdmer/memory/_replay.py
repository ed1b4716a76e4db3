"""The replay memory's public face."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from tdmer.codecs._base import Codec, check_codec
from tdmer.codecs._codes import DEFAULT_CODEC
from tdmer.codecs._files import PathLike, Record, check_names, write_record
from tdmer.memory._arena import CODED, LABEL, RAW, Arena
from tdmer.memory._dataset import ExemplarDataset, Transform
from tdmer.memory._decoding import batch_from
from tdmer.memory._extras import pack_extras
from tdmer.memory._inputs import (
    as_features,
    check_budgets,
    check_max_error,
    check_schema,
    check_shape,
    group_by_label,
)
from tdmer.memory._locks import Locks, reads
from tdmer.memory._quota import Quota, plan_quota
from tdmer.memory._rebuild import plan_rebuild, plan_resize
from tdmer.memory._record import (
    as_state_dict,
    fill_arena,
    pack_exemplars,
    parse_state_dict,
    unpack_exemplars,
)
from tdmer.memory._sampling import draw_augmentation, draw_positions, generator_at
from tdmer.memory._selection import BoxFinder, Offer, Reader, gather
from tdmer.memory._stream import plan_stream
from tdmer.memory._warnings import (
    Shortage,
    warn_if_codec_saves_nothing,
    warn_of_empty_classes,
    warn_of_emptying_resize,
    warn_of_shortage,
)
from tdmer.ops import Augment, Draws
from tdmer.ops._checks import (
    as_device,
    as_images,
    as_integers,
    check_integer,
    check_number,
    check_positions,
)
from tdmer.ops._layout import ImageShape, image_shape

_SETTINGS = ("budget_bytes", "bytes_per_class", "raw_fraction", "max_error", "seed")


class ReplayMemory:
    """A class-balanced store of raw and compressed images that never exceeds its budget.

    Threads may share it: each call sees it as it was before or after another thread's change.

    Args:
        budget_bytes: bytes for all classes, shared equally and allocated at once.
        codec: how exemplars outside the raw share are stored.
        raw_fraction: the share ε of each class's bytes that holds uncompressed images.
        max_error: the limit τ on a coded exemplar's ‖x − decoded‖ / ‖x‖, or None for no limit.
        seed: fixes every random choice, together with the number of choices made so far.
        device: where the bytes live, and where images are encoded and batches are made.
        bytes_per_class: instead of `budget_bytes`, a budget that grows with each class.
        herd_coded: herd the coded exemplars too, instead of drawing them at random.
    """

    _kind = "memory"

    def __init__(
        self,
        budget_bytes: int | None = None,
        codec: Codec = DEFAULT_CODEC,
        raw_fraction: float = 0.2,
        max_error: float | None = 0.07,
        seed: int = 0,
        device: torch.device | str = "cpu",
        *,
        bytes_per_class: int | None = None,
        herd_coded: bool = False,
    ) -> None:
        self._budget_bytes, self._bytes_per_class = check_budgets(budget_bytes, bytes_per_class)
        self._raw_fraction = check_number(raw_fraction, "raw_fraction", 0.0, 1.0)
        self._max_error = check_max_error(max_error)
        self._seed = check_integer(seed, "seed", 0, 2**64 - 1)
        if not isinstance(herd_coded, bool):
            raise TypeError(f"herd_coded must be True or False, not {herd_coded!r}.")
        self._herd_coded = herd_coded
        self._counter = 0
        self._reported_shortage = False
        self._arena = Arena(self._budget_for(0), check_codec(codec), as_device(device))
        self._locks = Locks()

    @property
    @reads
    def budget_bytes(self) -> int:
        """The limit on `nbytes`. With `bytes_per_class`, that times the classes so far."""
        return self._budget_for(len(self._arena.table))

    @property
    def bytes_per_class(self) -> int | None:
        return self._bytes_per_class

    @property
    def codec(self) -> Codec:
        return self._arena.codec

    @property
    def raw_fraction(self) -> float:
        return self._raw_fraction

    @property
    def max_error(self) -> float | None:
        return self._max_error

    @property
    def herd_coded(self) -> bool:
        return self._herd_coded

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def device(self) -> torch.device:
        return self._arena.buffer.device

    @property
    def image_shape(self) -> ImageShape | None:
        """(C, H, W) of every exemplar; None until images are added."""
        return self._arena.image_shape

    @property
    @reads
    def nbytes(self) -> int:
        """The bytes that exemplars occupy: their extras, and all that decoding them needs."""
        return self._arena.nbytes

    @reads
    def __len__(self) -> int:
        return self._arena.count

    @reads
    def __repr__(self) -> str:
        return (
            f"<ReplayMemory: {len(self)} exemplars of {len(self._arena.table)} classes, "
            f"{self.codec}, {self.nbytes} of {self.budget_bytes} bytes on {self.device}>"
        )

    @reads
    def counts(self) -> dict[int, tuple[int, int]]:
        """{label: (raw, coded)}. Positions run through the classes in this order, raw first."""
        rows = self._arena.table[:, [LABEL, RAW, CODED]].tolist()
        return {label: (raw, coded) for label, raw, coded in rows}

    def locked(self) -> AbstractContextManager[object]:
        """Within `with memory.locked():` no other thread changes the memory, so positions hold."""
        return self._locks.change

    def add(
        self,
        images: Tensor | ArrayLike,
        labels: Tensor | ArrayLike,
        features: Tensor | ArrayLike | None = None,
        *,
        extras: Mapping[str, Tensor | ArrayLike] | None = None,
    ) -> None:
        """Choose exemplars from uint8 (N, C, H, W) `images`, and shrink other classes to fit.

        The raw share is herded on the (N, D) `features`, or drawn at random without them; coded
        exemplars are drawn from the other images, or herded too under `herd_coded`. Under a label
        that is already stored, old and new images are kept with equal probability; without features
        or new labels, at a constant cost per image. `extras` are (N, ...) tensors by name, whose
        rows are kept with their images. If this raises, the memory is unchanged.
        """
        pixels = as_images(images)
        read = partial(gather, pixels)
        self._add_from(read, len(pixels), image_shape(pixels), labels, features, extras=extras)

    def _add_from(
        self,
        read: Reader,
        count: int,
        shape: ImageShape,
        labels: Tensor | ArrayLike,
        features: Tensor | ArrayLike | None,
        find_boxes: BoxFinder | None = None,
        extras: Mapping[str, Tensor | ArrayLike] | None = None,
    ) -> None:
        """`add` for `count` images that are kept elsewhere. Only candidates are read, each once."""
        members = group_by_label(labels, count)
        feature_rows = None if features is None else as_features(features, count)
        schema, rows = pack_extras(extras, count, self.device)
        with self._locks.change:
            arena = self._arena
            check_shape(arena, shape)
            if not members:
                return
            check_schema(arena, schema)
            offer = Offer(read, shape, rows, self.codec, find_boxes, self._max_error, self.device)
            seeds = np.random.SeedSequence(self._seed, spawn_key=[self._counter])
            rng = np.random.default_rng(seeds)
            new_classes = sum(label not in arena.rows for label in members)

            # Warnings come before the change, because a filter can turn them into errors.
            if new_classes or feature_rows is not None:
                class_count = len(arena.table) + new_classes
                quota = self._plan(class_count, shape, schema.nbytes)
                contents, short = plan_rebuild(
                    arena, members, offer, feature_rows, quota, rng, self._herd_coded
                )
                if self.image_shape is None:
                    warn_if_codec_saves_nothing(self.codec, shape, list(contents.values()))
                self._warn(short, quota, arena.emptied(shape, quota, contents))
                size = self._budget_for(class_count)
                write = partial(arena.update, shape, quota, contents, size, schema)
            else:
                patches, short = plan_stream(arena, members, offer, rng)
                empty = {x.entry[LABEL] for x in patches.values() if not any(x.lengths)}
                self._warn(short, arena.quota, empty)
                write = partial(arena.apply, patches)
            with self._locks.writing():
                write()
                self._reported_shortage |= bool(short)
                self._counter += 1

    def resize(
        self, budget_bytes: int | None = None, *, bytes_per_class: int | None = None
    ) -> None:
        """Change the budget in place."""
        budgets = check_budgets(budget_bytes, bytes_per_class)
        with self._locks.change:
            if budgets == (self._budget_bytes, self._bytes_per_class):
                return
            arena, shape, schema = self._arena, self.image_shape, self._arena.schema
            size = _total_bytes(*budgets, len(arena.table))
            if shape is None:
                write = partial(arena.reallocate, size)
            else:
                class_bytes = size // len(arena.table)
                quota = plan_quota(class_bytes, shape, self.codec, self.raw_fraction, schema.nbytes)
                contents = plan_resize(arena, quota, self._seed)
                if labels := sorted(arena.emptied(shape, quota, contents)):
                    warn_of_emptying_resize(labels)
                write = partial(arena.update, shape, quota, contents, size, schema)
            with self._locks.writing():
                write()
                self._budget_bytes, self._bytes_per_class = budgets

    @reads
    def sample(
        self, count: int, augment: Augment | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw `count` exemplars uniformly, with replacement: their images and labels."""
        generator = self._generator()
        index = draw_positions(count, self._arena.count, generator)
        assert self.image_shape is not None
        draws = draw_augmentation(augment, len(index), self.image_shape, generator)
        images, labels, _ = self.batch(index, None, augment, dtype, draws, validate=False)
        self._counter += 1
        return images, labels

    @reads
    def sample_positions(self, count: int) -> Tensor:
        """The positions that `sample` would draw, on the CPU, for `batch` and `get_extras`."""
        index = draw_positions(count, self._arena.count, self._generator())
        self._counter += 1
        return index

    @reads
    def get_extras(self, index: Tensor | ArrayLike) -> dict[str, Tensor]:
        """Copies of the extras at these positions, by name, on the memory's device."""
        return self._arena.read_extras(self._positions(index))

    def set_extras(
        self, index: Tensor | ArrayLike, extras: Mapping[str, Tensor | ArrayLike]
    ) -> None:
        """Overwrite some or all of the extras at these positions. Of repeats, the last counts."""
        with self._locks.change:
            positions = self._positions(index).cpu().numpy()
            part, rows = pack_extras(extras, len(positions), self.device)
            columns = self._arena.schema.columns(part)
            if rows is not None:
                distinct, from_end = np.unique(positions[::-1], return_index=True)
                latest = gather(rows, len(positions) - 1 - from_end)
                with self._locks.writing():
                    self._arena.write_extras(torch.from_numpy(distinct), columns, latest)

    @reads
    def batch(
        self,
        index: Tensor | ArrayLike,
        new: tuple[Tensor | ArrayLike, Tensor | ArrayLike] | None = None,
        augment: Augment | None = None,
        dtype: torch.dtype | None = None,
        draws: Draws | None = None,
        validate: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gather, decode and augment in one op: channels-last images, labels and kinds.

        Args:
            index: positions. Those from `len(self)` on address `new`.
            new: uint8 images and their labels, to mix with the exemplars.
            augment: what to do to each image.
            dtype: of the images; uint8 by default, or float32 if `augment` normalises.
            draws: the augmentation's random numbers. By default the memory draws them.
            validate: False skips the range check, which waits for a CUDA device. A position out
                of range then gives a black image whose label and kind are -1.

        Kinds are 0 for new images, 1 for raw exemplars and 2 for coded ones.
        """
        shape = self.image_shape
        if shape is None:
            if new is None:
                raise IndexError("The memory is empty. Add images first, or pass new=(...).")
            shape = image_shape(as_images(new[0]))
        own_draws = None
        if draws is None and augment is not None:
            index = as_integers(index, "index")
            draws = own_draws = draw_augmentation(augment, len(index), shape, self._generator())
        result = batch_from(self._arena, shape, index, new, augment, draws, dtype, validate)
        if own_draws is not None:
            self._counter += 1
        return result

    def save(self, path: PathLike) -> None:
        """Write a file for `tdmer.load`, atomically. It includes the random state."""
        write_record(path, self._to_record())

    @reads
    def dataset(self, transform: Transform | None = None) -> Dataset[tuple[Any, ...]]:
        """The exemplars of this moment, by position: (image, label), then extras if there are any.

        It holds its own compressed copy on the CPU, so later changes to the memory do not reach it.
        `transform` is applied to each uint8 (C, H, W) image.
        """
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of one image, not {transform!r}.")
        return ExemplarDataset(self._arena.snapshot(), transform)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, exemplars and random state, as plain values and CPU tensors."""
        return as_state_dict(self._to_record())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Become the memory that gave `state_dict`, settings included, but stay on this device."""
        try:
            record = parse_state_dict(state_dict, self._kind)
            loaded = ReplayMemory._from_record(record, self.device)
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot load the state: {error}") from None
        with self._locks.change, self._locks.writing():
            vars(self).update(vars(loaded), _locks=self._locks)

    @reads
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_arena": self._arena.for_pickle()}
        del state["_locks"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot, place = state["_arena"]
        vars(self).update(state, _locks=Locks())
        self._arena = Arena.from_pickle(snapshot, place, self._budget_for(len(snapshot.table)))

    def _budget_for(self, class_count: int) -> int:
        return _total_bytes(self._budget_bytes, self._bytes_per_class, class_count)

    def _plan(self, class_count: int, shape: ImageShape, extra_bytes: int = 0) -> Quota:
        class_bytes = self._budget_for(class_count) // class_count
        return plan_quota(class_bytes, shape, self.codec, self._raw_fraction, extra_bytes)

    def _warn(self, short: list[Shortage], quota: Quota, empty: set[int]) -> None:
        if short:
            warn_of_shortage(short, quota, self._max_error, self._reported_shortage)
        if labels := sorted(empty - {shortage.label for shortage in short}):
            warn_of_empty_classes(labels)

    def _positions(self, index: Tensor | ArrayLike) -> Tensor:
        positions = as_integers(index, "index")
        check_positions(positions, len(self))
        return positions

    def _generator(self) -> torch.Generator:
        return generator_at(self._seed, self._counter)

    @reads
    def _to_record(self) -> Record:
        fields, tensors = pack_exemplars(self._arena)
        settings = {name: getattr(self, f"_{name}") for name in _SETTINGS}
        if self._herd_coded:
            settings["herd_coded"] = True
        fields |= {"kind": self._kind, "settings": settings, "counter": self._counter}
        return Record(fields, tensors)

    @classmethod
    def _from_record(cls, record: Record, device: torch.device) -> "ReplayMemory":
        fields, tensors = record
        names = ["kind", "image_shape", "sections", "settings", "counter"]
        check_names(fields, names + ["extras"] * ("extras" in fields), "fields")
        optional = ["herd_coded"] if "herd_coded" in fields["settings"] else []
        check_names(fields["settings"], [*_SETTINGS, *optional], "settings")
        counter = check_integer(fields["counter"], "counter", 0)
        exemplars = codec, shape, classes, schema = unpack_exemplars(fields, tensors)
        memory = cls(codec=codec, device=device, **fields["settings"])
        memory._counter = counter
        if shape is not None:
            quota = memory._plan(len(classes), shape, schema.nbytes)
            fill_arena(memory._arena, exemplars, quota, memory._budget_for(len(classes)))
        return memory


def _total_bytes(budget_bytes: int | None, bytes_per_class: int | None, class_count: int) -> int:
    return budget_bytes or class_count * (bytes_per_class or 0)

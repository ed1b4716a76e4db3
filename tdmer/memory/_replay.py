"""The `ReplayMemory` class."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from tdmer.codecs import (
    BUILT_IN_CODECS,
    GRADED_CODEC,
    Codec,
    PathLike,
    Record,
    check_codec,
    check_names,
    write_record,
)
from tdmer.memory._arena import CODED, LABEL, RAW, Arena
from tdmer.memory._batches import (
    ExemplarDataset,
    Transform,
    batch_from,
    draw_augmentation,
    draw_positions,
    generator_at,
)
from tdmer.memory._changes import Change, Rules, plan_extras, plan_relabelling, plan_removal
from tdmer.memory._checks import (
    as_features,
    check_budgets,
    check_max_error,
    check_schema,
    check_shape,
    group_by_label,
    warn_if_codec_saves_nothing,
    warn_of_empty_classes,
    warn_of_emptying_resize,
    warn_of_shortage,
)
from tdmer.memory._extras import Schema, pack_extras
from tdmer.memory._locks import Locks, reads
from tdmer.memory._quota import ClassContent, saves_bytes
from tdmer.memory._record import (
    as_state_dict,
    fill_arena,
    pack_exemplars,
    parse_state_dict,
    unpack_exemplars,
    unpack_shares,
)
from tdmer.memory._selection import BoxFinder, Offer, Reader, gather
from tdmer.ops import (
    Augment,
    Draws,
    ImageShape,
    Layout,
    as_device,
    as_integers,
    check_integer,
    check_number,
    check_positions,
    image_shape,
    upload,
)

_SETTINGS = ("budget_bytes", "bytes_per_class", "raw_fraction", "max_error", "seed")
# A memory's own attributes. Any others are a user's, and a pickle keeps them as they are.
_OWN = {
    f"_{x}" for x in (*_SETTINGS, "herd_coded", "counter", "reported_shortage", "arena", "locks")
}
_USUAL_RAW_FRACTION = 0.2  # the TDMER paper's


class ReplayMemory:
    """A class-balanced store of compressed images that never exceeds its budget.

    By default it keeps every image in fine codes while it has room. As it fills, it makes the codes
    coarser, and only then drops images of the largest classes.

    A stored image is an exemplar. Each exemplar has a position from 0 to `len(memory) - 1`, which
    can change with `add`, `resize`, `remove` or `relabel`. Threads may share a memory: a call never
    sees another thread's change half done. Changes run one at a time, and so do batches, but
    batches go on while an `add` encodes. In another process, a copy draws the same samples as the
    original, except in a `DataLoader` worker.

    With the codec `FloatCP`, the memory holds float feature maps instead of uint8 images. It keeps
    its raw share as float16, and its batches are float32 by default, are not rescaled, and refuse
    `augment` and `draws`.

    Pass exactly one of `budget_bytes` and `bytes_per_class`.

    Args:
        budget_bytes: The total bytes, as a positive integer. They are allocated at once. With
            `SparseTucker` or `FloatCP`, large classes get what small ones leave. With another
            codec, the classes have equal shares.
        codec: The `Codec` that compresses exemplars. The default is `SparseTucker(min_quality=25)`.
        raw_fraction: The share ε of each class's bytes that holds uncompressed images, from 0 to 1.
            The default is 0 for a codec with a `min_quality`, and otherwise 0.2.
        max_error: The limit τ on a coded exemplar's relative error, ‖x − decoded‖ / ‖x‖. Images
            past it are not stored. The default, None, means no limit.
        seed: A non-negative integer, by default 0. The same seed and the same calls give the same
            random choices.
        device: The torch device, or its name, that holds the exemplars, encodes images and makes
            batches. The default is "cpu".
        bytes_per_class: The bytes of each class, as a positive integer. The total then grows with
            each new class.
        herd_coded: Whether `add` uses its `features` to choose coded exemplars too, instead of
            drawing them at random. By default it does for a codec with a `min_quality`.
    """

    record_kind = "memory"

    def __init__(
        self,
        budget_bytes: int | None = None,
        codec: Codec = GRADED_CODEC,
        raw_fraction: float | None = None,
        max_error: float | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        *,
        bytes_per_class: int | None = None,
        herd_coded: bool | None = None,
    ) -> None:
        is_graded = check_codec(codec).is_graded
        if raw_fraction is None:
            raw_fraction = 0 if is_graded else _USUAL_RAW_FRACTION
        self._budget_bytes, self._bytes_per_class = check_budgets(budget_bytes, bytes_per_class)
        self._raw_fraction = check_number(raw_fraction, "raw_fraction", 0.0, 1.0)
        self._max_error = check_max_error(max_error)
        self._seed = check_integer(seed, "seed", 0, 2**64 - 1)
        if not isinstance(herd_coded, bool | None):
            raise TypeError(f"herd_coded must be True or False, not {herd_coded!r}.")
        self._herd_coded = is_graded if herd_coded is None else herd_coded
        self._counter = 0
        self._reported_shortage = False
        is_pooled = is_graded or (codec.pools_bytes and not bytes_per_class)
        self._arena = Arena(self._budget_bytes or 0, codec, as_device(device), is_pooled)
        self._locks = Locks()

    @property
    @reads
    def budget_bytes(self) -> int:
        """The limit on `nbytes`. With `bytes_per_class`, it grows with each new class."""
        return self._rules.size(len(self._arena.table))

    @property
    def bytes_per_class(self) -> int | None:
        """The bytes that each class gets, or None if the classes share a fixed total."""
        return self._bytes_per_class

    @property
    def codec(self) -> Codec:
        """The `Codec` that compresses the coded exemplars."""
        return self._arena.codec

    @property
    def raw_fraction(self) -> float:
        """The share of each class's bytes that holds uncompressed images, from 0 to 1."""
        return self._raw_fraction

    @property
    def max_error(self) -> float | None:
        """The limit on a coded exemplar's relative error, or None if there is no limit."""
        return self._max_error

    @property
    def herd_coded(self) -> bool:
        """Whether `add` chooses coded exemplars by herding when it is given features."""
        return self._herd_coded

    @property
    def seed(self) -> int:
        """The integer that seeds the memory's random choices."""
        return self._seed

    @property
    def device(self) -> torch.device:
        """The torch device that holds the exemplars and on which batches are made."""
        return self._arena.buffer.device

    @property
    def image_shape(self) -> ImageShape | None:
        """The shape (C, H, W) of every exemplar, or None until images are added."""
        return self._arena.image_shape

    @property
    @reads
    def nbytes(self) -> int:
        """The bytes that the exemplars occupy, including extras and all that decoding needs."""
        return self._arena.nbytes

    @reads
    def __len__(self) -> int:
        """Return the number of exemplars, raw and coded together."""
        return self._arena.count

    @reads
    def __repr__(self) -> str:
        return (
            f"<ReplayMemory: {len(self)} exemplars of {len(self._arena.table)} classes, "
            f"{self.codec}, {self.nbytes} of {self.budget_bytes} bytes on {self.device}>"
        )

    @reads
    def counts(self) -> dict[int, tuple[int, int]]:
        """Return a dict from each label to its numbers of exemplars, as (raw, coded).

        Positions run through the classes in the dict's order. In each class, the raw exemplars come
        first.
        """
        rows = self._arena.table[:, [LABEL, RAW, CODED]].tolist()
        return {label: (raw, coded) for label, raw, coded in rows}

    def locked(self) -> AbstractContextManager[object]:
        """Return a context manager that stops other threads from changing the memory.

        Inside `with memory.locked():`, positions stay valid unless this thread changes the memory.
        Other threads can still read it.
        """
        return self._locks.change

    def add(
        self,
        images: Tensor | ArrayLike,
        labels: Tensor | ArrayLike,
        features: Tensor | ArrayLike | None = None,
        *,
        extras: Mapping[str, Tensor | ArrayLike] | None = None,
        layout: Layout | None = None,
    ) -> None:
        """Choose exemplars from `images`, and shrink the other classes to make room.

        Raw exemplars are chosen by herding on `features`, or at random without features. Coded
        exemplars are drawn at random from the other images, or herded if `herd_coded` is set. If a
        label is already stored, its old and new images are kept with equal probability. A call with
        no features and no new labels takes constant time per image, on average. Any other call
        takes time linear in the memory's size. Herding N images with D features needs about 12·N·D
        bytes of work space. An image that is added twice counts as two.

        All exemplars are raw if codes have a fixed size that is no smaller than the image. With a
        `min_quality`, `max_error` is tested on the coarsest code. A warning says if `max_error`
        leaves bytes unused.

        The method returns None. If it raises, the memory is unchanged.

        Args:
            images: A uint8 tensor or NumPy array of shape (N, C, H, W). Every call must use the
                same (C, H, W). With `FloatCP`, the values must be finite floats instead.
            labels: The N class labels, as an integer tensor, array or list.
            features: A tensor or array of shape (N, D), with one feature vector per image. The
                default is None.
            extras: A dict from names to tensors or arrays of shape (N, ...), such as logits. Each
                exemplar keeps its rows, which count against the budget. Every call must use the
                same names, dtypes and row shapes. The default is None.
            layout: "NCHW", or "NHWC" if the channels come last. Batches are always NCHW. The
                default, None, means "NCHW", but refuses uint8 images with C > 4 and W <= 4,
                because they look like NHWC.

        Raises:
            ValueError: An argument has the wrong shape, or the budget is too small for one image
                per class.
        """
        pixels = self.codec.accept_batch(images, layout)
        read = partial(gather, pixels)
        self.add_from(read, len(pixels), image_shape(pixels), labels, features, extras=extras)

    def add_from(
        self,
        read: Reader,
        count: int,
        shape: ImageShape,
        labels: Tensor | ArrayLike,
        features: Tensor | ArrayLike | None,
        find_boxes: BoxFinder | None = None,
        extras: Mapping[str, Tensor | ArrayLike] | None = None,
        shares: Mapping[int, float] | None = None,
    ) -> None:
        """`add` for `count` images that are kept elsewhere. Only candidates are read, each once.

        `shares` gives new labels more or fewer bytes than the usual share of 1, from now on.
        """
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
            change = self._rules.add(arena, members, offer, feature_rows, schema, shares or {}, rng)
            self._warn(change, shape)  # before the change, as a filter can turn it into an error
            with self._locks.writing():
                change.write()
                self._reported_shortage |= bool(change.short)
                self._counter += 1

    def resize(
        self, budget_bytes: int | None = None, *, bytes_per_class: int | None = None
    ) -> None:
        """Change the budget in place. A larger budget keeps every exemplar as it is.

        Pass exactly one of the two arguments. It replaces the old budget, whichever kind that was.
        The method returns None. If it raises, the memory is unchanged.

        Under a smaller budget, codes become coarser if the codec has a `min_quality`. Then each
        class keeps as many of its first raw and first coded exemplars as fit, with their extras.
        Codes that a stream appended are shuffled first, so that old and new codes have the same
        chance. A warning reports any class that loses all its exemplars.

        Positions can change. The old buffer is released, but both buffers exist during the call.

        Args:
            budget_bytes: The new total for all classes, as a positive integer. The default is None.
            bytes_per_class: The new bytes of each class, as a positive integer. The default is
                None.

        Raises:
            ValueError: The budget is too small for one image per class.
            MemoryError: The device cannot hold the new buffer.
        """
        budgets = check_budgets(budget_bytes, bytes_per_class)
        with self._locks.change:
            if budgets == (self._budget_bytes, self._bytes_per_class):
                return
            rules = self._rules._replace(budget_bytes=budgets[0], bytes_per_class=budgets[1])
            change = rules.resize(self._arena, self._seed, self._rng())
            if change.emptied:
                warn_of_emptying_resize(sorted(change.emptied))
            with self._locks.writing():
                change.write()
                self._budget_bytes, self._bytes_per_class = budgets

    def remove(self, index: Tensor | ArrayLike) -> None:
        """Drop some exemplars with their extras, as if they had never been offered.

        A class that loses its last exemplar leaves the memory, and frees its share of the budget.
        Positions change. The method returns None. If it raises, the memory is unchanged.

        Args:
            index: Positions from 0 to `len(self) - 1`, as an integer tensor, array or list.
        """
        with self._locks.change:
            if len(positions := self._positions(index)):
                self._replace_classes(plan_removal(self._arena, positions), self._arena.schema)

    def relabel(self, mapping: Mapping[int, int]) -> None:
        """Give classes other labels. Classes that end up with the same label are merged.

        Where classes have equal shares of the budget, a merged class has one. If that is too small,
        it keeps some of each part, in proportion to the images that the parts were offered.
        Positions can change. The method returns None. If it raises, the memory is unchanged.

        Args:
            mapping: A dict from stored labels to new ones. All changes apply at once, so
                `{0: 1, 1: 0}` swaps two labels. The labels that it does not name stay.

        Raises:
            ValueError: The memory has no class with one of the old labels.
        """
        if not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must be a dict from old labels to new, not {mapping!r}.")
        old, new = (as_integers(list(x), "labels").tolist() for x in (mapping, mapping.values()))
        with self._locks.change:
            if absent := [label for label in old if label not in self._arena.rows]:
                raise ValueError(f"The memory has no class {absent[0]}. counts() has its labels.")
            if old != new:
                labels = dict(zip(old, new, strict=True))
                classes = plan_relabelling(self._arena, labels, self._rng())
                self._replace_classes(classes, self._arena.schema, labels)

    def replace_extras(self, extras: Mapping[str, Tensor]) -> None:
        """Store these extras, with a row for each position, in place of all the present ones."""
        with self._locks.change:
            schema, rows = pack_extras(extras, len(self), self.device)
            assert rows is not None
            self._replace_classes(plan_extras(self._arena, rows), schema)

    def _replace_classes(
        self, classes: list[ClassContent], schema: Schema, labels: Mapping[int, int] | None = None
    ) -> None:
        """`labels` maps old labels to new ones, so that unequal shares follow their classes."""
        present = {content.label for content in classes}
        moved = {(labels or {}).get(x, x): y for x, y in self._arena.quota.shares.items()}
        shares = {label: share for label, share in moved.items() if label in present}
        arena = self._rules.rebuilt(self._arena, classes, schema, shares, self._rng())
        with self._locks.writing():
            self._arena = arena

    @reads
    def sample(
        self, count: int, augment: Augment | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw exemplars uniformly, with replacement, and decode them.

        Args:
            count: The number of exemplars to draw, as an integer.
            augment: An `Augment` to apply to each image. The default, None, applies nothing.
            dtype: The torch dtype of the images. The default, None, means uint8, or float32 if
                `augment` normalises.

        Returns:
            A pair of tensors on the memory's device: images of shape (count, C, H, W) in
            channels-last memory format, and int64 labels of shape (count,).

        Raises:
            ValueError: The memory is empty.
        """
        generator = self._generator()
        index = draw_positions(count, self._arena.count, generator)
        assert self.image_shape is not None
        draws = draw_augmentation(augment, len(index), self.image_shape, generator)
        images, labels, _ = self.batch(index, None, augment, dtype, draws, validate=False)
        self._counter += 1
        return images, labels

    @reads
    def as_stored(self, images: Tensor | ArrayLike, *, layout: Layout | None = None) -> Tensor:
        """Return images as they would look if they were exemplars. Nothing is stored.

        Train on these in place of new images. Otherwise a network can learn that a clean image
        belongs to a new class. The images get the exemplars' own mixture of qualities, and as large
        a share of them stays clean as the memory holds raw.

        Args:
            images: A batch of the kind that `add` takes.
            layout: As for `add`.

        Returns:
            A new tensor of shape (N, C, H, W), with the images' dtype, on the memory's device.
        """
        arena, generator = self._arena, self._generator()
        pixels = upload(self.codec.accept_batch(images, layout), self.device).clone()
        draws = torch.rand(1 + len(pixels), generator=generator, device="cpu")
        raw_share = arena.table[:, RAW].sum() / arena.count if arena.count else self._raw_fraction
        rows = upload((draws[1:] >= raw_share).nonzero()[:, 0], self.device)
        if len(rows) and saves_bytes(self.codec, image_shape(pixels)):
            decoded = arena.encoder(float(draws[0])).through_codes(pixels[rows])
            pixels[rows] = decoded.to(pixels.dtype)
        self._counter += 1
        return pixels

    @reads
    def sample_positions(self, count: int) -> Tensor:
        """Draw the positions that `sample` would draw, for use with `batch` and `get_extras`.

        Args:
            count: The number of positions to draw, as an integer.

        Returns:
            An int64 tensor of shape (count,), on the CPU.

        Raises:
            ValueError: The memory is empty.
        """
        index = draw_positions(count, self._arena.count, self._generator())
        self._counter += 1
        return index

    @reads
    def get_extras(self, index: Tensor | ArrayLike) -> dict[str, Tensor]:
        """Read the extras that were stored with some exemplars.

        Args:
            index: N positions from 0 to `len(self) - 1`, as an integer tensor, array or list.

        Returns:
            A dict from each name to a new tensor of shape (N, ...) on the memory's device. The dict
            is empty if the memory has no extras.
        """
        return self._arena.read_extras(self._positions(index))

    def set_extras(
        self, index: Tensor | ArrayLike, extras: Mapping[str, Tensor | ArrayLike]
    ) -> None:
        """Overwrite the extras of some exemplars in place, and return None.

        Args:
            index: N positions from 0 to `len(self) - 1`, as an integer tensor, array or list. If a
                position is repeated, its last row is stored.
            extras: A dict from some or all of the stored names to tensors or arrays of shape (N,
                ...). The dtypes and row shapes must match those given to `add`.
        """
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
        """Gather, decode and augment the images at some positions, to make a training batch.

        The result is within one grey level of decoding and then augmenting. A codec without native
        kernels, such as `JPEG`, decodes in a separate step. Float images are pixels divided by 255,
        and then normalised.

        Args:
            index: N positions, as an integer tensor, array or list. Position `len(self) + i` means
                image i of `new`.
            new: A pair of images (M, C, H, W), of the kind that `add` takes, and their M integer
                labels, to mix with the exemplars. The default is None.
            augment: An `Augment` to apply to each image. The default, None, applies nothing.
            dtype: The torch dtype of the images. The default, None, means uint8, or float32 if
                `augment` normalises.
            draws: The `Draws` that hold the augmentation's random numbers, one row per position. By
                default (None) the memory draws them.
            validate: Whether to check that the positions are in range, by default True. The check
                waits for a CUDA device. Without it, a position out of range gives a black image
                whose label and kind are -1.

        Returns:
            Three tensors on the memory's device: images of shape (N, C, H, W) in channels-last
            memory format, int64 labels of shape (N,), and kinds of shape (N,). A kind is 0 for a
            new image, 1 for a raw exemplar and 2 for a coded exemplar.
        """
        shape = self.image_shape
        if shape is None:
            if new is None:
                raise IndexError("The memory is empty. Add images first, or pass new=(...).")
            shape = image_shape(self.codec.accept_batch(new[0], None))
        own_draws = None
        if draws is None and augment is not None:
            index = as_integers(index, "index")
            draws = own_draws = draw_augmentation(augment, len(index), shape, self._generator())
        result = batch_from(self._arena, shape, index, new, augment, draws, dtype, validate)
        if own_draws is not None:
            self._counter += 1
        return result

    def save(self, path: PathLike) -> None:
        """Write the settings, exemplars and random state to a file that `tdmer.load` reads.

        The write is atomic: an interruption leaves any earlier file intact. The method returns
        None.

        Args:
            path: The file to write, as a string or a path. Its folder must exist.
        """
        write_record(path, self.to_record())

    @reads
    def dataset(self, transform: Transform | None = None) -> Dataset[tuple[Any, ...]]:
        """Make a torch `Dataset` of the current exemplars, in order of position.

        The data set holds a compressed copy on the CPU, so later changes to the memory do not
        affect it. Spawned loader workers need a `transform` that can be pickled.

        Args:
            transform: A function to apply to each (C, H, W) image tensor or map. The default, None,
                applies nothing.

        Returns:
            A `Dataset` whose items are (image, label), with the label as an int. If the memory has
            extras, items are (image, label, extras), with the extras as a dict of tensors.
        """
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of one image, not {transform!r}.")
        return ExemplarDataset(self._arena.snapshot(), transform)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the settings, exemplars and random state, for `load_state_dict`.

        The copy is a dict of plain Python values and CPU tensors.
        """
        return as_state_dict(self.to_record())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the settings, exemplars and random state in place, and return None.

        The memory stays on its device.

        The new buffer is filled before the old one is freed.

        Args:
            state_dict: A dict that `ReplayMemory.state_dict` returned.

        Raises:
            ValueError: The dict is not a valid state. The memory is then unchanged.
        """
        try:
            record = parse_state_dict(state_dict, self.record_kind)
            loaded = ReplayMemory.from_record(record, self.device)
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot load the state: {error}") from None
        with self._locks.change, self._locks.writing():
            vars(self).update(vars(loaded), _locks=self._locks)

    def __getstate__(self) -> dict[str, Any]:
        state = self.state_dict()
        # torch would send a tensor as shared memory, which is freed before a new process starts.
        if get_spawning_popen() is not None:
            state["tensors"] = {name: x.numpy() for name, x in state["tensors"].items()}
        return {
            # A user's codec travels itself, so that pickle imports its module.
            "codec": None if type(self.codec) in BUILT_IN_CODECS else self.codec,
            "state": state,
            "place": torch.empty(0, device=self.device),  # which `map_location` can move
            "attributes": {name: x for name, x in vars(self).items() if name not in _OWN},
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "_arena" in pickled:  # version 1: the attributes, with a packed copy of the arena
            arena, place = pickled["_arena"]
            vars(self).update(pickled, _arena=arena, _locks=Locks())
            pickled = self.__getstate__() | {"place": place}
        record = parse_state_dict(pickled["state"], self.record_kind)
        loaded = ReplayMemory.from_record(record, pickled["place"].device, pickled["codec"])
        vars(self).update(vars(loaded), **pickled["attributes"])

    @property
    def _rules(self) -> Rules:
        budgets = self._budget_bytes, self._bytes_per_class
        return Rules(self.codec, *budgets, self._raw_fraction, self._herd_coded, self._max_error)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, self._counter])

    def _warn(self, change: Change, shape: ImageShape) -> None:
        if self.image_shape is None:
            warn_if_codec_saves_nothing(self.codec, shape, change.contents)
        if short := change.short:
            warn_of_shortage(short, change.quota, self._max_error, self._reported_shortage)
        if labels := sorted(change.emptied - {shortage.label for shortage in short}):
            warn_of_empty_classes(labels)

    def _positions(self, index: Tensor | ArrayLike) -> Tensor:
        positions = as_integers(index, "index")
        check_positions(positions, len(self))
        return positions

    def _generator(self) -> torch.Generator:
        return generator_at(self._seed, self._counter)

    @reads
    def to_record(self) -> Record:
        fields, tensors = pack_exemplars(self._arena)
        settings = {name: getattr(self, f"_{name}") for name in _SETTINGS}
        if self._herd_coded:
            settings["herd_coded"] = True
        if self._arena.is_pooled:
            fields["pooled"] = True
        fields |= {"kind": self.record_kind, "settings": settings, "counter": self._counter}
        return Record(fields, tensors)

    @classmethod
    def from_record(
        cls, record: Record, device: torch.device, codec: Codec | None = None
    ) -> "ReplayMemory":
        fields, tensors = record
        names = ["kind", "image_shape", "sections", "settings", "counter"]
        check_names(fields, names + [x for x in ("extras", "pooled") if x in fields], "fields")
        optional = ["herd_coded"] if "herd_coded" in fields["settings"] else []
        check_names(fields["settings"], [*_SETTINGS, *optional], "settings")
        counter = check_integer(fields["counter"], "counter", 0)
        exemplars = codec, shape, classes, schema = unpack_exemplars(fields, tensors, codec)
        memory = cls(codec=codec, device=device, **{"herd_coded": False} | fields["settings"])
        memory._counter, memory._arena.is_pooled = counter, "pooled" in fields or codec.is_graded
        if shape is not None:
            rules, shares = memory._rules, unpack_shares(tensors, classes)
            quota = rules.holding(memory._arena, classes, shape, schema, shares)
            fill_arena(memory._arena, exemplars, quota, rules.size(len(classes)))
        return memory

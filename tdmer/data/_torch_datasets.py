"""A torch `Dataset` that a program hands to `tdmer.run`. Its items are treated like image files."""

import io
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from tdmer.data._dataset import DataError, DataOptions, Dataset, Found, some
from tdmer.data._decode import Source, as_rgb
from tdmer.data._listings import Listing, assemble, protocol_for
from tdmer.data._splits import held_out

TORCH = "torch"
_READ_TWICE = 32  # items, to find a random transform

_lent: dict[str, list["_Items"]] = {}  # the training and any test items, by their name


class _Items:
    """Reads every item once, for its label and for a checksum of the whole."""

    def __init__(self, dataset: Any, role: str) -> None:
        self.dataset, self._role = dataset, role
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise DataError(f"the {role} Dataset must have a length above 0, and take an index")
        self.labels: list[int | str] = []
        self.checksum = 0
        for number in range(len(dataset)):
            content, label = self._read(number)
            if number < _READ_TWICE and self._read(number) != (content, label):
                raise DataError(
                    f"{self._name(number)} differs each time that it is read; "
                    "remove the random transforms, since tdmer augments by itself"
                )
            self.labels.append(label)
            self.checksum = zlib.crc32(content + repr(label).encode(), self.checksum)

    def scan(self, numbers: np.ndarray) -> Iterator[Source]:
        return map(self._source, numbers.tolist())

    def random_access(self, numbers: np.ndarray) -> Callable[[int], Source]:
        return lambda position: self._source(int(numbers[position]))

    def _name(self, number: int) -> str:
        return f"{self._role} item {number}"

    def _source(self, number: int) -> Source:
        return Source(self._name(number), self._read(number)[0])

    def _read(self, number: int) -> tuple[bytes, int | str]:
        """The item's image as an uncompressed file, and its label."""
        item, name, file = self.dataset[number], self._name(number), io.BytesIO()
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(f"{name} must be (image, label), not a {type(item).__name__}")
        image, label = item[:2]
        if (picture := _as_picture(image, name)).mode == "I;16":
            picture.save(file, "PNG")  # to be scaled by the depth of all the images
        else:
            as_rgb(picture, name).save(file, "PPM")
        try:
            return file.getvalue(), str(label) if isinstance(label, str) else operator.index(label)
        except TypeError:
            raise DataError(f"{name} needs a whole number or text as its label: {label}") from None


def _as_picture(image: Any, name: str) -> Image.Image:
    """As in torchvision, a tensor has its channels first and an array has them last."""
    if isinstance(image, Image.Image):
        return image.copy()
    if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim not in (2, 3):
        raise DataError(f"{name} must begin with a PIL image, or a tensor or array of one image")
    pixels = image.detach().cpu() if isinstance(image, torch.Tensor) else torch.tensor(image.copy())
    if pixels.dim() == 3:
        usual, other = (0, 2) if isinstance(image, torch.Tensor) else (2, 0)
        axis = usual if pixels.shape[usual] in (1, 3, 4) else other
        if pixels.shape[axis] not in (1, 3, 4):
            raise DataError(f"{name} has the shape {tuple(pixels.shape)}, not 1, 3 or 4 channels")
        pixels = pixels.movedim(axis, 2).squeeze(2)
    if pixels.is_floating_point() and ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all():
        pixels = (255 * pixels.float()).round().byte()
    if pixels.dtype != torch.uint8:
        raise DataError(
            f"{name} must hold uint8 pixels, or floats from 0 to 1; "
            "remove any Normalize, since tdmer normalises by itself"
        )
    return Image.fromarray(pixels.contiguous().numpy())


@contextmanager
def lent(train: Any, test: Any = None) -> Iterator[str]:
    """Meanwhile `open_torch` finds these under the yielded name, which follows their content."""
    parts = [_Items(train, "training"), *([] if test is None else [_Items(test, "test")])]
    name = "-".join([type(train).__name__, *(f"{part.checksum:08x}" for part in parts)])
    _lent[name] = parts
    try:
        yield name
    finally:
        _lent.pop(name, None)


def open_torch(options: DataOptions) -> Dataset:
    if options.folder is None or options.folder.name not in _lent:
        raise DataError("a torch Dataset comes only from Python, as tdmer.run(dataset=...)")
    parts = _lent[options.folder.name]
    if len({type(label) for part in parts for label in part.labels}) > 1:
        raise DataError("some labels are numbers and some are text; make them all of one kind")
    labels = sorted(set(parts[0].labels))
    if unknown := sorted(set(parts[-1].labels) - set(labels)):
        missing = some([*map(str, unknown)])
        raise DataError(f"the test Dataset has labels without training images: {missing}")
    names, places = _class_names(parts[0].dataset, labels), {x: n for n, x in enumerate(labels)}
    train, *tests = (
        Listing(part, np.arange(len(part.labels)), np.array([places[x] for x in part.labels]))
        for part in parts
    )
    found = Found("the items of a torch Dataset", used=() if tests else ("holdout",))
    if not tests:
        for_test = np.zeros(len(train.numbers), dtype=bool)
        for place, name in enumerate(names):
            members = np.flatnonzero(train.classes == place)
            for_test[members] = held_out(name, list(map(str, range(len(members)))), options.holdout)
        train, *tests = train.divide(for_test)
    protocol = protocol_for(train, options)
    return assemble(names, train, tests[0], protocol, options, found)


def _class_names(dataset: Any, labels: Sequence[Any]) -> list[str]:
    """From torchvision's `classes`, if the labels still number them and the names are distinct."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    listed = dict(enumerate(classes)) if isinstance(classes, list | tuple | np.ndarray) else {}
    if getattr(dataset, "target_transform", None) is None and listed.keys() >= {*labels}:
        names = [str(listed[label]) for label in labels]
        if len({*names}) == len(names):
            return names
    return [*map(str, labels)]

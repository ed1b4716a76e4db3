"""What codes can say about their images, beyond what decoding needs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.codecs._files import RESTORE
from tdmer.ops import as_integers

_LABEL_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


class Catalog(NamedTuple):
    """In a file, each part that is not None is a tensor of the same name."""

    labels: Tensor | None = None  # int64 (N,)
    class_names: list[str] | None = None  # by label
    file_names: list[str] | None = None  # by position

    def to(self, device: torch.device) -> "Catalog":
        return self if self.labels is None else self._replace(labels=self.labels.to(device))

    def tensors(self) -> dict[str, Tensor]:
        tensors = {} if self.labels is None else {"labels": _narrowest(self.labels)}
        for part, names in (("class_names", self.class_names), ("file_names", self.file_names)):
            if names is not None:
                text = json.dumps(names, separators=(",", ":")).encode()
                tensors[part] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        return tensors


def make_catalog(
    count: int,
    labels: Tensor | ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    file_names: Sequence[str] | None = None,
) -> Catalog:
    """A checked copy of what describes `count` images."""
    numbers = None if labels is None else as_integers(labels, "labels").clone()
    classes, files = _as_names(class_names, "class_names"), _as_names(file_names, "file_names")
    for part, values in (("labels", numbers), ("file_names", files)):
        if values is not None and len(values) != count:
            raise ValueError(f"There are {len(values)} {part} for {count} images. Give one each.")
    if classes is not None and (
        numbers is None or ((numbers < 0) | (numbers >= len(classes))).any()
    ):
        raise ValueError(
            f"{len(classes)} class_names need labels from 0 to {len(classes) - 1}. "
            "Give each image the position of its class's name."
        )
    return Catalog(numbers, classes, files)


def parse_catalog(tensors: Mapping[str, Tensor], count: int) -> Catalog:
    """The inverse of `Catalog.tensors`."""
    class_names, file_names = (
        _parse_names(tensors[part], part) if part in tensors else None
        for part in ("class_names", "file_names")
    )
    return make_catalog(count, tensors.get("labels"), class_names, file_names)


def _narrowest(labels: Tensor) -> Tensor:
    return next(labels.to(dtype) for dtype in _LABEL_TYPES if (labels.to(dtype) == labels).all())


def _as_names(names: Any, part: str) -> list[str] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{part} must be a list of strings.")
    return list(names)


def _parse_names(text: Tensor, part: str) -> Any:
    try:
        return json.loads(text.numpy().tobytes())
    except (ValueError, RecursionError):
        raise ValueError(f"its {part} are not JSON text. {RESTORE}") from None

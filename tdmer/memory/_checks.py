"""What a memory tells its caller: the arguments that it refuses, and when it keeps too little."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.codecs import Codec
from tdmer.memory._arena import Arena
from tdmer.memory._extras import Schema
from tdmer.memory._quota import ClassContent, Quota, saves_bytes
from tdmer.ops import ImageShape, as_integers, check_integer, check_number

_INT64_MAX = 2**63 - 1
_CALLER_OF_ADD = 5  # from `ReplayMemory._warn`


def check_budgets(
    budget_bytes: int | None, bytes_per_class: int | None
) -> tuple[int | None, int | None]:
    if (budget_bytes is None) == (bytes_per_class is None):
        raise ValueError("Pass exactly one of budget_bytes and bytes_per_class.")
    return _budget(budget_bytes, "budget_bytes"), _budget(bytes_per_class, "bytes_per_class")


def _budget(value: int | None, name: str) -> int | None:
    return None if value is None else check_integer(value, name, 1, _INT64_MAX)


def check_max_error(value: float | None) -> float | None:
    """Check the limit. Infinity becomes None, because JSON cannot store it."""
    if value is None or value == float("inf"):
        return None
    return check_number(value, "max_error", 0.0)


def check_shape(arena: Arena, shape: ImageShape) -> None:
    if arena.image_shape not in (None, shape):
        raise ValueError(
            f"The memory holds images of shape {arena.image_shape}, not {shape}. "
            "Resize the images, or use another memory."
        )


def check_schema(arena: Arena, schema: Schema) -> None:
    if arena.image_shape is not None and schema != arena.schema:
        raise ValueError(
            f"The memory holds {arena.schema}, but was given {schema}. Give every add "
            "the same names, dtypes and shapes."
        )


def group_by_label(labels: Tensor | ArrayLike, image_count: int) -> dict[int, np.ndarray]:
    """The ascending positions of each label's images, in ascending order of label."""
    values = as_integers(labels, "labels").cpu().numpy()
    if len(values) != image_count:
        raise ValueError(
            f"There are {len(values)} labels for {image_count} images. Give one label per image."
        )
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


def as_features(features: Tensor | ArrayLike, image_count: int) -> Tensor:
    # The copy makes read-only and reversed arrays acceptable to torch.
    rows = features if isinstance(features, Tensor) else torch.from_numpy(np.array(features))
    if rows.ndim != 2 or len(rows) != image_count or rows.shape[1] == 0:
        raise ValueError(
            f"features must have the shape ({image_count}, D), not {tuple(rows.shape)}. "
            "Give one flat feature vector per image."
        )
    if not rows.isfinite().all():
        raise ValueError(
            "features contain NaN or infinity, so they cannot be herded. Check the network "
            "that made them, or omit them to choose at random."
        )
    return rows.detach()


# The warnings that `add` and `resize` give when a memory keeps less than it should.


class Shortage(NamedTuple):
    """A class that has unused room because too few images were within the error limit."""

    label: int
    raw: int
    coded: int
    used: int  # bytes of its room


def warn_if_codec_saves_nothing(
    codec: Codec, shape: ImageShape, contents: Sequence[ClassContent]
) -> None:
    image_bytes = codec.raw_exemplar_bytes(shape)
    count, size = sum(len(c.coded) for c in contents), sum(c.coded.nbytes for c in contents)
    if not (codec.lossless or saves_bytes(codec, shape)):
        needed, outcome = codec.fixed_code_bytes(shape), "the memory keeps every exemplar raw"
    elif count and size >= count * image_bytes and not codec.is_graded:
        needed, outcome = size // count, "Raw() would keep more"
    else:
        return
    warnings.warn(
        f"{codec} needs {needed} bytes for an image of {image_bytes}, so {outcome}. "
        "Compress more to store more.",
        stacklevel=_CALLER_OF_ADD,
    )


def warn_of_shortage(
    short: Sequence[Shortage], quota: Quota, max_error: float | None, is_repeat: bool
) -> None:
    """Warn of the first shortage only, but always warn if a class has no exemplar."""
    worst = min(short, key=lambda shortage: shortage.raw + shortage.coded)
    if worst.raw + worst.coded == 0 or not is_repeat:
        warnings.warn(
            f"Too few images are within max_error={max_error}: candidates ran out in "
            f"{len(short)} of the classes, and class {worst.label} has {worst.coded} "
            f"coded exemplars in {worst.used} of {quota.room} bytes. To keep more, "
            "raise max_error or compress less.",
            stacklevel=_CALLER_OF_ADD,
        )


def warn_of_empty_classes(labels: Sequence[int]) -> None:
    warnings.warn(
        f"Class {labels[0]} has no exemplar, as its share of the budget is too small for its "
        "codes. Raise the budget, or compress more.",
        stacklevel=_CALLER_OF_ADD,
    )


def warn_of_emptying_resize(labels: Sequence[int]) -> None:
    warnings.warn(
        f"The new budget leaves {len(labels)} of the classes without an exemplar, including class "
        f"{labels[0]}. Use a larger budget, or add images of these classes again.",
        stacklevel=3,
    )

"""Checks of what `ReplayMemory` and its methods are given."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.memory._arena import Arena
from tdmer.memory._extras import Schema
from tdmer.ops import ImageShape, as_integers, check_integer, check_number

_INT64_MAX = 2**63 - 1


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

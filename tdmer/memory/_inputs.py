"""Checks of the labels and features that `ReplayMemory.add` takes."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.ops._checks import as_integers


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

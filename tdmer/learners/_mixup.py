"""MixUp (Zhang et al., 2018), and the targets of a batch that may have been mixed."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Batch


class MixedBatch(NamedTuple):
    """`share` of each image is the one that its label describes; the rest is its partner."""

    images: Tensor
    labels: Tensor
    kinds: Tensor
    share: float


def mixup(batch: Batch, concentration: float) -> MixedBatch:
    """Blend the batch with itself in reverse order, by one draw from a symmetric beta."""
    share = torch.distributions.Beta(concentration, concentration).sample().item()  # on the CPU
    images = torch.lerp(batch.images.flip(0), batch.images, share)
    return MixedBatch(images, batch.labels, batch.kinds, share)


def soft_targets(batch: Batch, classes: int, dtype: torch.dtype) -> Tensor:
    """How much of each image belongs to each class."""
    onehot = F.one_hot(batch.labels, classes).to(dtype)
    if isinstance(batch, MixedBatch):
        return torch.lerp(onehot.flip(0), onehot, batch.share)
    return onehot

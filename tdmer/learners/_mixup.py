"""MixUp (Zhang et al., 2018), CutMix (Yun et al., 2019), and the targets of a mixed batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops import Batch


class MixedBatch(NamedTuple):
    """`share` of each image is the one that its label describes; the rest is its partner."""

    images: Tensor
    labels: Tensor
    kinds: Tensor
    share: Tensor  # a scalar; on the CPU, it mixes with tensors of any device


def mixup(batch: Batch, concentration: float) -> MixedBatch:
    """Blend the batch with itself in reverse order, by one draw from a symmetric beta."""
    share = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    images = _blend(batch.images, share)
    return MixedBatch(images, batch.labels, batch.kinds, share)


def cutmix(batch: Batch) -> MixedBatch:
    """In half of the batches, fill one box of each image from the batch in reverse order."""
    images, device = batch.images, batch.images.device
    chance, area, *centre = torch.rand(4, device=device)
    rows, columns = (
        ((torch.arange(side, device=device) + 0.5) / side - middle).abs() < area.sqrt() / 2
        for side, middle in zip(images.shape[2:], centre, strict=True)
    )
    box = rows[:, None] & columns & (chance < 0.5)
    mixed = torch.where(box, images.flip(0), images).contiguous(memory_format=torch.channels_last)
    return MixedBatch(mixed, batch.labels, batch.kinds, 1 - box.float().mean())


def soft_targets(batch: Batch | MixedBatch, classes: int, dtype: torch.dtype) -> Tensor:
    """How much of each image belongs to each class."""
    onehot = F.one_hot(batch.labels, classes).to(dtype)
    if isinstance(batch, MixedBatch):
        return _blend(onehot, batch.share)
    return onehot


def _blend(rows: Tensor, share: Tensor) -> Tensor:
    partners = rows.flip(0)
    return partners + share * (rows - partners)

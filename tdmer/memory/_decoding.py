"""Batches from an arena, whether or not the batch op can read its codes."""

from typing import Any

import torch
from torch import Tensor

from tdmer.memory._arena import Arena
from tdmer.ops import (
    KIND_CODED,
    Augment,
    Draws,
    ImageShape,
    as_integers,
    batch,
    output_type,
    prepare,
)


def batch_from(
    arena: Arena,
    shape: ImageShape,
    index: Any,
    new: tuple[Any, Any] | None,
    augment: Augment | None,
    draws: Draws | None,
    dtype: torch.dtype | None,
    validate: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make a batch. Codes that the batch op cannot read are decoded first, by their codec."""
    store = arena.store(shape)
    if any(store.decoder) or not arena.has_codes:
        return batch(store, index, new, augment, draws, dtype, validate)
    dtype = output_type(augment, dtype)
    positions = as_integers(index, "index").to(store.arena.device)
    images, labels, kinds = batch(store, positions, new, validate=validate)
    found = arena.find_codes(positions, shape)
    images[found.places] = arena.codec._decode(found.codes, shape, None)
    labels[found.places], kinds[found.places] = found.labels, KIND_CODED
    return prepare(images, augment=augment, draws=draws, dtype=dtype), labels, kinds

"""Batches from an arena, whether or not the batch op can read its codes."""

from typing import Any

import torch
from torch import Tensor

from tdmer.memory._arena import Arena, FoundCodes
from tdmer.ops import (
    KIND_CODED,
    Augment,
    Draws,
    ImageShape,
    as_integers,
    batch,
    output_type,
    prepare,
    upload,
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
    found: FoundCodes | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make a batch. Codes that the batch op cannot read are decoded first, by their codec.

    `found` has those codes, if the caller has looked them up.
    """
    store = arena.store(shape)
    if not arena.has_other_codes:
        return batch(store, index, new, augment, draws, dtype, validate)
    dtype = output_type(augment, dtype)
    positions = as_integers(index, "index").to(store.arena.device)
    images, labels, kinds = batch(store, positions, new, validate=validate)
    found = found or arena.find_codes(positions, shape)
    places, device = upload(found.places, images.device), images.device
    images[places] = upload(arena.codec._decode(found.codes, shape, None), device)
    labels[places] = upload(found.labels, device)
    kinds.index_fill_(0, places, KIND_CODED)
    return prepare(images, augment=augment, draws=draws, dtype=dtype), labels, kinds

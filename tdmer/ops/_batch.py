"""Training batches from exemplars and new images, in one op."""

from typing import Any

import torch
from torch import Tensor

from tdmer.ops import _library
from tdmer.ops._augment import Augment, Draws
from tdmer.ops._checks import as_images, as_integers, check_positions
from tdmer.ops._layout import CLASS_COLUMNS, Decoder, Store, image_shape

__all__ = ["Store", "apply_policy", "batch", "output_type", "prepare"]

_NO_AUGMENT = Augment()


def batch(
    store: Store,
    index: Any,
    new: tuple[Any, Any] | None = None,
    augment: Augment | None = None,
    draws: Draws | None = None,
    dtype: torch.dtype | None = None,
    validate: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Channels-last images, labels and kinds. Positions from `store.stored` on address `new`.

    Float outputs are pixels / 255, then normalised. Without `validate`, a position out of range
    gives a black image with label and kind -1, and nothing waits for the device.
    """
    dtype = output_type(augment, dtype)
    augment = _NO_AUGMENT if augment is None else augment
    if draws is None and augment.is_random:
        raise ValueError("A random augmentation needs its numbers. Pass draws=augment.draw(...).")

    device = store.arena.device
    new_images, new_labels = _check_new(new, store)
    index = as_integers(index, "index")
    if validate:
        check_positions(index, store.stored + len(new_images))
    draws = Draws() if draws is None else draws.to(device)
    images, labels, kinds = _library.batch(
        store.arena,
        store.classes,
        store.stored,
        *store.decoder,
        index.to(device),
        new_images,
        new_labels,
        draws.crops,
        draws.brightness,
        *augment._scale_and_bias(store.shape[0]),
        store.shape[1:],
        dtype,
    )
    return images, labels, kinds


def output_type(augment: Augment | None, dtype: torch.dtype | None) -> torch.dtype:
    """uint8 by default, or float32 if `augment` normalises."""
    if not isinstance(augment, Augment | None):
        raise TypeError(f"augment must be a tdmer.Augment, not {type(augment).__name__}.")
    normalizes = augment is not None and augment.normalizes
    if dtype is None:
        return torch.float32 if normalizes else torch.uint8
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype, such as torch.float32, not {dtype!r}.")
    if dtype == torch.uint8 and normalizes:
        raise ValueError("Normalised pixels do not fit in uint8. Pass dtype=torch.float32.")
    return dtype


def prepare(
    images: Any,
    index: Any = None,
    augment: Augment | None = None,
    draws: Draws | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The batch op over plain images: all of them, or those at `index`."""
    images = as_images(images)
    positions = torch.arange(len(images), device=images.device)
    classes = positions.new_empty(0, CLASS_COLUMNS)
    store = Store(images.new_empty(0), classes, 0, image_shape(images), Decoder())
    chosen = positions if index is None else index
    return batch(store, chosen, (images, positions), augment, draws, dtype, index is not None)[0]


def apply_policy(images: Tensor, transforms: Tensor, augment: Augment) -> Tensor:
    """Give each uint8 RGB image its row of `transforms`, then normalise it as `augment` says."""
    return _library.policy(images, transforms, *augment._scale_and_bias(images.shape[1]))


def _check_new(new: tuple[Any, Any] | None, store: Store) -> tuple[Tensor, Tensor]:
    if new is None:
        return store.arena.new_empty(0, *store.shape), store.classes.new_empty(0)
    if not isinstance(new, tuple | list) or len(new) != 2:
        raise TypeError("new must be a pair: new=(images, labels).")
    images, labels = as_images(new[0]), as_integers(new[1], "labels")
    if image_shape(images) != tuple(store.shape):
        raise ValueError(
            f"The new images have the shape {image_shape(images)}, but the exemplars have "
            f"{tuple(store.shape)}. Resize them to match."
        )
    if len(labels) != len(images):
        raise ValueError(
            f"There are {len(images)} new images but {len(labels)} labels. Give one each."
        )
    return images, labels.to(store.arena.device)

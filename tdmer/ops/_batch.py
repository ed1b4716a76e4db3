"""Training batches from exemplars and new images, in one op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdmer.ops import _library
from tdmer.ops._checks import (
    MAX_SIDE,
    as_images,
    as_integers,
    check_integer,
    check_number,
    check_positions,
)
from tdmer.ops._layout import CLASS_COLUMNS, Decoder, Store, image_shape

# What the batch op does to each image, and the random numbers for it.


_SMALLEST_CROP = 0.08  # of the area
_CROP_ASPECT = 4 / 3  # the most, either way
_CROP_ATTEMPTS = 10


@dataclass(frozen=True, eq=False)
class Draws:
    """The random numbers that augment a batch of N images, with one row per image.

    `Augment.draw` makes them, and `ReplayMemory.batch` accepts them. Indexing with a slice or a
    tensor returns the `Draws` of the selected rows.

    Args:
        crops: An int32 tensor of shape (N, 5). Each row holds the top, left, height and width of
            the source box, then 1 to flip the image or 0 not to. The default, None, neither crops
            nor flips.
        brightness: A float32 tensor of shape (N,), with the factors that multiply the pixels. The
            default, None, keeps the brightness.
    """

    crops: Tensor | None = None  # int32 (N, 5): the source box's top, left, height, width; flip
    brightness: Tensor | None = None  # float32 (N,) factors

    def __getitem__(self, rows: slice | Tensor) -> "Draws":
        return Draws(*(None if x is None else x[rows] for x in (self.crops, self.brightness)))

    def to(self, device: torch.device | str) -> "Draws":
        """Return the same `Draws` on `device`, which is a torch device or its name."""
        return Draws(*(None if x is None else x.to(device) for x in (self.crops, self.brightness)))


@dataclass(frozen=True, kw_only=True)
class Augment:
    """The augmentation of a batch: crop, flip, scale the brightness, then normalise.

    Pass it to `ReplayMemory.sample` or `ReplayMemory.batch`. Every step is off by default, and
    images keep their size.

    Args:
        pad: The number of black pixels to add on each side before a random crop. The default is 0.
        resized_crop: Whether to crop as torchvision's `RandomResizedCrop` does. It cannot be
            combined with `pad`. The default is False.
        flip: Whether to mirror each image left to right with probability 0.5. The default is False.
        brightness: A number b from 0 to 1. Each image is multiplied by a random factor from 1 − b
            to 1 + b. The default is 0.
        mean: The mean to subtract, for pixels scaled from 0 to 1. Give one float, or one per
            channel. The default, None, subtracts nothing.
        std: The positive standard deviation to divide by, in the same form as `mean`. The default,
            None, acts as 1.
    """

    pad: int = 0
    resized_crop: bool = False
    flip: bool = False
    brightness: float = 0.0
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in ("resized_crop", "flip"):
            if getattr(self, name) not in (False, True):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name, value in (
            ("pad", check_integer(self.pad, "pad", 0, MAX_SIDE)),
            ("brightness", check_number(self.brightness, "brightness", 0, 1)),
            ("mean", _channel_values(self.mean, "mean")),
            ("std", _channel_values(self.std, "std")),
        ):
            object.__setattr__(self, name, value)
        if self.pad and self.resized_crop:
            raise ValueError("pad and resized_crop are two ways to crop. Choose one.")
        if self.std is not None and min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}.")

    @property
    def is_random(self) -> bool:
        """Whether any step needs random numbers: a crop, a flip or a change of brightness."""
        return bool(self.pad or self.resized_crop or self.flip or self.brightness)

    @property
    def normalizes(self) -> bool:
        """Whether `mean` or `std` is set, so that the output must be floating point."""
        return self.mean is not None or self.std is not None

    def draw(self, count: int, size: Sequence[int], generator: torch.Generator) -> Draws:
        """Draw the random numbers that augment one batch.

        Args:
            count: The number of images, as an integer.
            size: The images' (height, width), as two integers.
            generator: The `torch.Generator` to draw from.

        Returns:
            `Draws` with `count` rows, on the generator's device. A field that this augmentation
            does not need is None.
        """
        device = generator.device
        crops = brightness = None
        if self.pad or self.resized_crop or self.flip:
            whole = torch.tensor([0, 0, *size, 0], dtype=torch.int32, device=device)
            crops = whole.expand(count, -1).contiguous()  # quicker than repeat
            if self.resized_crop:
                crops[:, :4] = draw_resized_boxes(count, size, generator)
            else:
                crops[:, :2].random_(-self.pad, self.pad + 1, generator=generator)
            crops[:, 4].random_(1 + self.flip, generator=generator)
        if self.brightness:
            brightness = torch.empty(count, dtype=torch.float32, device=device)
            brightness.uniform_(1 - self.brightness, 1 + self.brightness, generator=generator)
        return Draws(crops, brightness)

    def scale_and_bias(self, channels: int) -> tuple[list[float], list[float]]:
        """The map from a pixel to its float output."""
        mean = _per_channel(self.mean or (0.0,), "mean", channels)
        std = _per_channel(self.std or (1.0,), "std", channels)
        return [1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)]


def draw_resized_boxes(
    count: int, size: Sequence[int], generator: torch.Generator, smallest: float = _SMALLEST_CROP
) -> Tensor:
    """int32 (N, 4): top, left, height and width, distributed as in `RandomResizedCrop`.

    A box that does not fit is drawn again. After ten attempts it is the largest central box
    whose aspect is allowed.
    """
    height, width = size
    device = generator.device
    sides = [min(height, round(width * _CROP_ASPECT)), min(width, round(height * _CROP_ASPECT))]
    central = [(height - sides[0]) // 2, (width - sides[1]) // 2, *sides]
    boxes = torch.tensor(central, dtype=torch.int32, device=device).repeat(count, 1)
    limits = torch.tensor([height, width], device=device)
    waiting = torch.arange(count, device=device)
    for _ in range(_CROP_ATTEMPTS):
        if len(waiting) == 0:
            break
        uniform = torch.rand(
            len(waiting), 4, generator=generator, dtype=torch.float32, device=device
        )
        area = height * width * (smallest + (1 - smallest) * uniform[:, 0])
        aspect = _CROP_ASPECT ** (2 * uniform[:, 1] - 1)
        extents = torch.stack([area / aspect, area * aspect], dim=1).sqrt().round()
        fits = ((extents > 0) & (extents <= limits)).all(dim=1)
        corners = (uniform[:, 2:] * (limits - extents + 1)).floor().minimum(limits - extents)
        boxes[waiting[fits]] = torch.cat([corners, extents], dim=1)[fits].int()
        waiting = waiting[~fits]
    return boxes


def _channel_values(values: Any, name: str) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = tuple(torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().tolist())
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be one finite number, or one per channel, not {values!r}.")
    return numbers


def _per_channel(values: Sequence[float], name: str, channels: int) -> Sequence[float]:
    if len(values) not in (1, channels):
        raise ValueError(
            f"{name} has {len(values)} values, but the images have {channels} channels. "
            "Give one value, or one per channel."
        )
    return list(values) * (channels // len(values))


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
    new_images, new_labels = check_new(new, store, _as_channels_first, "images", torch.uint8)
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
        *augment.scale_and_bias(store.shape[0]),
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
    images = as_images(images, "NCHW")
    positions = torch.arange(len(images), device=images.device)
    classes = positions.new_empty(0, CLASS_COLUMNS)
    store = Store(images.new_empty(0), classes, 0, image_shape(images), Decoder())
    chosen = positions if index is None else index
    return batch(store, chosen, (images, positions), augment, draws, dtype, index is not None)[0]


def apply_policy(images: Tensor, transforms: Tensor, augment: Augment) -> Tensor:
    """Give each uint8 RGB image its row of `transforms`, then normalise it as `augment` says."""
    return _library.policy(images, transforms, *augment.scale_and_bias(images.shape[1]))


def _as_channels_first(images: Any) -> Tensor:
    return as_images(images, "NCHW")


def check_new(
    new: Any, store: Store, accept: Callable[[Any], Tensor], noun: str, empty_type: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A user's pair of new images or tensors and their labels, or an empty pair for None."""
    if new is None:
        return store.arena.new_empty(0, *store.shape, dtype=empty_type), store.classes.new_empty(0)
    if not isinstance(new, tuple | list) or len(new) != 2:
        raise TypeError(f"new must be a pair: new=({noun}, labels).")
    values, labels = accept(new[0]), as_integers(new[1], "labels")
    if image_shape(values) != tuple(store.shape):
        raise ValueError(
            f"The new {noun} have the shape {image_shape(values)}, but the exemplars have "
            f"{tuple(store.shape)}. Resize them to match."
        )
    if len(labels) != len(values):
        raise ValueError(
            f"There are {len(values)} new {noun} but {len(labels)} labels. Give one each."
        )
    return values, labels.to(store.arena.device)

"""What the batch op does to each image, and the random numbers for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdmer.ops._checks import MAX_SIDE, check_integer, check_number


@dataclass(frozen=True, eq=False)
class Draws:
    """One row of random numbers per image. A field that is None changes nothing."""

    crops: Tensor | None = None  # int32 (N, 5): the source box's top, left, height, width; flip
    brightness: Tensor | None = None  # float32 (N,) factors

    def __getitem__(self, rows: slice | Tensor) -> "Draws":
        return Draws(*(None if x is None else x[rows] for x in (self.crops, self.brightness)))

    def to(self, device: torch.device | str) -> "Draws":
        return Draws(*(None if x is None else x.to(device) for x in (self.crops, self.brightness)))


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Pad with black and crop, mirror, scale the brightness, normalise. Each is off by default.

    `mean` and `std` refer to pixels from 0 to 1, and give one value or one per channel.
    """

    pad: int = 0
    flip: bool = False
    brightness: float = 0.0
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.flip not in (False, True):
            raise TypeError(f"flip must be True or False, not {self.flip!r}.")
        for name, value in (
            ("pad", check_integer(self.pad, "pad", 0, MAX_SIDE)),
            ("brightness", check_number(self.brightness, "brightness", 0, 1)),
            ("mean", _channel_values(self.mean, "mean")),
            ("std", _channel_values(self.std, "std")),
        ):
            object.__setattr__(self, name, value)
        if self.std is not None and min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}.")

    @property
    def is_random(self) -> bool:
        return bool(self.pad or self.flip or self.brightness)

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None

    def draw(self, count: int, size: Sequence[int], generator: torch.Generator) -> Draws:
        """The numbers for `count` images of `size` (height, width), on the generator's device."""
        device = generator.device
        crops = brightness = None
        if self.pad or self.flip:
            crops = torch.tensor([0, 0, *size, 0], dtype=torch.int32, device=device).repeat(
                count, 1
            )
            crops[:, :2].random_(-self.pad, self.pad + 1, generator=generator)
            crops[:, 4].random_(1 + self.flip, generator=generator)
        if self.brightness:
            brightness = torch.empty(count, dtype=torch.float32, device=device)
            brightness.uniform_(1 - self.brightness, 1 + self.brightness, generator=generator)
        return Draws(crops, brightness)

    def _scale_and_bias(self, channels: int) -> tuple[list[float], list[float]]:
        """The map from a pixel to its float output."""
        mean = _per_channel(self.mean or (0.0,), "mean", channels)
        std = _per_channel(self.std or (1.0,), "std", channels)
        return [1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)]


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

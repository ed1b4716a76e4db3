"""`--codec auto`: the best known use of a budget. See docs/reference/auto.md."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tdmer.codecs import Raw, SparseTucker, at_ratio
from tdmer.experiment._settings import Budget, Settings

Sample = Callable[[], Tensor]  # reads some of the next task's uint8 images

AUTO_CODEC = SparseTucker.name
QUALITY = 25.0  # a ratio of about 16 on CIFAR-100
_CHOICES = {"raw_fraction": 0.0, "adaptive_share": 0.0, "decoded_share": 0.5, "herd_coded": True}


def needed_ratio(class_sizes: Sequence[int], image_bytes: int, budget: Budget | None) -> float:
    """The compression ratio at which the budget would hold every image."""
    if budget is None:
        return 0
    return max(class_sizes) * image_bytes / max(1, budget.class_bytes(len(class_sizes)))


def left_to_auto(settings: Settings) -> list[str]:
    """The settings that auto may choose. A run records them, in this order."""
    names = ("ratio", "quality", "max_error", *_CHOICES)
    return ["codec", *(name for name in names if getattr(settings, name) is None)]


def choose_automatically(settings: Settings, needed_ratio: float, sample: Sample) -> Settings:
    """The settings, with auto's choice for each value that the user did not give."""
    names = left_to_auto(settings)
    choices: dict[str, Any] = {"codec": AUTO_CODEC, **_CHOICES}
    if settings.ratio is None and settings.quality is None:
        if quality := _quality(settings, needed_ratio, sample):
            choices["quality"] = quality
        else:
            choices = {"codec": Raw.name}
    return replace(settings, left_to_auto=names, **{x: choices[x] for x in names if x in choices})


def _quality(settings: Settings, needed_ratio: float, sample: Sample) -> float | None:
    """QUALITY, or a higher one if that would leave bytes unused. None if raw images are better."""
    if needed_ratio <= 1:
        return QUALITY if settings.decoded_share else None
    images = sample()
    usual_ratio, lowest_ratio = (
        images.numel() / SparseTucker(quality)._encode(images).nbytes for quality in (QUALITY, 100)
    )
    if usual_ratio <= 1:
        return None
    if needed_ratio >= usual_ratio:
        return QUALITY
    if needed_ratio <= lowest_ratio:
        return 100.0
    return at_ratio(SparseTucker(), images, needed_ratio).quality

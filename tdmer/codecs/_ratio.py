"""The setting of a codec that reaches a compression ratio."""

import functools
import warnings
from bisect import bisect_left
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from tdmer.codecs._base import Codec
from tdmer.ops import image_shape

C = TypeVar("C", bound=Codec)

_SAMPLE_IMAGES, _SAMPLE_VALUES = 1000, 1 << 24
_REACH = 1.1  # missing by a larger factor warns, or raises if the ratio is out of range


def sample_positions(count: int, image_values: int) -> Tensor:
    """Evenly spaced positions of enough images to estimate the mean code size."""
    size = min(count, _SAMPLE_IMAGES, max(1, _SAMPLE_VALUES // image_values))
    return torch.arange(size) * count // size


def at_ratio(codec: C, images: Tensor, ratio: float) -> C:
    """Return `codec` with the setting whose compression ratio on `images` is nearest `ratio`."""
    shape = image_shape(images)
    dial = codec._dial(shape)
    if dial is None:
        raise ValueError(f"the {codec.name} codec has no rank or quality for a ratio to choose")
    values = dial.values()
    notches = range(len(values))

    def turned(notch: int) -> C:
        return replace(codec, **{dial.parameter: values[notch]})

    @functools.cache
    def reached(notch: int) -> float:
        if size := turned(notch)._code_bytes(shape):
            return codec._raw_bytes(shape) / size
        return images.numel() / turned(notch)._encode(images).nbytes

    first = bisect_left(notches, True, key=lambda notch: reached(notch) <= ratio)
    best = min(notches[max(0, first - 1) : first + 1], key=lambda x: abs(reached(x) / ratio - 1))
    if 1 / _REACH <= reached(best) / ratio <= _REACH:
        return turned(best)
    if first in (0, len(notches)):
        raise ValueError(
            f"on these images {codec.name} reaches ratios from {reached(notches[-1]):.3g} "
            f"to {reached(0):.3g}, not {ratio:g}"
        )
    warnings.warn(
        f"{codec.name} comes no nearer to a ratio of {ratio:g} than {reached(best):.3g}",
        stacklevel=2,
    )
    return turned(best)

"""Every codec on the same images."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tdmer.codecs import image_codecs
from tdmer.ops import ImageShape
from tdmer.tools._choice import CODEC_REFUSALS
from tdmer.tools._curves import Point, trace

# With these two, all the codecs take about a minute on one core, up to a side of 224.
SECONDS_A_CODEC = 25
_SAMPLE_SIDES, _MOST_IMAGES = 1024, 32


class Comparison(NamedTuple):
    curves: dict[str, list[Point]]
    skipped: dict[str, str]  # why each codec that cannot run does not


def default_sample_size(shape: ImageShape) -> int:
    return min(max(_SAMPLE_SIDES // max(shape[1:]), 1), _MOST_IMAGES)


def compare_codecs(
    images: Tensor, seconds: float = math.inf, advance: Callable[[int], None] = lambda _: None
) -> Comparison:
    """Trace each codec on uint8 (N, C, H, W) images, in `seconds` each. `advance` counts them."""
    comparison = Comparison({}, {})
    for name, codec_type in image_codecs().items():
        try:
            comparison.curves[name] = trace(codec_type(), images, seconds=seconds)
        except CODEC_REFUSALS as error:
            comparison.skipped[name] = str(error)
        advance(1)
    return comparison

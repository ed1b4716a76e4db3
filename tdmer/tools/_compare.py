"""Every codec on the same images."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tdmer.codecs._registry import CODECS
from tdmer.tools._choice import CODEC_REFUSALS
from tdmer.tools._curves import Point, trace


class Comparison(NamedTuple):
    curves: dict[str, list[Point]]
    skipped: dict[str, str]  # why each codec that cannot run does not


def compare_codecs(images: Tensor, advance: Callable[[int], None] = lambda _: None) -> Comparison:
    """Trace each registered codec on uint8 (N, C, H, W) images. `advance` counts the codecs."""
    comparison = Comparison({}, {})
    for name, codec_type in CODECS.items():
        try:
            comparison.curves[name] = trace(codec_type(), images)
        except CODEC_REFUSALS as error:
            comparison.skipped[name] = str(error)
        advance(1)
    return comparison

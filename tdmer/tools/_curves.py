"""Codecs' bytes, quality and decoding speed along their dials, on one set of images."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from tdmer.codecs import Codec, Codes
from tdmer.ops._layout import ImageShape, image_shape
from tdmer.tools._quality import mean_psnr, squared_errors

COMMON_PSNRS = (30.0, 35.0, 40.0)
USEFUL_PSNRS = (24.0, 46.0)  # settings are sought within these
POINTS = 8
_SAMPLE_VALUES, _FEWEST_IMAGES, _MOST_IMAGES = 6 * 3 * 224**2, 1, 64
_TIMINGS = 3


class Point(NamedTuple):
    codec: Codec
    setting: str  # such as "rank 12"; empty for a codec without a dial
    nbytes: float  # for each image
    psnr: float | None  # None if every image is exact
    speed: float  # images decoded a second


def default_sample_size(shape: ImageShape) -> int:
    """As many images as all the codecs can be measured on in about a minute."""
    return min(max(_SAMPLE_VALUES // math.prod(shape), _FEWEST_IMAGES), _MOST_IMAGES)


def measure(codec: Codec, images: Tensor) -> Point:
    """One setting, on uint8 (N, C, H, W) images. The speed is that of decoding them all at once."""
    shape = image_shape(images)
    codec._code_bytes(shape)  # refuses a shape that the codec cannot store
    codes = Codes(codec, shape, codec._encode(images), None)
    psnr = mean_psnr(squared_errors(images, codes.decode()), shape)
    seconds = min(_decoding_time(codes) for _ in range(_TIMINGS))
    dial = codec._dial(shape)
    setting = "" if dial is None else f"{dial.parameter} {getattr(codec, dial.parameter):g}"
    return Point(codec, setting, codes.nbytes / len(images), psnr, len(images) / seconds)


def trace(codec: Codec, images: Tensor, points: int = POINTS) -> list[Point]:
    """Up to `points` settings in the dial's order: its ends, then the widest gaps' middles.

    Codes of a fixed size stop at the size of the raw image.
    """
    shape = image_shape(images)
    dial = codec._dial(shape)
    if dial is None:
        return [measure(codec, images)]

    def turned(notch: int) -> Codec:
        return replace(codec, **{dial.parameter: round(dial.lowest + notch * dial.step, 6)})

    notches = range(round((dial.highest - dial.lowest) / dial.step) + 1)
    fitting = bisect_right(
        notches, math.prod(shape), key=lambda notch: turned(notch)._code_bytes(shape) or 0
    )
    found = {notch: measure(turned(notch), images) for notch in {0, max(fitting - 1, 0)}}
    while len(found) < points:
        gaps = [(_gap(found[a], found[b]), a, b) for a, b in pairwise(sorted(found)) if b - a > 1]
        width, low, high = max(gaps, default=(0, 0, 0))
        if width <= 0:
            break
        found[(low + high) // 2] = measure(turned((low + high) // 2), images)
    return [found[notch] for notch in sorted(found)]


def bytes_at_psnr(curve: Sequence[Point], psnr: float) -> float | None:
    """Bytes an image, with their logarithm linear between points. None outside the curve.

    A point that another beats in both bytes and PSNR is passed over, and so is an exact one.
    """
    front: list[tuple[float, float]] = []
    for nbytes, quality in sorted((x.nbytes, x.psnr) for x in curve if x.psnr is not None):
        if quality == psnr and not front:
            return nbytes
        if not front or quality > front[-1][1]:
            front.append((nbytes, quality))
    for (fewer, lower), (more, higher) in pairwise(front):
        if lower <= psnr <= higher:
            return fewer * (more / fewer) ** ((psnr - lower) / (higher - lower))
    return None


def nearest_point(curve: Sequence[Point], psnr: float) -> Point:
    return min(curve, key=lambda point: math.inf if point.psnr is None else abs(point.psnr - psnr))


def _gap(first: Point, second: Point) -> float:
    """The useful decibels between two points. They count double around a common PSNR."""
    low, high = (math.inf if point.psnr is None else point.psnr for point in (first, second))
    width = min(high, USEFUL_PSNRS[1]) - max(low, USEFUL_PSNRS[0])
    return width * (1 + any(low < psnr < high for psnr in COMMON_PSNRS))


def _decoding_time(codes: Codes) -> float:
    start = time.perf_counter()
    codes.decode()[-1, -1, -1, -1].item()  # waits for a GPU
    return time.perf_counter() - start

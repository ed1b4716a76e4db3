"""Codecs' bytes, quality and decoding speed along their dials, on one set of images."""

import math
import time
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from tdmer.codecs import Codec, Codes, Packed
from tdmer.ops import image_shape
from tdmer.tools._quality import mean_psnr, squared_errors

COMMON_PSNRS = (30.0, 35.0, 40.0)
USEFUL_PSNRS = (26.0, 42.0)  # settings are sought within these
POINTS = 8
_TIMINGS = 3


class Point(NamedTuple):
    codec: Codec
    setting: str  # such as "rank 12"; empty for a codec without a dial
    nbytes: float  # for each image
    psnr: float | None  # None if every image is exact
    speed: float  # images decoded a second


def measure(codec: Codec, images: Tensor, deadline: float = math.inf) -> Point:
    """One setting, on uint8 (N, C, H, W) images. The speed is that of decoding them all at once.

    TimeoutError if the first image shows that encoding would last past `time.monotonic()`'s
    `deadline`.
    """
    shape = image_shape(images)
    codec._code_bytes(shape)  # refuses a shape that the codec cannot store
    start = time.monotonic()
    first = codec._encode(images[:1])
    if len(images) > 1 and start + len(images) * (time.monotonic() - start) > deadline:
        raise TimeoutError
    codes = Codes(codec, shape, Packed.cat([first, codec._encode(images[1:])]), None)
    psnr = mean_psnr(squared_errors(images, codes.decode()), shape)
    seconds = min(_decoding_time(codes) for _ in range(_TIMINGS))
    dial = codec._dial(shape)
    setting = "" if dial is None else f"{dial.parameter} {getattr(codec, dial.parameter):g}"
    return Point(codec, setting, codes.nbytes / len(images), psnr, len(images) / seconds)


def trace(
    codec: Codec, images: Tensor, points: int = POINTS, seconds: float = math.inf
) -> list[Point]:
    """Up to `points` settings in the dial's order, found by halving the widest gap in PSNR.

    After the first, a setting that would end later than `seconds` is left out, with a warning.
    """
    settings, deadline = _settings(codec, images), time.monotonic() + seconds
    found: dict[int, Point] = {}
    psnrs = {-1: -math.inf, len(settings): math.inf}  # the ends are often slow and of no use
    too_slow: set[int] = set()
    while len(found) < points and (place := _next_place(psnrs, too_slow)) is not None:
        try:
            found[place] = point = measure(settings[place], images, deadline if found else math.inf)
        except TimeoutError:
            too_slow.add(place)
        else:
            psnrs[place] = math.inf if point.psnr is None else point.psnr
    if too_slow:
        warnings.warn(
            f"{codec.name} encodes slowly, so its curve lacks some settings; "
            f"--images {len(images)} lifts the time limit",
            stacklevel=2,
        )
    return [found[place] for place in sorted(found)]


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


def _settings(codec: Codec, images: Tensor) -> list[Codec]:
    """The dial's notches. Codes of a fixed size stop at that of the raw image."""
    shape = image_shape(images)
    dial = codec._dial(shape)
    if dial is None:
        return [codec]
    settings = [replace(codec, **{dial.parameter: value}) for value in dial.values()]
    fitting = bisect_right(settings, math.prod(shape), key=lambda x: x._code_bytes(shape) or 0)
    return settings[: max(fitting, 1)]


def _next_place(psnrs: dict[int, float], too_slow: set[int]) -> int | None:
    """The middle of the widest gap, or the dial's top once that is within a quarter of its length.

    `psnrs` also has a place beyond each end. A gap around a common PSNR counts double, and comes
    first while it is open at one end.
    """
    length, choices = max(psnrs), []
    for (first, low), (last, high) in pairwise(sorted(psnrs.items())):
        near_top = last == length and last - first - 1 <= length // 4
        place = last - 1 if near_top else (first + last) // 2
        width = min(high, USEFUL_PSNRS[1]) - max(low, USEFUL_PSNRS[0])
        common = any(low < psnr < high for psnr in COMMON_PSNRS)
        if first < place < last and place not in too_slow and width > 0:
            choices.append((common and (first < 0 or last == length), width * (1 + common), place))
    return max(choices)[-1] if choices else None


def _decoding_time(codes: Codes) -> float:
    start = time.perf_counter()
    codes.decode()[-1, -1, -1, -1].item()  # waits for a GPU
    return time.perf_counter() - start

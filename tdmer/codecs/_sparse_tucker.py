"""The codec in which all images share the factors, and only a sparse core is stored."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._packed import Packed
from tdmer.ops import (
    MAX_INVERSE_STEP,
    VERSION,
    Decoder,
    ImageShape,
    check_number,
    decode_sparse,
    encode_sparse,
    is_better_on_host,
    round_trip_sparse,
    upload,
)

# 65,536 over the step, at qualities 0, 10, ... 100. Stored streams depend on these.
_INVERSE_STEPS = (683, 917, 1232, 1656, 2225, 2990, 4018, 5399, 7255, 9750, 13107)
# Of the step, by level. With thirds, a coarse bin's edges are edges of the finer bins too.
_DIVISORS = (1, 3, 9)
_USUAL_QUALITY = 50.0
_VERIFIED_VALUES = 1 << 24
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however few they are


@dataclass(frozen=True)
class SparseTucker(Codec):
    """A codec that stores each tile of an image as a sparse, entropy-coded Tucker core.

    All images share fixed cosine factors, which are not stored. Codes vary in size.

    Args:
        quality: The quality of every code, as a number from 0 to 100. The default is 50. On photos,
            this range gives a PSNR of about 25 to 45 dB.
        min_quality: A number from 0 to 100, to give instead of `quality`. A `ReplayMemory` then
            stores finer codes while it has room, and makes them coarser, down to this quality,
            before it drops an exemplar. `compress` encodes at this quality.
    """

    name: ClassVar[str] = "sparse-tucker"
    _table_version: ClassVar[int] = VERSION
    pools_bytes: ClassVar[bool] = True
    _optional_parameters: ClassVar[tuple[str, ...]] = ("min_quality",)

    quality: float | None = None
    min_quality: float | None = None

    def __post_init__(self) -> None:
        if self.is_graded and self.quality is not None:
            raise ValueError("quality is fixed, and min_quality lets it vary; give only one.")
        name = "min_quality" if self.is_graded else "quality"
        value = _USUAL_QUALITY if getattr(self, name) is None else getattr(self, name)
        object.__setattr__(self, name, check_number(value, name, 0, 100))

    def __repr__(self) -> str:
        name = "min_quality" if self.is_graded else "quality"
        return f"{type(self).__name__}({name}={getattr(self, name)})"

    @property
    def is_graded(self) -> bool:
        return self.min_quality is not None

    @property
    def level_count(self) -> int:
        finest = MAX_INVERSE_STEP // self._inverse_step
        return bisect.bisect(_DIVISORS, finest) if self.is_graded else 1

    @property
    def _inverse_step(self) -> int:
        """That of level 0."""
        return _inverse_step_at(self.quality or self.min_quality or 0)

    def with_level_mix(self, weights: Sequence[float], phase: float = 0.5) -> Codec:
        if not self.is_graded:
            return self
        return _Mixture(None, self.min_quality, tuple(map(float, weights)), phase)

    def levels_of(self, codes: Packed) -> np.ndarray:
        if not self.is_graded:
            return super().levels_of(codes)
        assert codes.ends is not None
        # In NumPy, since a stream asks about a few codes at a time, and torch's calls cost more.
        ends = codes.ends.cpu().numpy()
        starts = np.concatenate([[0], ends])[:-1]
        divisors = codes.data[torch.from_numpy(starts[starts < ends])].cpu().numpy()
        known = _DIVISORS[: self.level_count]
        if len(divisors) < len(ends) or not {*divisors.tolist()}.issubset(known):
            raise ValueError(
                "Some SparseTucker codes are damaged, and name no level. "
                "Restore them from a copy, or compress the images again."
            )
        return np.searchsorted(_DIVISORS, divisors)

    def fixed_code_bytes(self, shape: ImageShape) -> None:
        return None

    def encode_packed(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        if is_better_on_host(images.device, "sparse_encode"):
            return self.encode_packed(images.cpu()).to(images.device)
        levels = self._levels_for(len(images))
        if (levels == (level := levels.max(initial=0))).all():
            return self._encode_with(_DIVISORS[level], images)
        groups = list(_by_level(levels, images.device))
        codes = Packed.cat([self._encode_with(divisor, images[rows]) for divisor, rows in groups])
        return codes.take(torch.cat([x for _, x in groups]).argsort())

    def decode_packed(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        if is_better_on_host(codes.device, "sparse_decode"):
            chosen = codes if index is None else codes.take(index)
            return self.decode_packed(chosen.to("cpu"), shape, None).to(codes.device)
        starts, stops = codes.spans(index)
        if not self.is_graded:
            return decode_sparse(codes.data, starts, stops, shape, self._inverse_step)
        levels = self.levels_of(codes)[slice(None) if index is None else index.cpu().numpy()]
        images = codes.data.new_empty(len(levels), *shape)
        for divisor, rows in _by_level(levels, codes.device):
            spans = codes.data, starts[rows] + 1, stops[rows]
            images[rows] = decode_sparse(*spans, shape, self._inverse_step * divisor)
        return images

    def through_codes(self, images: Tensor, boxes: Tensor | None = None) -> Tensor:
        if images.is_cpu or is_better_on_host(images.device, "sparse_encode", "sparse_decode"):
            return super().through_codes(images)
        levels = self._levels_for(len(images))
        if (levels == (level := levels.max(initial=0))).all():
            return round_trip_sparse(images, self._inverse_step * _DIVISORS[level])
        decoded = images.new_empty(images.shape)
        for divisor, rows in _by_level(levels, images.device):
            decoded[rows] = round_trip_sparse(images[rows], self._inverse_step * divisor)
        return decoded

    def verify_packed(self, codes: Packed, shape: ImageShape) -> None:
        step = max(1, _VERIFIED_VALUES // math.prod(shape))
        for start in range(0, len(codes), step):
            self.decode_packed(codes.narrow(start, min(start + step, len(codes))), shape, None)

    def dial_for(self, shape: ImageShape) -> Dial:
        return Dial("min_quality" if self.is_graded else "quality", 0, 100, 0.1)

    def batch_decoder(self) -> Decoder:
        return Decoder(inverse_step=self._inverse_step, graded=self.is_graded)

    def _levels_for(self, count: int) -> np.ndarray:
        """The level at which to encode each of this many images."""
        return np.zeros(count, dtype=np.int64)

    def _encode_with(self, divisor: int, images: Tensor) -> Packed:
        """A graded code is the divisor of its step, as one byte, and then a plain code."""
        data, sizes = encode_sparse(images, self._inverse_step * divisor)
        if not self.is_graded:
            return Packed.of_sizes(data, sizes)
        codes = Packed.of_sizes(data.new_full([len(data) + len(sizes)], divisor), sizes + 1)
        is_plain = torch.ones_like(codes.data, dtype=torch.bool)
        codes.data.masked_scatter_(is_plain.index_fill_(0, codes.spans()[0], False), data)
        return codes


GRADED_CODEC = SparseTucker(min_quality=25)  # the default of a memory and of a run


@dataclass(frozen=True)
class _Mixture(SparseTucker):
    """Encodes each batch at several levels, in proportion to their `weights`."""

    weights: tuple[float, ...] = (1.0,)
    phase: float = 0.5

    def _levels_for(self, count: int) -> np.ndarray:
        edges = np.cumsum(self.weights)
        places = (self.phase + _GOLDEN * np.arange(count)) % 1
        return np.searchsorted(edges / edges[-1], places, side="right")


@functools.cache
def _inverse_step_at(quality: float) -> int:
    """Interpolated exactly, so that it is the same integer on every machine."""
    knot = min(math.floor(quality) // 10, len(_INVERSE_STEPS) - 2)
    low, high = _INVERSE_STEPS[knot : knot + 2]
    return low + math.floor((high - low) * (Fraction(quality) / 10 - knot))


def _by_level(levels: np.ndarray, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    """The divisor of each level that occurs, and its rows. It does not wait for the device."""
    for level in np.unique(levels).tolist():
        yield _DIVISORS[level], upload(torch.from_numpy(np.flatnonzero(levels == level)), device)

"""The codec in which all images share the factors, and only a sparse core is stored."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import torch
from torch import Tensor

from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._packed import Packed
from tdmer.ops import (
    VERSION,
    Decoder,
    ImageShape,
    check_number,
    decode_sparse,
    encode_sparse,
    is_better_on_host,
    round_trip_sparse,
)

# 65,536 over the step, at qualities 0, 10, ... 100. Stored streams depend on these.
_INVERSE_STEPS = (683, 917, 1232, 1656, 2225, 2990, 4018, 5399, 7255, 9750, 13107)
_VERIFIED_VALUES = 1 << 24


@dataclass(frozen=True)
class SparseTucker(Codec):
    """A codec that stores each tile of an image as a sparse, entropy-coded Tucker core.

    All images share fixed cosine factors, which are not stored. Codes vary in size.

    Args:
        quality: A number from 0 to 100, by default 50. On photos, this range gives a PSNR of about
            25 to 45 dB.
    """

    name: ClassVar[str] = "sparse-tucker"
    _table_version: ClassVar[int] = VERSION

    quality: float = 50.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", check_number(self.quality, "quality", 0, 100))

    @property
    def _inverse_step(self) -> int:
        """Interpolated exactly, so that it is the same integer on every machine."""
        knot = min(math.floor(self.quality) // 10, len(_INVERSE_STEPS) - 2)
        low, high = _INVERSE_STEPS[knot : knot + 2]
        return low + math.floor((high - low) * (Fraction(self.quality) / 10 - knot))

    def _code_bytes(self, shape: ImageShape) -> None:
        return None

    def _encode(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        if is_better_on_host(images.device, "sparse_encode"):
            return self._encode(images.cpu()).to(images.device)
        return Packed.of_sizes(*encode_sparse(images, self._inverse_step))

    def _decode(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        if is_better_on_host(codes.device, "sparse_decode"):
            chosen = codes if index is None else codes.take(index)
            return self._decode(chosen.to("cpu"), shape, None).to(codes.device)
        return decode_sparse(codes.data, *codes.spans(index), shape, self._inverse_step)

    def _round_trip(self, images: Tensor, boxes: Tensor | None = None) -> Tensor:
        if images.is_cpu or is_better_on_host(images.device, "sparse_encode", "sparse_decode"):
            return super()._round_trip(images)
        return round_trip_sparse(images, self._inverse_step)

    def _verify(self, codes: Packed, shape: ImageShape) -> None:
        step = max(1, _VERIFIED_VALUES // math.prod(shape))
        for index in torch.arange(len(codes), device=codes.device).split(step):
            self._decode(codes, shape, index)

    def _dial(self, shape: ImageShape) -> Dial:
        return Dial("quality", 0, 100, 0.1)

    def _decoder(self) -> Decoder:
        return Decoder(inverse_step=self._inverse_step)

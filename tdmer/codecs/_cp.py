"""The codec that keeps each image's 8-bit CP factors."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._packed import Packed
from tdmer.ops import _cp, _library
from tdmer.ops._checks import MAX_RANK, check_rank, check_sweeps
from tdmer.ops._layout import Decoder, ImageShape


@dataclass(frozen=True)
class CP(Codec):
    """A sum of `rank` outer products, quantised to 8 bits: (C + H + W + 2)·rank bytes an image.

    `sweeps` is the number of ALS sweeps; None takes the default of `tdmer.cp_als`.
    """

    name: ClassVar[str] = "cp"

    rank: int = 12
    sweeps: int | None = None

    def __post_init__(self) -> None:
        # Stored as plain ints, so that NumPy integers can be written to JSON.
        object.__setattr__(self, "rank", check_rank(self.rank))
        if self.sweeps is not None:
            object.__setattr__(self, "sweeps", check_sweeps(self.sweeps))

    def _code_bytes(self, shape: ImageShape) -> int:
        return _cp.code_bytes(shape, self.rank)

    def _encode(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        return self._encode_and_measure(images)[0]

    def _encode_and_measure(
        self, images: Tensor, boxes: Tensor | None = None
    ) -> tuple[Packed, Tensor]:
        rows, errors = _cp.encode(images, self.rank, self.sweeps)
        return Packed(rows), errors

    def _decode(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        return _library.reconstruct(codes.data, shape, index)

    def _dial(self, shape: ImageShape) -> Dial:
        return Dial("rank", 1, MAX_RANK)

    def _decoder(self) -> Decoder:
        return Decoder(rank=self.rank)

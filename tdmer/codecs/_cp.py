"""The codec that keeps each image's 8-bit CP factors."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._packed import Packed
from tdmer.ops import (
    MAX_RANK,
    Decoder,
    ImageShape,
    check_rank,
    check_sweeps,
    code_bytes,
    decode_cp,
    encode_cp,
)


@dataclass(frozen=True)
class CP(Codec):
    """A sum of `rank` outer products, quantised to 8 bits: (C + H + W + 2)·rank bytes an image.

    `sweeps` is the number of ALS sweeps; None takes the default of `tdmer.cp_als`.
    """

    name: ClassVar[str] = "cp"
    _decodes_on_device: ClassVar[bool] = True
    _usual_max_error: ClassVar[float] = 0.07  # the paper's τ, too strict for a coarse codec

    rank: int = 12
    sweeps: int | None = None

    def __post_init__(self) -> None:
        # Stored as plain ints, so that NumPy integers can be written to JSON.
        object.__setattr__(self, "rank", check_rank(self.rank))
        if self.sweeps is not None:
            object.__setattr__(self, "sweeps", check_sweeps(self.sweeps))

    def _code_bytes(self, shape: ImageShape) -> int:
        return code_bytes(shape, self.rank)

    def _encode(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        return self._encode_and_measure(images)[0]

    def _encode_and_measure(
        self, images: Tensor, boxes: Tensor | None = None
    ) -> tuple[Packed, Tensor]:
        rows, errors = encode_cp(images, self.rank, self.sweeps)
        return Packed(rows), errors

    def _decode(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        return decode_cp(codes.data, shape, index)

    def _dial(self, shape: ImageShape) -> Dial:
        return Dial("rank", 1, MAX_RANK)

    def _decoder(self) -> Decoder:
        return Decoder(rank=self.rank)

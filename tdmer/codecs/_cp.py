"""The codec that keeps each image's 8-bit CP factors."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tdmer.codecs._base import Codec
from tdmer.ops import _cp
from tdmer.ops._checks import check_rank, check_sweeps
from tdmer.ops._layout import ImageShape


@dataclass(frozen=True)
class CP(Codec):
    """A sum of `rank` outer products, quantised to 8 bits: (C + H + W + 2)·rank bytes an image.

    `sweeps` is the number of ALS sweeps; None takes the default of `tdmer.cp_als`.
    """

    name: ClassVar[str] = "cp"
    lossless: ClassVar[bool] = False

    rank: int = 12
    sweeps: int | None = None

    def __post_init__(self) -> None:
        # Stored as plain ints, so that NumPy integers can be written to JSON.
        object.__setattr__(self, "rank", check_rank(self.rank))
        if self.sweeps is not None:
            object.__setattr__(self, "sweeps", check_sweeps(self.sweeps))

    def _code_bytes(self, shape: ImageShape) -> int:
        return _cp.code_bytes(shape, self.rank)

    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return _cp.encode(images, self.rank, self.sweeps)

    def _decode(self, data: Tensor, shape: ImageShape, index: Tensor | None) -> Tensor:
        return _cp.decode(data, shape, self.rank, index)

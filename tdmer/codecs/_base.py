"""What the rest of the package needs from a codec."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tdmer.ops._layout import ImageShape


@dataclass(frozen=True)
class Codec(ABC):
    """A way to store images. Its dataclass fields are its parameters, and go into files."""

    name: ClassVar[str]
    lossless: ClassVar[bool]
    # Names the constants in the source that decoding depends on. Files record it.
    _table_version: ClassVar[int] = 0

    @abstractmethod
    def _code_bytes(self, shape: ImageShape) -> int:
        """The size of one image's code, with all that decoding needs."""

    @abstractmethod
    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (N, C, H, W) to fresh uint8 (N, code bytes) and float32 (N,) relative errors."""

    @abstractmethod
    def _decode(self, data: Tensor, shape: ImageShape, index: Tensor | None) -> Tensor:
        """The rows `index` of `data`, or all of them, as fresh uint8 (N, C, H, W)."""


def check_codec(codec: Any) -> Codec:
    if not isinstance(codec, Codec):
        raise TypeError(
            f"codec must be a codec object, not {codec!r}. Pass tdmer.CP(rank=12) or tdmer.Raw()."
        )
    return codec

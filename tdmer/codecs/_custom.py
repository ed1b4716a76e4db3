"""The base of codecs that users write, which turns two plain methods into what tdmer needs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._packed import Packed
from tdmer.codecs._slices import decode_in_slices
from tdmer.ops import ImageShape, check_integer, image_shape


@dataclass(frozen=True)
class CustomCodec(Codec):
    """The base class for your own codec.

    Write a subclass with `encode` and `decode`, and decorate it with
    `@tdmer.register_codec("NAME")`. Annotated class attributes become the codec's parameters, and
    are saved in files. If all codes have the same size, override `code_bytes` too.

    Attributes:
        dial: A `Dial` that names the parameter to adjust when a compression ratio is requested.
            With the default, None, a ratio cannot be requested.
    """

    dial: ClassVar[Dial | None] = None  # the parameter that a ratio chooses
    _is_registered: ClassVar[bool] = False
    _encodes_on_host: ClassVar[bool] = True

    def __new__(cls, *_values: Any, **_named: Any) -> Self:
        # A subclass needs its own name, or the wrong codec would read its files.
        if not vars(cls).get("_is_registered"):
            raise TypeError(
                f'{cls.__name__} has no name yet. Put @tdmer.register_codec("NAME") above it.'
            )
        return super().__new__(cls)

    @abstractmethod
    def encode(self, image: NDArray[np.uint8]) -> bytes:
        """Compress one image. A subclass must implement this method.

        Args:
            image: A uint8 NumPy array of shape (C, H, W). It is a copy, which you may change.

        Returns:
            The image's code, as bytes.
        """

    @abstractmethod
    def decode(self, code: bytes, shape: ImageShape) -> ArrayLike:
        """Restore one image. A subclass must implement this method.

        Args:
            code: The bytes that `encode` returned.
            shape: The image's shape (C, H, W), as a tuple of integers.

        Returns:
            A uint8 array of shape `shape`.
        """

    def code_bytes(self, shape: ImageShape) -> int | None:
        """Report the size of a code. Override this method if all codes have the same size.

        Args:
            shape: The images' shape (C, H, W), as a tuple of integers.

        Returns:
            The number of bytes in every code, or None if codes vary in size. The base class returns
            None.

        Raises:
            ValueError: An override should raise this for a shape that the codec cannot store.
        """
        return None

    def _code_bytes(self, shape: ImageShape) -> int | None:
        size = self.code_bytes(shape)
        return None if size is None else check_integer(size, f"{self.name}'s code_bytes", 1)

    def _dial(self, shape: ImageShape) -> Dial | None:
        return self.dial

    def _encode(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        size = self._code_bytes(image_shape(images))
        codes = [self._encode_checked(image.copy(), size) for image in images.cpu().numpy()]
        packed = Packed.of_bytes(codes, images.device)
        return packed if size is None else Packed(packed.data.view(len(codes), size))

    def _encode_checked(self, image: NDArray[np.uint8], size: int | None) -> bytes:
        code = self.encode(image)
        if not isinstance(code, bytes | bytearray):
            raise ValueError(f"{self.name}'s encode must return bytes, not {type(code).__name__}.")
        if size not in (None, len(code)):
            raise ValueError(
                f"{self.name}'s encode returned {len(code)} bytes, but its code_bytes says {size}."
            )
        return code

    def _decode(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        def decode_all(some: Packed) -> Tensor:
            images = np.stack([self._decode_checked(code, shape) for code in some.as_bytes()])
            return torch.from_numpy(images).to(some.device)

        return decode_in_slices(codes, shape, index, decode_all)

    def _decode_checked(self, code: bytes, shape: ImageShape) -> NDArray[np.uint8]:
        image = np.asarray(self.decode(code, shape))
        if image.dtype != np.uint8 or image.shape != tuple(shape):
            raise ValueError(
                f"{self.name}'s decode must return uint8 of shape {tuple(shape)}, "
                f"not {image.dtype} of shape {image.shape}."
            )
        return image

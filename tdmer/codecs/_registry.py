"""Codecs by the name that files and settings use, and the base of those that users write."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from inspect import isabstract
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tdmer.codecs._avif import AVIF
from tdmer.codecs._base import Codec, Dial
from tdmer.codecs._cim import CIM
from tdmer.codecs._cim_cam import CIMCam, CIMLearnt
from tdmer.codecs._cp import CP
from tdmer.codecs._downsample import Downsample
from tdmer.codecs._float_cp import FloatCP
from tdmer.codecs._jpeg import JPEG
from tdmer.codecs._packed import Packed, decode_in_slices
from tdmer.codecs._patches import Patches
from tdmer.codecs._raw import Raw
from tdmer.codecs._sparse_tucker import SparseTucker
from tdmer.codecs._tensor_ring import TensorRing
from tdmer.codecs._tensor_train import TensorTrain
from tdmer.codecs._tucker import Tucker
from tdmer.codecs._webp import WebP
from tdmer.ops import ImageShape, check_integer, check_plugin_name, image_shape

# The base of codecs that users write, which turns two plain methods into what tdmer needs.


@dataclass(frozen=True)
class CustomCodec(Codec):
    """The base class for your own codec.

    Write a subclass with `encode` and `decode`, and decorate it with
    `@tdmer.register_codec("NAME")`. Annotated class attributes become the codec's parameters, and
    are saved in files. Check their values in `__post_init__`, and raise ValueError. If all codes
    have the same size, override `code_bytes` too. If decoding is exact, set `lossless = True`; runs
    then add no decoded copies of new images.

    Attributes:
        dial: A `Dial` that names the parameter to adjust when a compression ratio is requested.
            With the default, None, a ratio cannot be requested.
    """

    dial: ClassVar[Dial | None] = None  # the parameter that a ratio chooses
    _is_registered: ClassVar[bool] = False
    encodes_on_host: ClassVar[bool] = True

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

    def fixed_code_bytes(self, shape: ImageShape) -> int | None:
        size = self.code_bytes(shape)
        return None if size is None else check_integer(size, f"{self.name}'s code_bytes", 1)

    def dial_for(self, shape: ImageShape) -> Dial | None:
        return self.dial

    def encode_packed(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        size = self.fixed_code_bytes(image_shape(images))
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

    def decode_packed(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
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


# Codecs by the name that files and settings use.


CODECS: dict[str, type[Codec]] = {
    Raw.name: Raw,
    CP.name: CP,
    SparseTucker.name: SparseTucker,
    JPEG.name: JPEG,
    WebP.name: WebP,
    AVIF.name: AVIF,
    Downsample.name: Downsample,
    CIM.name: CIM,
    CIMCam.name: CIMCam,
    Tucker.name: Tucker,
    TensorTrain.name: TensorTrain,
    TensorRing.name: TensorRing,
    FloatCP.name: FloatCP,
    CIMLearnt.name: CIMLearnt,
    Patches.name: Patches,
}
BUILT_IN_CODECS = frozenset(CODECS.values())
_RESERVED_NAMES = frozenset({*CODECS, "auto"})

C = TypeVar("C", bound=type[CustomCodec])


def image_codecs() -> dict[str, type[Codec]]:
    """The registered codecs that store images, not feature maps, and need no network."""
    return {
        name: codec
        for name, codec in CODECS.items()
        if not (codec.stores_maps or codec.only_in_runs)
    }


def make_codec(name: str, options: Mapping[str, Any]) -> Codec:
    """The registered codec of this name. Raises ValueError for an option that it cannot take."""
    own = [parameter.name for parameter in fields(CODECS[name])]
    for option in options.keys() - own:
        hint = f"; it takes {', '.join(own)}" if own else ""
        raise ValueError(f"the {name} codec has no option {option!r}{hint}")
    try:
        return CODECS[name](**options)
    except TypeError as error:
        raise ValueError(str(error)) from error


def register_codec(name: str) -> Callable[[C], C]:
    """Make a decorator that registers your own codec under a name.

    Put `@tdmer.register_codec("NAME")` above a subclass of `tdmer.CustomCodec`. Runs can then use
    `codec="NAME"`. Files record only the name and the parameters, so register the class again
    before you load a file that uses it.

    The decorator makes the class a frozen dataclass. Declare each parameter as an annotated
    attribute, such as `bits: int = 4`, whose default is a number, a string, a bool or None.

    Args:
        name: Up to 64 letters, digits and characters from `_.+-`. Registering the same name again
            replaces your earlier codec.

    Returns:
        The class decorator. It raises TypeError for a class that is not a complete `CustomCodec`.

    Raises:
        ValueError: The name is malformed, or is reserved for a built-in codec.
    """
    check_plugin_name(name, "codec")
    if name in _RESERVED_NAMES:
        raise ValueError(f"The codec {name!r} is built in. Choose another name.")

    def register(codec: C) -> C:
        _complete(codec)
        codec.name, codec._is_registered = name, True
        CODECS[name] = codec
        return codec

    return register


def _complete(codec: Any) -> None:
    if not (isinstance(codec, type) and issubclass(codec, CustomCodec)):
        raise TypeError(f"A codec must be a subclass of tdmer.CustomCodec, and {codec!r} is not.")
    if isabstract(codec):
        raise TypeError(
            f"{codec.__name__} lacks {' and '.join(sorted(codec.__abstractmethods__))}."
        )
    if "__dataclass_fields__" not in vars(codec):
        if "__init__" in vars(codec):
            raise TypeError(
                f"Files could not rebuild {codec.__name__} from its __init__. "
                "Declare each parameter as an attribute, such as `bits: int = 4`."
            )
        dataclass(frozen=True)(codec)
    for parameter in fields(codec):
        if not isinstance(parameter.default, bool | int | float | str | None):
            raise TypeError(
                f"{codec.__name__}.{parameter.name} goes into files, so it needs a default that is "
                "a number, text, True, False or None."
            )
    if codec.dial is not None and codec.dial.parameter not in {x.name for x in fields(codec)}:
        raise ValueError(f"{codec.__name__} has no parameter {codec.dial.parameter!r} to dial.")

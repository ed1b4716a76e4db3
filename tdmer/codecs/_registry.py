"""Codecs by the name that files and settings use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from inspect import isabstract
from typing import Any, TypeVar

from tdmer.codecs._avif import AVIF
from tdmer.codecs._base import Codec
from tdmer.codecs._cim import CIM
from tdmer.codecs._cim_cam import CIMCam, CIMLearnt
from tdmer.codecs._cp import CP
from tdmer.codecs._custom import CustomCodec
from tdmer.codecs._downsample import Downsample
from tdmer.codecs._float_cp import FloatCP
from tdmer.codecs._jpeg import JPEG
from tdmer.codecs._patches import Patches
from tdmer.codecs._raw import Raw
from tdmer.codecs._sparse_tucker import SparseTucker
from tdmer.codecs._tensor_ring import TensorRing
from tdmer.codecs._tensor_train import TensorTrain
from tdmer.codecs._tucker import Tucker
from tdmer.codecs._webp import WebP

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
# A plugin may have had one of the newer names first, and so may replace its codec.
_RESERVED_NAMES = frozenset({*CODECS, "auto"} - {FloatCP.name, CIMLearnt.name, Patches.name})

C = TypeVar("C", bound=type[CustomCodec])


def image_codecs() -> dict[str, type[Codec]]:
    """The registered codecs that store images, not feature maps, and need no network."""
    return {
        name: codec
        for name, codec in CODECS.items()
        if not (codec._stores_maps or codec._only_in_runs)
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
    if not isinstance(name, str):
        raise TypeError('Give the codec a name: @tdmer.register_codec("NAME").')
    if not re.fullmatch(r"\w[\w.+-]{0,63}", name):
        raise ValueError(f"A codec's name is up to 64 letters, digits and _.+-, not {name!r}.")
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

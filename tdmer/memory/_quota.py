"""How a class's bytes are shared between raw and coded exemplars."""

from typing import NamedTuple

from tdmer.codecs import OFFSET_BYTES, Codec
from tdmer.ops import ImageShape

MAX_VARYING_BYTES = 2**31 - 1  # of one class's codes, since their offsets have four bytes


class Quota(NamedTuple):
    raw: int  # images
    room: int  # bytes for codes, with their offsets and extras


def saves_bytes(codec: Codec, image_shape: ImageShape) -> bool:
    """Whether a code is smaller than the image. Codes of varying size are assumed to be."""
    return (codec._code_bytes(image_shape) or 0) < codec._raw_bytes(image_shape)


def plan_quota(
    class_bytes: int,
    image_shape: ImageShape,
    codec: Codec,
    raw_fraction: float,
    extra_bytes: int = 0,
) -> Quota:
    """round(raw_fraction · class_bytes / image bytes) raw images, as far as they fit, then codes.

    Where a code is no smaller than the image, as with `Raw`, every exemplar is raw. Each
    exemplar counts as `extra_bytes` larger.
    """
    image_bytes, code_bytes = codec._raw_bytes(image_shape), codec._code_bytes(image_shape)
    smallest = min(image_bytes, code_bytes or OFFSET_BYTES + 1) + extra_bytes
    image_bytes += extra_bytes
    if class_bytes < smallest:
        extras = f" and {extra_bytes} bytes of extras" if extra_bytes else ""
        raise ValueError(
            f"The budget is too small for one image per class: a class gets {class_bytes} bytes, "
            f"and an image of shape {tuple(image_shape)} needs {smallest} with {codec}{extras}. "
            "Raise the budget, or compress more."
        )
    raw = class_bytes // image_bytes
    if not saves_bytes(codec, image_shape):
        return Quota(raw, 0)
    raw = min(raw, round(raw_fraction * class_bytes / image_bytes))
    room = class_bytes - raw * image_bytes
    if code_bytes is None:
        return Quota(raw, min(room, MAX_VARYING_BYTES))
    return Quota(raw, room - room % (code_bytes + extra_bytes))

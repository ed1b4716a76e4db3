"""The transforms that the policy op applies. csrc/params.h is the native mirror."""

import enum
import math
from typing import NamedTuple

POLICY_CHANNELS = 3
UNIT = 1 << 16  # arguments are clamped to ± this
FACTOR_BITS, MAX_FACTOR = 12, (1 << 15) - 1


class TransformKind(enum.IntEnum):
    """With the meanings of a transform's arguments."""

    NONE = 0
    SHEAR = 1  # a, b: the source's step right for each row, and down for each column, in units
    ROTATE = 2  # a, b: the cosine and sine of the anticlockwise angle, in units
    TRANSLATE = 3  # a, b: pixels right and down
    BRIGHTNESS = 4  # a: for this and the next three, a factor with FACTOR_BITS of fraction
    COLOR = 5
    CONTRAST = 6
    SHARPNESS = 7
    POSTERIZE = 8  # a: the bits to keep, as a mask
    SOLARIZE = 9  # a: the lowest level to invert
    AUTOCONTRAST = 10
    EQUALIZE = 11
    CUTOUT = 12  # a, b, c: the left, top and side of a black square


class Transform(NamedTuple):
    """One row of int32 in the op's input. An unknown kind does nothing."""

    kind: int = TransformKind.NONE
    a: int = 0
    b: int = 0
    c: int = 0


def named_transform(name: str, magnitude: float) -> Transform:
    """An operation of torchvision's policies, by the name and magnitude that it has there."""
    match name:
        case "Identity":
            return Transform()
        case "ShearX":
            return Transform(TransformKind.SHEAR, a=round(magnitude * UNIT))
        case "ShearY":
            return Transform(TransformKind.SHEAR, b=round(magnitude * UNIT))
        case "TranslateX":
            return Transform(TransformKind.TRANSLATE, a=int(magnitude))
        case "TranslateY":
            return Transform(TransformKind.TRANSLATE, b=int(magnitude))
        case "Rotate":
            angle = math.radians(magnitude)
            cosine, sine = round(math.cos(angle) * UNIT), round(math.sin(angle) * UNIT)
            return Transform(TransformKind.ROTATE, cosine, sine)
        case "Brightness" | "Color" | "Contrast" | "Sharpness":
            return Transform(TransformKind[name.upper()], round((1 + magnitude) * 2**FACTOR_BITS))
        case "Posterize":
            return Transform(TransformKind.POSTERIZE, 256 - (256 >> int(magnitude)))
        case "Solarize":
            return Transform(TransformKind.SOLARIZE, math.ceil(magnitude))
        case "Invert":
            return Transform(TransformKind.SOLARIZE, 0)
        case "AutoContrast" | "Equalize":
            return Transform(TransformKind[name.upper()])
    raise ValueError(f"There is no operation {name!r}. Use a name from torchvision's AutoAugment.")

"""Working through many images a few at a time, so that temporary tensors stay small."""

import math
from collections.abc import Callable

from torch import Tensor

from tdmer.codecs._packed import Packed
from tdmer.ops import ImageShape

_VALUES = 1 << 22


def batch_slices(count: int, image_values: int) -> list[slice]:
    step = max(1, _VALUES // image_values)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def decode_in_slices(
    codes: Packed, shape: ImageShape, index: Tensor | None, decode: Callable[[Packed], Tensor]
) -> Tensor:
    """Decode the codes at `index`, or all codes, by calling `decode` on a few at a time."""
    images = codes.data.new_empty(len(codes if index is None else index), *shape)
    code_bytes = math.prod(codes.data.shape[1:])  # a code of fixed size can exceed its image
    for part in batch_slices(len(images), max(math.prod(shape), code_bytes)):
        some = codes.narrow(part.start, part.stop) if index is None else codes.take(index[part])
        images[part] = decode(some)
    return images

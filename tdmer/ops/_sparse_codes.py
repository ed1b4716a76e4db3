"""Images to SparseTucker codes and back."""

import torch
from torch import Tensor

from tdmer.ops import _library
from tdmer.ops import _sparse_format as f
from tdmer.ops._layout import ImageShape, image_shape

_SLOT_BYTES = 64 << 20  # the most that the encoder's worst-case slots take at a time


def encode_sparse(images: Tensor, inverse_step: int) -> tuple[Tensor, Tensor]:
    """The codes end to end, and each one's size as int64."""
    parts = [f.join_streams(*_library.sparse_encode(x, inverse_step)) for x in _pieces(images)]
    data, sizes = map(torch.cat, zip(*parts, strict=True))
    return data, sizes


def decode_sparse(
    data: Tensor, starts: Tensor, stops: Tensor, shape: ImageShape, inverse_step: int
) -> Tensor:
    """The images whose codes lie in these spans of `data`. Waits for the device."""
    images, damaged, _ = _library.sparse_decode(data, starts, stops, shape, inverse_step, False)
    if damaged.any():
        raise ValueError(
            f"{int(damaged.sum())} of the SparseTucker codes are damaged. "
            "Restore them from a copy, or compress the images again."
        )
    return images


def round_trip_sparse(images: Tensor, inverse_step: int) -> Tensor:
    """The images as their codes would decode. Never waits for the device."""
    shape, parts = image_shape(images), []
    for piece in _pieces(images):
        rows, sizes = f.join_in_rows(*_library.sparse_encode(piece, inverse_step))
        starts = rows.shape[1] * torch.arange(len(rows), device=rows.device)
        spans = rows.flatten(), starts, starts + sizes
        parts.append(_library.sparse_decode(*spans, shape, inverse_step, False)[0])
    return torch.cat(parts)


def _pieces(images: Tensor) -> tuple[Tensor, ...]:
    shape = image_shape(images)
    return images.split(max(1, _SLOT_BYTES // (f.stream_count(shape) * f.stream_capacity(shape))))

"""Encoding a set of images piece by piece."""

from collections.abc import Callable

import torch

from tdmer.codecs import Codec, Codes, Packed
from tdmer.tools._image_set import ImageSet
from tdmer.tools._quality import mean_psnr, squared_errors


def compress_set(
    images: ImageSet, codec: Codec, device: torch.device, advance: Callable[[int], None]
) -> tuple[Codes, float | None]:
    """The codes on the CPU, and their mean PSNR. `advance` is told each piece's length."""
    parts, squares = [], []
    for piece in images.pieces():
        pixels = piece.to(device)
        packed = codec._encode(pixels)
        squares.append(squared_errors(pixels, codec._decode(packed, images.shape, None)))
        parts.append(packed.to("cpu"))
        advance(len(piece))
    codes = Codes(codec, images.shape, Packed.cat(parts), None, images.catalog())
    return codes, mean_psnr(torch.cat(squares), images.shape)

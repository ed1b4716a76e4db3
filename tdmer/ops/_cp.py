"""Images to packed CP codes and back."""

from typing import Any

from torch import Tensor

from tdmer.ops import _library
from tdmer.ops._checks import as_images, as_integers, check_positions, check_rank, check_sweeps
from tdmer.ops._layout import ImageShape, code_bytes
from tdmer.ops._recipe import DEFAULT_SWEEPS


def encode_cp(images: Any, rank: int, sweeps: int | None = None) -> tuple[Tensor, Tensor]:
    """uint8 (N, code bytes) codes, and each image's relative error after decoding."""
    pixels = as_images(images, "NCHW")
    return _library.encode(pixels, check_rank(rank), sweeps_or_default(sweeps))


def decode(codes: Tensor, shape: ImageShape, rank: int, index: Any = None) -> Tensor:
    """uint8 (N, C, H, W) images for all codes, or for the positions in `index`."""
    size = code_bytes(shape, rank)
    if codes.shape[1:] != (size,):
        raise ValueError(
            f"Codes of rank {rank} have the shape (N, {size}), not {tuple(codes.shape)}."
        )
    if index is not None:
        index = as_integers(index, "index")
        check_positions(index, len(codes))
        index = index.to(codes.device)
    return decode_cp(codes, shape, index)


def decode_cp(codes: Tensor, shape: ImageShape, index: Tensor | None) -> Tensor:
    """`decode` for positions that have been checked."""
    return _library.reconstruct(codes, shape, index)


def sweeps_or_default(sweeps: int | None) -> int:
    return DEFAULT_SWEEPS if sweeps is None else check_sweeps(sweeps)

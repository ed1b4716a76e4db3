"""The measure of decoded images' quality."""

from math import prod

import torch
from torch import Tensor

from tdmer.ops import ImageShape


def squared_errors(images: Tensor, decoded: Tensor) -> Tensor:
    """Each image's sum, as int64 on the CPU."""
    return (images.int() - decoded).square_().sum((1, 2, 3)).cpu()


def mean_psnr(squares: Tensor, shape: ImageShape) -> float | None:
    """The mean of the images' PSNRs in dB, or None if all are exact.

    Among others, an exact image counts as having one value that is wrong by one.
    """
    if not squares.any():
        return None
    return float((10 * torch.log10(255**2 * prod(shape) / squares.double().clamp_min(1))).mean())

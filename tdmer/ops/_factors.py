"""The three steps of the CP codec, each callable alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdmer.ops import _library, _twin_cp
from tdmer.ops._checks import as_images, check_image_shape, check_rank
from tdmer.ops._cp import decode, sweeps_or_default
from tdmer.ops._layout import MAX_WEIGHT, ImageShape, code_rank, image_shape
from tdmer.ops._twin_backend import pieces, precision_on


@dataclass(frozen=True, eq=False)
class CPFactors:
    """The floating-point CP factors of N images or other tensors, with R components each.

    `parafac` and `cp_als` return this class. Its length is N. Item i is tensor i's
    `(weights, [A, B, C])`, the form that TensorLy uses. For `parafac`, the sizes C, H and W below
    are its I, J and K.

    Args:
        weights: A float tensor of shape (N, R), with the weight of each component.
        factors: Three float tensors, of shapes (N, C, R), (N, H, R) and (N, W, R).
        errors: From `parafac`, each tensor's relative error ‖x − fit‖ / ‖x‖, of shape (N,). A
            tensor of zeros has the error 0. The default is None.
    """

    weights: Tensor  # (N, R)
    factors: Sequence[Tensor]  # (N, C, R), (N, H, R) and (N, W, R)
    errors: Tensor | None = None  # (N,)

    def __post_init__(self) -> None:
        shapes = [tuple(factor.shape) for factor in self.factors]
        if (
            self.weights.dim() != 2
            or [(len(s), s[::2]) for s in shapes] != [(3, self.weights.shape)] * 3
        ):
            raise ValueError(
                "CPFactors needs weights (N, R) and factors (N, C, R), (N, H, R) and (N, W, R), "
                f"not {tuple(self.weights.shape)} and {shapes}."
            )

    @property
    def rank(self) -> int:
        """The number of components per image, R."""
        return self.weights.shape[1]

    @property
    def image_shape(self) -> ImageShape:
        """The shape (C, H, W) of one image or other tensor that the factors describe."""
        a, b, c = self.factors
        return a.shape[1], b.shape[1], c.shape[1]

    def to_tensor(self) -> Tensor:
        """The float tensors of shape (N, C, H, W) that the factors describe."""
        a, b, c = self.factors
        pairs = (b[:, :, None] * c[:, None]).flatten(1, 2)
        with torch.autocast(a.device.type, enabled=False):
            return ((a * self.weights[:, None]) @ pairs.mT).unflatten(2, (b.shape[1], c.shape[1]))

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, position: int) -> tuple[Tensor, list[Tensor]]:
        return self.weights[position], [factor[position] for factor in self.factors]

    def __iter__(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        return (self[position] for position in range(len(self)))

    def _rows(self, piece: slice, dtype: torch.dtype) -> list[Tensor]:
        """One component a row, with the weights folded into the first mode."""
        a, b, c = (factor[piece].detach().mT.to(dtype) for factor in self.factors)
        return [a * self.weights[piece, :, None].detach().to(dtype), b, c]


@dataclass(frozen=True, eq=False)
class QuantizedFactors:
    """The CP factors of N images, with 8 bits per entry and a 16-bit weight per component.

    `quantize` returns this class, and `reconstruct` turns it into images. Its length is N.

    Args:
        data: A uint8 tensor of shape (N, (C + H + W + 2) · R), where R is the rank.
        image_shape: The shape (C, H, W) of the images, as a tuple of integers.
    """

    data: Tensor  # uint8 (N, (C + H + W + 2) · R)
    image_shape: ImageShape

    @property
    def rank(self) -> int:
        """The number of components per image, R."""
        return code_rank(self.data, self.image_shape)

    @property
    def nbytes(self) -> int:
        """The size of `data` in bytes, for all the images together."""
        return self.data.nbytes

    def __len__(self) -> int:
        return len(self.data)


def cp_als(images: Any, rank: int = 12, sweeps: int | None = None) -> CPFactors:
    """Fit a CP decomposition to each image by alternating least squares (ALS).

    Args:
        images: A uint8 tensor or NumPy array of shape (N, C, H, W).
        rank: The number of components per image, from 1 to 1024. The default is 12.
        sweeps: The number of ALS sweeps, as an integer. The default, None, means 34.

    Returns:
        `CPFactors` on the images' device. Their weights are all 1.
    """
    images = as_images(images)
    rows = _library.cp_als(images, check_rank(rank), sweeps_or_default(sweeps))
    factors = [factor.mT for factor in rows.split(image_shape(images), dim=2)]
    return CPFactors(rows.new_ones(rows.shape[:2]), factors)


def quantize(factors: CPFactors) -> QuantizedFactors:
    """Round each column of CP factors to 8 bits.

    `tdmer.compress` is a little more accurate, because it refits the image between roundings.

    Args:
        factors: The `CPFactors` of N images with pixels from 0 to 255, as `cp_als` returns them.

    Returns:
        `QuantizedFactors` on the same device, with (C + H + W + 2) · rank bytes per image.

    Raises:
        ValueError: A component is too large for its 16-bit weight.
    """
    if not isinstance(factors, CPFactors):
        raise TypeError(f"quantize takes the result of cp_als, not {type(factors).__name__}.")
    rows = factors._rows(slice(None), torch.float32)
    peaks = torch.stack([row.abs().amax(2) for row in rows]).prod(0)
    if not bool((peaks <= MAX_WEIGHT).all()):
        raise ValueError(
            f"A component reaches {peaks.max().item():g}, but 8-bit factors hold at most "
            f"{MAX_WEIGHT:g}. Fit pixels from 0 to 255, with a ridge as cp_als does."
        )
    shape = check_image_shape(factors.image_shape)
    return QuantizedFactors(_library.quantize(torch.cat(rows, dim=2), shape), shape)


def reconstruct(factors: QuantizedFactors | CPFactors) -> Tensor:
    """Compute the images that CP factors describe.

    Args:
        factors: The `CPFactors` or `QuantizedFactors` of N images.

    Returns:
        A uint8 tensor of shape (N, C, H, W), on the factors' device.
    """
    if isinstance(factors, QuantizedFactors):
        return decode(factors.data, factors.image_shape, factors.rank)
    if not isinstance(factors, CPFactors):
        raise TypeError(
            f"reconstruct takes the result of quantize or cp_als, not {type(factors).__name__}."
        )
    shape = check_image_shape(factors.image_shape)
    images = factors.weights.new_empty(len(factors), *shape, dtype=torch.uint8)
    for piece in pieces(len(factors), shape, factors.rank):
        images[piece] = _twin_cp.to_pixels(factors._rows(piece, precision_on(images.device)))
    return images

"""Images to packed CP codes and back, and the codec's three steps, each callable alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from tdmer.ops import _library, _twin_cp
from tdmer.ops._backend import pieces, precision_on
from tdmer.ops._checks import (
    as_images,
    as_integers,
    check_image_shape,
    check_positions,
    check_rank,
    check_sweeps,
    from_numpy,
)
from tdmer.ops._layout import (
    DEFAULT_SWEEPS,
    MAX_WEIGHT,
    ImageShape,
    code_bytes,
    code_rank,
    image_shape,
)
from tdmer.ops._twin_float import khatri_rao

# Images to packed CP codes and back.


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


# The three steps of the CP codec, each callable alone.


def _as_tensor(field: Any) -> Tensor:
    return field if isinstance(field, Tensor) else from_numpy(field)


@dataclass(frozen=True, eq=False)
class CPFactors:
    """The floating-point CP factors of N images or other tensors, with R components each.

    `parafac` and `cp_als` return this class. Its length is N. Item i is tensor i's
    `(weights, [A, B, C, ...])`, the form that TensorLy uses. A slice, a list of positions or a
    boolean mask gives the `CPFactors` of those tensors. The fields are all tensors, or all NumPy
    arrays.

    Args:
        weights: The weight of each component, of shape (N, R).
        factors: One factor for each of three or more modes, of shape (N, side, R).
        errors: From `parafac`, each tensor's relative error ‖x − fit‖ / ‖x‖ over its observed
            values, of shape (N,). A tensor of zeros has the error 0. The default is None.
        sweeps: From `parafac`, the number of sweeps that each fit took. The default is None.
        converged: From `parafac`, whether each fit met the tolerance. The default is None.
    """

    weights: Any
    factors: Sequence[Any]
    errors: Any = None
    sweeps: Any = None
    converged: Any = None

    def __post_init__(self) -> None:
        shapes, wanted = [tuple(factor.shape) for factor in self.factors], tuple(self.weights.shape)
        if len(shapes) < 3 or any((len(shape), shape[::2]) != (3, wanted) for shape in shapes):
            raise ValueError(
                "CPFactors needs weights (N, R) and three or more factors (N, side, R), "
                f"not {wanted} and {shapes}."
            )

    @property
    def rank(self) -> int:
        """The number of components per tensor, R."""
        return self.weights.shape[1]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image or other tensor that the factors describe."""
        return tuple(factor.shape[1] for factor in self.factors)

    def to_tensor(self) -> Any:
        """The N float tensors that the factors describe, as one tensor or NumPy array."""
        weights, first, *rest = map(_as_tensor, (self.weights, *self.factors))
        with torch.autocast(first.device.type, enabled=False):
            unfolded = (first * weights[:, None]) @ khatri_rao(*(factor.mT for factor in rest))
        tensors = unfolded.unflatten(2, self.image_shape[1:])
        return tensors if isinstance(self.weights, Tensor) else tensors.numpy()

    def __len__(self) -> int:
        return len(self.weights)

    @overload
    def __getitem__(self, position: int) -> tuple[Any, list[Any]]: ...

    @overload
    def __getitem__(self, position: slice | Sequence[int] | Tensor) -> "CPFactors": ...

    def __getitem__(self, position: Any) -> Any:
        if (weights := self.weights[position]).ndim == 1:
            return weights, [factor[position] for factor in self.factors]
        return self._map(lambda field: field[position])

    def __iter__(self) -> Iterator[tuple[Any, list[Any]]]:
        return (self[position] for position in range(len(self)))

    def _map(self, change: Callable[[Any], Any]) -> "CPFactors":
        reports = (
            x if x is None else change(x) for x in (self.errors, self.sweeps, self.converged)
        )
        return CPFactors(change(self.weights), [change(x) for x in self.factors], *reports)

    def _as_numpy(self) -> "CPFactors":
        return self._map(Tensor.numpy)

    def _rows(self, piece: slice, dtype: torch.dtype) -> list[Tensor]:
        """One component a row, with the weights folded into the first mode."""
        some = self[piece]._map(lambda field: _as_tensor(field).detach().to(dtype))
        first, *rest = (factor.mT for factor in some.factors)
        return [first * some.weights[:, :, None], *rest]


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
    shape = check_image_shape(factors.image_shape)
    rows = factors._rows(slice(None), torch.float32)
    peaks = torch.stack([row.abs().amax(2) for row in rows]).prod(0)
    if not bool((peaks <= MAX_WEIGHT).all()):
        raise ValueError(
            f"A component reaches {peaks.max().item():g}, but 8-bit factors hold at most "
            f"{MAX_WEIGHT:g}. Fit pixels from 0 to 255, with a ridge as cp_als does."
        )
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
    images = _as_tensor(factors.weights).new_empty(len(factors), *shape, dtype=torch.uint8)
    for piece in pieces(len(factors), shape, factors.rank):
        images[piece] = _twin_cp.to_pixels(factors._rows(piece, precision_on(images.device)))
    return images

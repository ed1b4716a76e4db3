"""What every backend offers, and the reference backend: the torch twins, in bounded pieces."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from tdmer.ops import _twin_batch, _twin_cp, _twin_float, _twin_sparse
from tdmer.ops._float_layout import FloatBatchInputs, ParafacInputs, ParafacOutputs, work_values
from tdmer.ops._layout import (
    Batch,
    BatchInputs,
    ImageShape,
    Recipe,
    Spans,
    SparseDecoded,
    code_rank,
    image_shape,
)
from tdmer.ops._sparse_format import padded_shape, tables_on

_PIECE_ELEMENTS = 1 << 21


class Backend(Protocol):
    """Fills the outputs, which come last, for at least one image.

    The registered ops have checked all arguments. Only images may have arbitrary strides.
    """

    name: str

    def cp_als(self, images: Tensor, recipe: Recipe, factors: Tensor) -> None: ...

    def encode(self, images: Tensor, recipe: Recipe, codes: Tensor, errors: Tensor) -> None: ...

    def quantize(self, factors: Tensor, shape: ImageShape, codes: Tensor) -> None: ...

    def reconstruct(self, codes: Tensor, index: Tensor | None, images: Tensor) -> None: ...

    def batch(self, inputs: BatchInputs, out: Batch) -> None: ...

    def sparse_encode(
        self, images: Tensor, inverse_step: int, slots: Tensor, lengths: Tensor
    ) -> None: ...

    def sparse_decode(self, spans: Spans, inverse_step: int, out: SparseDecoded) -> None: ...

    def policy(
        self, images: Tensor, transforms: Tensor, scale: list[float], bias: list[float], out: Tensor
    ) -> None: ...

    def parafac(self, inputs: ParafacInputs, out: ParafacOutputs) -> None: ...

    def float_encode(
        self, tensors: Tensor, recipe: Recipe, tolerance: float, codes: Tensor, errors: Tensor
    ) -> None: ...

    def float_batch(self, inputs: FloatBatchInputs, out: Batch) -> None: ...


def precision_on(device: torch.device) -> torch.dtype:
    """float64 keeps the library's summation order, TF32 and autocast out of the bytes."""
    return torch.float32 if device.type == "mps" else torch.float64


def pieces(count: int, shape: ImageShape, rank: int) -> Iterator[slice]:
    channels, height, width = shape
    elements = math.prod(shape) + rank * (channels * height + width + rank)
    step = max(1, _PIECE_ELEMENTS // elements)
    return (slice(first, first + step) for first in range(0, count, step))


class TwinBackend:
    name = "reference"

    def cp_als(self, images: Tensor, recipe: Recipe, factors: Tensor) -> None:
        for piece, pixels in _float_pieces(images, recipe):
            factors[piece] = torch.cat(_twin_cp.cp_als(pixels, recipe), dim=2)

    def encode(self, images: Tensor, recipe: Recipe, codes: Tensor, errors: Tensor) -> None:
        for piece, pixels in _float_pieces(images, recipe):
            codes[piece], errors[piece] = _twin_cp.encode(pixels, recipe)

    def quantize(self, factors: Tensor, shape: ImageShape, codes: Tensor) -> None:
        for piece in pieces(len(factors), shape, factors.shape[1]):
            codes[piece] = _twin_cp.quantize(list(factors[piece].split(list(shape), dim=2)))

    def reconstruct(self, codes: Tensor, index: Tensor | None, images: Tensor) -> None:
        shape = image_shape(images)
        if index is None:
            index = torch.arange(len(codes), device=codes.device)
        images.zero_()
        for piece in pieces(len(index), shape, code_rank(codes, shape)):
            found = (index[piece] >= 0) & (index[piece] < len(codes))
            rows = codes[index[piece][found]]
            images[piece][found] = _twin_cp.reconstruct(rows, shape, precision_on(codes.device))

    def batch(self, inputs: BatchInputs, out: Batch) -> None:
        channels, height, width = map(max, inputs.store.shape, image_shape(out.images))
        for piece in pieces(
            len(inputs.positions), (channels, height, width), inputs.store.decoder.rank
        ):
            some = inputs._replace(
                positions=inputs.positions[piece],
                crops=None if inputs.crops is None else inputs.crops[piece],
                brightness=None if inputs.brightness is None else inputs.brightness[piece],
            )
            part = Batch(*(tensor[piece] for tensor in out))
            _twin_batch.batch(some, part, precision_on(out.images.device))

    def sparse_encode(
        self, images: Tensor, inverse_step: int, slots: Tensor, lengths: Tensor
    ) -> None:
        tables = tables_on(images.device)
        for piece in pieces(len(images), _in_whole_tiles(images), 0):
            _twin_sparse.encode(images[piece], tables, inverse_step, slots[piece], lengths[piece])

    def sparse_decode(self, spans: Spans, inverse_step: int, out: SparseDecoded) -> None:
        shape, device = image_shape(out.images), out.images.device
        tables, precision = tables_on(device), precision_on(device)
        for piece in pieces(len(out.images), _in_whole_tiles(out.images), 0):
            some = Spans(spans.data, spans.starts[piece], spans.stops[piece])
            levels, out.damaged[piece] = _twin_sparse.read_levels(some, shape, tables)
            out.images[piece] = _twin_sparse.reconstruct(
                levels, shape, tables, inverse_step, precision
            )
            if out.levels.numel():
                out.levels[piece] = levels

    def policy(
        self, images: Tensor, transforms: Tensor, scale: list[float], bias: list[float], out: Tensor
    ) -> None:
        for piece in pieces(len(images), image_shape(images), 0):
            _twin_batch.policy(images[piece], transforms[piece], scale, bias, out[piece])

    def parafac(self, inputs: ParafacInputs, out: ParafacOutputs) -> None:
        tensors, mask, starts = inputs[:3]
        elements = work_values(tensors.shape[1:], starts.shape[2], mask is not None)
        step = max(1, _PIECE_ELEMENTS // (tensors[0].numel() + elements))
        for piece in (slice(first, first + step) for first in range(0, len(tensors), step)):
            some = inputs._replace(
                tensors=tensors[piece],
                mask=None if mask is None else mask[piece],
                starts=starts if len(starts) == 1 else starts[piece],
            )
            part = ParafacOutputs(*(tensor[piece] for tensor in out))
            _twin_float.parafac(some, part, precision_on(tensors.device))

    def float_encode(
        self, tensors: Tensor, recipe: Recipe, tolerance: float, codes: Tensor, errors: Tensor
    ) -> None:
        precision = precision_on(tensors.device)
        for piece in _tensor_pieces(len(tensors), image_shape(tensors), len(recipe.start)):
            errors[piece] = _twin_float.float_encode(
                tensors[piece], recipe, tolerance, codes[piece], precision
            )

    def float_batch(self, inputs: FloatBatchInputs, out: Batch) -> None:
        store = inputs.store
        for piece in _tensor_pieces(len(inputs.positions), store.shape, store.decoder.rank):
            some = inputs._replace(positions=inputs.positions[piece])
            part = Batch(*(tensor[piece] for tensor in out))
            _twin_float.float_batch(some, part, precision_on(out.images.device))


def _tensor_pieces(count: int, shape: ImageShape, rank: int) -> Iterator[slice]:
    """These twins pair the last two modes at most, where the images' twins pair the first two."""
    return pieces(count, (shape[1], shape[2], shape[0]), rank)


def _in_whole_tiles(images: Tensor) -> ImageShape:
    return padded_shape(image_shape(images))


def _float_pieces(images: Tensor, recipe: Recipe) -> Iterator[tuple[slice, Tensor]]:
    precision = precision_on(images.device)
    for piece in pieces(len(images), image_shape(images), len(recipe.start)):
        yield piece, images[piece].to(precision, memory_format=torch.contiguous_format)

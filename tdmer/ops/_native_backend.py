"""Hands tensors to one table of native kernels as pointers and sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdmer.ops._float_layout import (
    MAX_ORDER,
    FloatBatchInputs,
    ParafacInputs,
    ParafacOutputs,
    ridge_decay,
)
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
from tdmer.ops._sparse_format import native_tables_on

# The limits and enumerations of csrc/params.h.
MAX_CHANNELS, MAX_SIDE, MAX_RANK = 4, 1024, 128
OUTPUT_TYPES = (torch.uint8, torch.float32, torch.bfloat16, torch.float16)
_CP_ALS, _ENCODE, _QUANTIZE, _RECONSTRUCT, _BATCH, _SPARSE_ENCODE, _SPARSE_DECODE = range(7)
_POLICY, _FLOAT_ENCODE, _FLOAT_BATCH = range(7, 10)


def is_native_shape(shape: ImageShape, rank: int) -> bool:
    return shape[0] <= MAX_CHANNELS and max(shape[1:]) <= MAX_SIDE and rank <= MAX_RANK


class NativeBackend:
    def __init__(self, name: str, kernels: Any) -> None:
        self.name = name
        self._kernels = kernels

    def cp_als(self, images: Tensor, recipe: Recipe, factors: Tensor) -> None:
        shape = (*image_shape(images), len(recipe.start))
        arguments = _images(images), _recipe(recipe), factors.data_ptr()
        self._launch(_CP_ALS, self._kernels.cp_als, shape, factors, *arguments)

    def encode(self, images: Tensor, recipe: Recipe, codes: Tensor, errors: Tensor) -> None:
        shape = (*image_shape(images), len(recipe.start))
        arguments = _images(images), _recipe(recipe), codes.data_ptr(), errors.data_ptr()
        self._launch(_ENCODE, self._kernels.encode, shape, codes, *arguments)

    def quantize(self, factors: Tensor, shape: ImageShape, codes: Tensor) -> None:
        arguments = len(factors), factors.data_ptr(), codes.data_ptr()
        self._launch(
            _QUANTIZE, self._kernels.quantize, (*shape, factors.shape[1]), codes, *arguments
        )

    def reconstruct(self, codes: Tensor, index: Tensor | None, images: Tensor) -> None:
        shape = image_shape(images)
        self._launch(
            _RECONSTRUCT,
            self._kernels.reconstruct,
            (*shape, code_rank(codes, shape)),
            images,
            len(images),
            len(codes),
            codes.data_ptr(),
            _address(index),
            images.data_ptr(),
        )

    def batch(self, inputs: BatchInputs, out: Batch) -> None:
        store = inputs.store
        tables = native_tables_on(out.images.device) if store.decoder.inverse_step else None
        self._launch(
            _BATCH,
            self._kernels.batch,
            (*store.shape, store.decoder.rank, store.decoder.inverse_step),
            out.images,
            _source(inputs),
            _images(inputs.new_images),
            _address(tables),
            store.decoder.graded,
            (_address(inputs.crops), _address(inputs.brightness), *out.images.shape[2:]),
            (inputs.scale, inputs.bias),
            _target(out),
        )

    def sparse_encode(
        self, images: Tensor, inverse_step: int, slots: Tensor, lengths: Tensor
    ) -> None:
        self._launch(
            _SPARSE_ENCODE,
            self._kernels.sparse_encode,
            (*image_shape(images), 0, inverse_step),
            slots,
            native_tables_on(slots.device).data_ptr(),
            _images(images),
            slots.data_ptr(),
            lengths.data_ptr(),
        )

    def sparse_decode(self, spans: Spans, inverse_step: int, out: SparseDecoded) -> None:
        self._launch(
            _SPARSE_DECODE,
            self._kernels.sparse_decode,
            (*image_shape(out.images), 0, inverse_step),
            out.images,
            native_tables_on(out.images.device).data_ptr(),
            len(out.images),
            spans.data.data_ptr(),
            len(spans.data),
            spans.starts.data_ptr(),
            spans.stops.data_ptr(),
            out.images.data_ptr(),
            out.damaged.data_ptr(),
            out.levels.data_ptr() if out.levels.numel() else 0,
        )

    def policy(
        self, images: Tensor, transforms: Tensor, scale: list[float], bias: list[float], out: Tensor
    ) -> None:
        self._launch(
            _POLICY,
            self._kernels.policy,
            (*image_shape(images), 0),
            out,
            _images(images),
            transforms.data_ptr(),
            transforms.shape[1],
            scale,
            bias,
            out.data_ptr(),
        )

    def parafac(self, inputs: ParafacInputs, out: ParafacOutputs) -> None:
        (count, restarts, rank), sides = out.weights.shape, inputs.tensors.shape[1:]
        problem = (
            *(count * restarts, len(sides), rank),
            *(sum({1 << mode for mode in x}) for x in (inputs.non_negative, inputs.fixed)),
            *(inputs.tensors.dtype == torch.float64, inputs.mask is not None, inputs.from_svd),
            *_padded(sides, MAX_ORDER),
        )
        _run(
            partial(self._kernels.parafac_workspace_bytes, problem),
            self._kernels.parafac,
            out.weights,
            problem,
            _strided(inputs.tensors),
            _strided(inputs.mask),
            restarts,
            inputs.starts.data_ptr(),
            0 if len(inputs.starts) == 1 else inputs.starts.stride(0),
            inputs.sweeps,
            inputs.tolerance,
            inputs.ridge,
            ridge_decay(inputs.sweeps),
            *(tensor.data_ptr() for tensor in out),
        )

    def float_encode(
        self, tensors: Tensor, recipe: Recipe, tolerance: float, codes: Tensor, errors: Tensor
    ) -> None:
        shape = (*image_shape(tensors), len(recipe.start))
        arguments = _tensors(tensors), _recipe(recipe), tolerance, codes.data_ptr()
        kernel = self._kernels.float_encode
        self._launch(_FLOAT_ENCODE, kernel, shape, codes, *arguments, errors.data_ptr())

    def float_batch(self, inputs: FloatBatchInputs, out: Batch) -> None:
        store = inputs.store
        self._launch(
            _FLOAT_BATCH,
            self._kernels.float_batch,
            (*store.shape, store.decoder.rank),
            out.images,
            _source(inputs),
            _tensors(inputs.new_tensors),
            not out.images.is_contiguous(),  # channels last
            _target(out),
        )

    def _launch(
        self, op: int, kernel: Callable[..., None], shape: tuple[int, ...], out: Tensor, *rest: Any
    ) -> None:
        shape = (*shape, 0)[:5]  # CP has no step
        workspace_bytes = partial(self._kernels.workspace_bytes, op, shape, out.shape[0])
        _run(workspace_bytes, kernel, out, shape, *rest)


def _run(
    workspace_bytes: Callable[[int], int], kernel: Callable[..., None], out: Tensor, *arguments: Any
) -> None:
    """Run on the output's device, with the threads and stream that are current now."""
    threads = torch.get_num_threads()
    with torch.cuda.device_of(out):
        stream = torch.cuda.current_stream().cuda_stream if out.is_cuda else 0
        workspace = out.new_empty(workspace_bytes(threads), dtype=torch.uint8)
        kernel((threads, stream, workspace.data_ptr()), *arguments)


def _padded(values: Sequence[int], length: int) -> tuple[int, ...]:
    return (*values, *[0] * (length - len(values)))


def _strided(tensors: Tensor | None) -> tuple[int, ...]:
    return _padded(
        () if tensors is None else (tensors.data_ptr(), *tensors.stride()), 2 + MAX_ORDER
    )


def _source(inputs: BatchInputs | FloatBatchInputs) -> tuple[int, ...]:
    positions, store = inputs.positions, inputs.store
    arena = store.arena.data_ptr(), store.arena.shape[0]
    classes = store.classes.data_ptr(), store.classes.shape[0]
    new_labels = inputs.new_labels.data_ptr()
    return positions.shape[0], positions.data_ptr(), *arena, *classes, store.stored, new_labels


def _target(out: Batch) -> tuple[int, ...]:
    return OUTPUT_TYPES.index(out.images.dtype), *(tensor.data_ptr() for tensor in out)


def _images(images: Tensor) -> tuple[int, ...]:
    return images.data_ptr(), images.shape[0], *images.stride()


def _tensors(tensors: Tensor) -> tuple[int, ...]:
    value_type = OUTPUT_TYPES.index(tensors.dtype)
    return tensors.data_ptr(), value_type, tensors.shape[0], *tensors.stride()


def _recipe(recipe: Recipe) -> tuple[int, int, int]:
    return recipe.start.data_ptr(), recipe.schedule.data_ptr(), len(recipe.schedule)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

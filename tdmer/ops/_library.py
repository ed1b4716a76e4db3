"""The ops as torch.ops.tdmer.*.

Anyone can call these directly and native kernels get bare pointers, so all that a kernel relies on
is checked here. Each op's fake is the function that checks its inputs and allocates its outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdmer.ops import _sparse_format as sparse
from tdmer.ops._backends import (
    backend_on,
    select_backend,
    select_float_backend,
    select_parafac_backend,
)
from tdmer.ops._checks import (
    check_image_shape,
    check_integer,
    check_number,
    check_rank,
    check_sweeps,
)
from tdmer.ops._float_layout import (
    FLOATS,
    MAX_SEED,
    MAX_WORK_VALUES,
    NATIVE_FLOATS,
    FloatBatchInputs,
    ParafacInputs,
    ParafacOutputs,
    check_sides,
    check_tensor_shape,
    float_recipe_for,
    work_values,
)
from tdmer.ops._layout import (
    CLASS_COLUMNS,
    CROP_COLUMNS,
    POLICY_CHANNELS,
    Batch,
    BatchInputs,
    Decoder,
    ImageShape,
    Spans,
    SparseDecoded,
    Store,
    Transform,
    code_bytes,
    code_rank,
    image_shape,
    recipe_for,
)
from tdmer.ops._native_backend import OUTPUT_TYPES

_library = torch.library.Library("tdmer", "DEF")


def _register(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tdmer::{name}", allocate, lib=_library)
    return getattr(torch.ops.tdmer, name).default


def _expect(
    name: str, tensor: Tensor, dtype: torch.dtype, sizes: Sequence[int | None], like: Tensor
) -> None:
    """`sizes` has None where any size will do."""
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}.")
    if tensor.dim() != len(sizes) or any(
        wanted is not None and size != wanted
        for size, wanted in zip(tensor.shape, sizes, strict=True)
    ):
        pattern = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} must have the shape ({pattern}), not {tuple(tensor.shape)}.")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}. Move it to {like.device}.")


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. Only a view into a foreign buffer can be misaligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def _check_fit(images: Tensor, rank: int, sweeps: int) -> ImageShape:
    _expect("images", images, torch.uint8, [None] * 4, images)
    check_rank(rank)
    check_sweeps(sweeps)
    return check_image_shape(images.shape[1:])


def _allocate_cp_als(images: Tensor, rank: int, sweeps: int) -> Tensor:
    shape = _check_fit(images, rank, sweeps)
    return images.new_empty(images.shape[0], rank, sum(shape), dtype=torch.float32)


def _run_cp_als(images: Tensor, rank: int, sweeps: int) -> Tensor:
    factors, shape = _allocate_cp_als(images, rank, sweeps), image_shape(images)
    if len(images):
        recipe = recipe_for(shape, rank, sweeps, images.device)
        select_backend(images.device, shape, rank).cp_als(images, recipe, factors)
    return factors


def _allocate_encode(images: Tensor, rank: int, sweeps: int) -> tuple[Tensor, Tensor]:
    size, count = code_bytes(_check_fit(images, rank, sweeps), rank), images.shape[0]
    return images.new_empty(count, size), images.new_empty(count, dtype=torch.float32)


def _run_encode(images: Tensor, rank: int, sweeps: int) -> tuple[Tensor, Tensor]:
    (codes, errors), shape = _allocate_encode(images, rank, sweeps), image_shape(images)
    if len(images):
        recipe = recipe_for(shape, rank, sweeps, images.device)
        select_backend(images.device, shape, rank).encode(images, recipe, codes, errors)
    return codes, errors


def _allocate_quantize(factors: Tensor, sizes: list[int]) -> Tensor:
    shape = check_image_shape(sizes)
    _expect("factors", factors, torch.float32, [None, None, sum(shape)], factors)
    size = code_bytes(shape, check_rank(int(factors.shape[1])))
    return factors.new_empty(factors.shape[0], size, dtype=torch.uint8)


def _run_quantize(factors: Tensor, sizes: list[int]) -> Tensor:
    codes, shape = _allocate_quantize(factors, sizes), check_image_shape(sizes)
    if len(factors):
        backend = select_backend(factors.device, shape, factors.shape[1])
        backend.quantize(_dense(factors.detach()), shape, codes)
    return codes


def _allocate_reconstruct(codes: Tensor, sizes: list[int], index: Tensor | None) -> Tensor:
    shape = check_image_shape(sizes)
    _expect("codes", codes, torch.uint8, [None, None], codes)
    size = code_bytes(shape, check_rank(int(code_rank(codes, shape))))
    _expect("codes", codes, torch.uint8, [None, size], codes)
    if index is not None:
        _expect("index", index, torch.int64, [None], codes)
    return codes.new_empty((codes if index is None else index).shape[0], *shape)


def _run_reconstruct(codes: Tensor, sizes: list[int], index: Tensor | None) -> Tensor:
    images = _allocate_reconstruct(codes, sizes, index)
    shape = image_shape(images)
    if len(images):
        backend = select_backend(codes.device, shape, code_rank(codes, shape))
        backend.reconstruct(_dense(codes), None if index is None else _dense(index), images)
    return images


def _check_inverse_step(inverse_step: int) -> None:
    check_integer(inverse_step, "inverse_step", 1, sparse.MAX_INVERSE_STEP)


def _allocate_sparse_encode(images: Tensor, inverse_step: int) -> tuple[Tensor, Tensor]:
    _expect("images", images, torch.uint8, [None] * 4, images)
    _check_inverse_step(inverse_step)
    shape = check_image_shape(images.shape[1:])
    streams = images.shape[0], sparse.stream_count(shape)
    slots = images.new_empty(*streams, sparse.stream_capacity(shape))
    return slots, images.new_empty(streams, dtype=torch.int32)


def _run_sparse_encode(images: Tensor, inverse_step: int) -> tuple[Tensor, Tensor]:
    slots, lengths = _allocate_sparse_encode(images, inverse_step)
    if len(images):
        backend_on(images.device).sparse_encode(images, inverse_step, slots, lengths)
    return slots, lengths


def _allocate_sparse_decode(
    data: Tensor, starts: Tensor, stops: Tensor, sizes: list[int], inverse_step: int, levels: bool
) -> SparseDecoded:
    _expect("data", data, torch.uint8, [None], data)
    _expect("starts", starts, torch.int64, [None], data)
    _expect("stops", stops, torch.int64, [starts.shape[0]], data)
    _check_inverse_step(inverse_step)
    shape, count = check_image_shape(sizes), starts.shape[0]
    return SparseDecoded(
        data.new_empty(count, *shape),
        data.new_zeros(count, dtype=torch.bool),
        data.new_zeros(count if levels else 0, *sparse.padded_shape(shape), dtype=torch.int32),
    )


def _run_sparse_decode(
    data: Tensor, starts: Tensor, stops: Tensor, sizes: list[int], inverse_step: int, levels: bool
) -> SparseDecoded:
    out = _allocate_sparse_decode(data, starts, stops, sizes, inverse_step, levels)
    if len(starts):
        spans = Spans(_dense(data), _dense(starts), _dense(stops))
        backend_on(data.device).sparse_decode(spans, inverse_step, out)
    return out


def _check_normalisation(scale: list[float], bias: list[float], channels: int) -> None:
    if not len(scale) == len(bias) == channels:
        raise ValueError(f"scale and bias need one value for each of {channels} channels.")


def _new_channels_last(like: Tensor, count: int, shape: ImageShape, dtype: torch.dtype) -> Tensor:
    channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided((count, *shape), strides, dtype=dtype)


def _check_store(arena: Tensor, classes: Tensor, stored: int, rank: int, index: Tensor) -> None:
    _expect("arena", arena, torch.uint8, [None], arena)
    _expect("classes", classes, torch.int64, [None, CLASS_COLUMNS], arena)
    _expect("index", index, torch.int64, [None], arena)
    if stored < 0:
        raise ValueError(f"stored must be at least 0, not {stored}.")
    if rank != 0:
        check_rank(rank)


def _allocate_batch(
    arena: Tensor,
    classes: Tensor,
    stored: int,
    rank: int,
    inverse_step: int,
    graded: bool,
    index: Tensor,
    new_images: Tensor,
    new_labels: Tensor,
    crops: Tensor | None,
    brightness: Tensor | None,
    scale: list[float],
    bias: list[float],
    size: list[int],
    dtype: torch.dtype,
) -> Batch:
    _check_store(arena, classes, stored, rank, index)
    _expect("new images", new_images, torch.uint8, [None] * 4, arena)
    _expect("new labels", new_labels, torch.int64, [new_images.shape[0]], arena)
    count, (channels, _, _) = index.shape[0], check_image_shape(new_images.shape[1:])
    if crops is not None:
        _expect("crops", crops, torch.int32, [count, CROP_COLUMNS], arena)
    if brightness is not None:
        _expect("brightness", brightness, torch.float32, [count], arena)
    if inverse_step != 0:
        _check_inverse_step(inverse_step)
    if rank and inverse_step:
        raise ValueError("rank and inverse_step name two codecs. Set one of them to 0.")
    _check_normalisation(scale, bias, channels)
    _expect_type("dtype", dtype, OUTPUT_TYPES)
    images = _new_channels_last(arena, count, check_image_shape([channels, *size]), dtype)
    return Batch(images, index.new_empty(count), index.new_empty(count, dtype=torch.int8))


def _run_batch(*arguments: Any) -> Batch:
    out = _allocate_batch(*arguments)
    arena, classes, stored, rank, inverse_step, graded, index = arguments[:7]
    new_images, new_labels, *draws, scale, bias, _, _ = arguments[7:]
    if index.shape[0]:
        decoder = Decoder(rank, inverse_step, graded)
        store = Store(_dense(arena), _dense(classes), stored, image_shape(new_images), decoder)
        crops, brightness = (None if x is None else _dense(x.detach()) for x in draws)
        inputs = BatchInputs(
            store, _dense(index), new_images, _dense(new_labels), crops, brightness, scale, bias
        )
        channels, height, width = map(max, store.shape, image_shape(out.images))
        select_backend(arena.device, (channels, height, width), rank).batch(inputs, out)
    return out


def _allocate_policy(
    images: Tensor, transforms: Tensor, scale: list[float], bias: list[float]
) -> Tensor:
    _expect("images", images, torch.uint8, [None, POLICY_CHANNELS, None, None], images)
    count, shape = images.shape[0], check_image_shape(images.shape[1:])
    _expect("transforms", transforms, torch.int32, [count, None, len(Transform._fields)], images)
    _check_normalisation(scale, bias, POLICY_CHANNELS)
    return _new_channels_last(images, count, shape, torch.float32)


def _run_policy(
    images: Tensor, transforms: Tensor, scale: list[float], bias: list[float]
) -> Tensor:
    out = _allocate_policy(images, transforms, scale, bias)
    if images.shape[0]:
        backend = select_backend(images.device, image_shape(images), 0)
        backend.policy(images, _dense(transforms), scale, bias, out)
    return out


def _expect_type(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {dtype}.")


def _aligned(tensor: Tensor) -> Tensor:
    """With its strides kept, and any lazy negation carried out."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor.resolve_neg()


def _allocate_parafac(*arguments: Any) -> ParafacOutputs:
    inputs = ParafacInputs(*arguments)
    tensors, mask, starts = inputs[:3]
    _expect_type("tensors", tensors.dtype, FLOATS)
    count, sides = tensors.shape[0], check_sides(tensors.shape)
    if sides[0] < max(sides):
        raise ValueError(f"The first mode must be the longest, which it is not in {sides}.")
    if mask is not None:
        _expect("mask", mask, torch.bool, tensors.shape, tensors)
    dtype = torch.promote_types(tensors.dtype, torch.float32)
    shared = starts.shape[:1] == (1,)
    _expect("starts", starts, dtype, [1 if shared else count, None, None, sum(sides)], tensors)
    restarts = check_integer(int(starts.shape[1]), "restarts", 1)
    rank = check_rank(int(starts.shape[2]))
    if work_values(sides, rank, mask is not None) > MAX_WORK_VALUES:
        raise ValueError(
            f"A fit of this tensor at rank {rank}{' with a mask' * (mask is not None)} is past the "
            f"limit of {MAX_WORK_VALUES:,} values in one array. Lower the rank or split the tensor."
        )
    for mode in (*inputs.non_negative, *inputs.fixed):
        check_integer(mode, "A mode", 0, len(sides) - 1)
    if inputs.from_svd and inputs.fixed:
        raise ValueError("A start from singular vectors would replace the fixed modes.")
    check_sweeps(inputs.sweeps)
    check_number(inputs.tolerance, "tolerance", 0, 1)
    check_number(inputs.ridge, "ridge", 0, 1)
    shapes = (rank, sum(sides)), (rank,), (4,)
    return ParafacOutputs(*(starts.new_empty(count, restarts, *shape) for shape in shapes))


def _run_parafac(*arguments: Any) -> ParafacOutputs:
    out, inputs = _allocate_parafac(*arguments), ParafacInputs(*arguments)
    tensors, mask, starts = inputs[:3]
    if tensors.shape[0]:
        inputs = inputs._replace(
            tensors=_aligned(tensors.detach().to(starts.dtype)),
            starts=_dense(starts.detach().resolve_neg()),
        )
        sides, rank = tensors.shape[1:], starts.shape[2]
        select_parafac_backend(tensors.device, sides, rank, mask is not None).parafac(inputs, out)
    return out


def _allocate_float_encode(
    tensors: Tensor, rank: int, sweeps: int, tolerance: float, seed: int
) -> tuple[Tensor, Tensor]:
    _expect_type("tensors", tensors.dtype, NATIVE_FLOATS)
    shape, count = check_tensor_shape(tensors.shape[1:]), tensors.shape[0]
    check_rank(rank)
    check_sweeps(sweeps)
    check_number(tolerance, "tolerance", 0, 1)
    check_integer(seed, "seed", 0, MAX_SEED)
    codes = tensors.new_empty(count, code_bytes(shape, rank), dtype=torch.uint8)
    return codes, tensors.new_empty(count, dtype=torch.float32)


def _run_float_encode(
    tensors: Tensor, rank: int, sweeps: int, tolerance: float, seed: int
) -> tuple[Tensor, Tensor]:
    codes, errors = _allocate_float_encode(tensors, rank, sweeps, tolerance, seed)
    if tensors.shape[0]:
        shape, device = image_shape(tensors), tensors.device
        recipe = float_recipe_for(shape, rank, sweeps, seed, device)
        backend = select_float_backend(device, shape, rank)
        backend.float_encode(_aligned(tensors.detach()), recipe, tolerance, codes, errors)
    return codes, errors


def _allocate_float_batch(
    arena: Tensor,
    classes: Tensor,
    stored: int,
    rank: int,
    index: Tensor,
    new_tensors: Tensor,
    new_labels: Tensor,
    dtype: torch.dtype,
    channels_last: bool,
) -> Batch:
    _check_store(arena, classes, stored, rank, index)
    _expect_type("dtype", dtype, NATIVE_FLOATS)
    _expect_type("new tensors", new_tensors.dtype, NATIVE_FLOATS)
    _expect("new tensors", new_tensors, new_tensors.dtype, [None] * 4, arena)
    _expect("new labels", new_labels, torch.int64, [new_tensors.shape[0]], arena)
    count, shape = index.shape[0], check_tensor_shape(new_tensors.shape[1:])
    if channels_last:
        tensors = _new_channels_last(arena, count, shape, dtype)
    else:
        tensors = arena.new_empty(count, *shape, dtype=dtype)
    return Batch(tensors, index.new_empty(count), index.new_empty(count, dtype=torch.int8))


def _run_float_batch(*arguments: Any) -> Batch:
    out = _allocate_float_batch(*arguments)
    arena, classes, stored, rank, index, new_tensors, new_labels, _, _ = arguments
    if index.shape[0]:
        shape, new_tensors = image_shape(new_tensors), _aligned(new_tensors.detach())
        store = Store(_dense(arena), _dense(classes), stored, shape, Decoder(rank))
        inputs = FloatBatchInputs(store, _dense(index), new_tensors, _dense(new_labels))
        select_float_backend(arena.device, shape, rank).float_batch(inputs, out)
    return out


cp_als = _register(
    "cp_als(Tensor images, int rank, int sweeps) -> Tensor", _run_cp_als, _allocate_cp_als
)
encode = _register(
    "encode(Tensor images, int rank, int sweeps) -> (Tensor, Tensor)", _run_encode, _allocate_encode
)
quantize = _register(
    "quantize(Tensor factors, int[] shape) -> Tensor", _run_quantize, _allocate_quantize
)
reconstruct = _register(
    "reconstruct(Tensor codes, int[] shape, Tensor? index) -> Tensor",
    _run_reconstruct,
    _allocate_reconstruct,
)
sparse_encode = _register(
    "sparse_encode(Tensor images, int inverse_step) -> (Tensor, Tensor)",
    _run_sparse_encode,
    _allocate_sparse_encode,
)
sparse_decode = _register(
    "sparse_decode(Tensor data, Tensor starts, Tensor stops, int[] shape, int inverse_step,"
    " bool levels) -> (Tensor, Tensor, Tensor)",
    _run_sparse_decode,
    _allocate_sparse_decode,
)
batch = _register(
    "batch(Tensor arena, Tensor classes, SymInt stored, int rank, int inverse_step, bool graded,"
    " Tensor index, Tensor new_images, Tensor new_labels, Tensor? crops, Tensor? brightness,"
    " float[] scale, float[] bias, int[] size, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    _run_batch,
    _allocate_batch,
)
policy = _register(
    "policy(Tensor images, Tensor transforms, float[] scale, float[] bias) -> Tensor",
    _run_policy,
    _allocate_policy,
)
parafac = _register(
    "parafac(Tensor tensors, Tensor? mask, Tensor starts, bool from_svd, int[] non_negative,"
    " int[] fixed, int sweeps, float tolerance, float ridge) -> (Tensor, Tensor, Tensor)",
    _run_parafac,
    _allocate_parafac,
)
float_encode = _register(
    "float_encode(Tensor tensors, int rank, int sweeps, float tolerance, int seed)"
    " -> (Tensor, Tensor)",
    _run_float_encode,
    _allocate_float_encode,
)
float_batch = _register(
    "float_batch(Tensor arena, Tensor classes, SymInt stored, int rank, Tensor index,"
    " Tensor new_tensors, Tensor new_labels, ScalarType dtype, bool channels_last)"
    " -> (Tensor, Tensor, Tensor)",
    _run_float_batch,
    _allocate_float_batch,
)
# Random numbers and stored tensors are data, so no gradient flows back to them.
for _name in ("batch", "parafac", "float_encode", "float_batch"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")

"""The tiny comparison with the twin that a device's kernels pass before their first use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdmer.ops import _sparse_format as sparse
from tdmer.ops import _twin_float
from tdmer.ops._backend import Backend, TwinBackend
from tdmer.ops._float_layout import (
    FIRST_RIDGE,
    FloatBatchInputs,
    ParafacInputs,
    ParafacOutputs,
    float_recipe_for,
    random_starts,
)
from tdmer.ops._layout import (
    UNIT,
    Batch,
    BatchInputs,
    Decoder,
    Spans,
    SparseDecoded,
    Store,
    TransformKind,
    code_bytes,
    image_shape,
    recipe_for,
)

# Tuned shapes without and with a work space and extra shared memory, and a general one.
_CASES = (((3, 32, 32), 12), ((3, 64, 64), 24), ((2, 37, 21), 5))
_COUNT, _SWEEPS = 2, 3
# The twin takes a step for every SparseTucker symbol, so these are small: two strips of few
# symbols, and two tiles of every diagonal.
_SPARSE_SHAPE, _NOISE_SHAPE, _INVERSE_STEP = (2, 33, 13), (3, 16, 17), 2990
_POLICY_SHAPES = ((3, 32, 32), (3, 83, 75))  # in shared memory, and in the work space
# With and without the moments, and with a work space and extra shared memory.
_FLOAT_SHAPES, _FLOAT_RANK = ((70, 5, 3), (6, 13, 9), (300, 11, 11)), 5
# Sides, type, whether there is a mask, and the non-negative and the fixed modes. The first uses
# the moments, and the second a work space and extra shared memory.
_PARAFAC_CASES = (
    ((40, 6, 5), torch.float32, False, (), ()),
    ((90, 22, 21), torch.float32, True, (0, 2), ()),
    ((7, 5, 4, 6), torch.float64, True, (), (2,)),
    ((9, 4, 3, 2, 4), torch.float64, False, (0, 1, 2, 3, 4), ()),
)
# With these, a fit settles after five sweeps, and then has a weak component to replace.
_PARAFAC_RANK, _PARAFAC_SWEEPS, _PARAFAC_TOLERANCE = 3, 8, 1.0
_TOLERANCES = {
    "cp_als": 0.01,
    "encode": 0.01,
    "quantize": 0,
    "reconstruct": 1,
    "batch": 1.01,
    "sparse_encode": 0,
    "sparse_decode": 1,
    "policy": 0,
    "parafac": 0.01,
    "float_encode": 0.02,
    "float_batch": 0.1,
}

OPS = frozenset(_TOLERANCES)

Faults = dict[str, str]  # why each of these ops cannot be trusted
_Report = Callable[[Faults, str | None], None]
_Results = dict[str, Tensor]  # by op, each after the ops whose outputs it takes


def find_faults(
    backend: Backend,
    device: torch.device,
    known: Faults | None = None,
    report: _Report = lambda *_: None,
) -> Faults:
    """The ops of `backend` that fail on `device`, with those that are already `known` to.

    A case is repeated with the twin in place of each faulty op, whose outputs would otherwise
    incriminate the later ops. `report` hears the faults so far, and the op to blame for a crash.
    """
    faults = dict(known or {})
    for run, inputs in _cases():
        expected = run(TwinBackend(), *inputs)
        while True:
            trial = _Trial(backend, device, faults, report)
            try:
                fault = trial.first_fault(run, [x.to(device) for x in inputs], expected)
                faults |= fault
            finally:
                report(faults, None)
            if not fault:
                break
            trial.wait()  # raises if the fault has spoilt the context
    return faults


class _Trial:
    """One run of a case. It stands in for the backend, to know which op ran last."""

    def __init__(
        self, backend: Backend, device: torch.device, faults: Faults, report: _Report
    ) -> None:
        self._backend, self._device, self._faults, self._report = backend, device, faults, report
        self._last_op: str | None = None

    def first_fault(
        self, run: Callable[..., _Results], inputs: list[Tensor], expected: _Results
    ) -> Faults:
        name = self._backend.name
        try:
            results = {op: result.float().cpu() for op, result in run(self, *inputs).items()}
        except (RuntimeError, IndexError, ValueError) as error:
            if self._last_op is None or _lacks_memory(error):
                raise  # says nothing about the kernels
            reason = str(error).partition("\n")[0]
            return {self._last_op: f"the {name} {self._last_op} kernel failed ({reason})"}
        for op, result in results.items():
            agrees = torch.allclose(result, expected[op].float(), rtol=0, atol=_TOLERANCES[op])
            if not agrees and op not in self._faults:
                return {op: f"the {name} {op} kernel disagrees with the torch reference"}
        return {}

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def __getattr__(self, op: str) -> Callable[..., None]:
        return getattr(TwinBackend(), op) if op in self._faults else partial(self._launch, op)

    def _launch(self, op: str, *arguments: Any) -> None:
        self.wait()
        self._last_op = op
        self._report(self._faults, op)
        getattr(self._backend, op)(*arguments)
        self.wait()


def _lacks_memory(error: Exception) -> bool:
    """Only torch's allocator has a type for it. Our own runtime and cuBLAS say so in words."""
    words = ("out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(x in str(error) for x in words)


def _cases() -> Iterator[tuple[Callable[..., _Results], tuple[Tensor, ...]]]:
    """Functions that run some ops on a backend, each with its inputs on the CPU."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0), device="cpu")
    for shape, rank in _CASES:
        images = draw(256, (_COUNT, *shape), dtype=torch.uint8)
        # Factors that are whole levels already, so that no backend meets a tie in rounding them.
        levels = draw(-127, 128, (_COUNT, rank, sum(shape)))
        levels[:, :, [0, shape[0], -1]] = 127
        yield _run_cp_ops, (images, levels.float() / 32)

    coarse = draw(256, (_COUNT, _SPARSE_SHAPE[0], 3, 2)).float()
    smooth = torch.nn.functional.interpolate(coarse, _SPARSE_SHAPE[1:], mode="bilinear")
    yield _run_sparse_ops, (smooth.byte(),)
    yield _run_sparse_ops, (draw(256, (_COUNT, *_NOISE_SHAPE), dtype=torch.uint8),)

    for shape in _POLICY_SHAPES:
        images = draw(20, 200, (len(TransformKind), *shape), dtype=torch.uint8)
        yield _run_policy, (images, _every_transform())

    for shape in _FLOAT_SHAPES:
        # With a mean, since no fit at all is nearly as good as the best fit of large pure noise.
        tensors = draw(-64, 192, (_COUNT, *shape)) / 128
        # Any bytes are a code. These have weights near 1.
        codes = draw(256, (_COUNT, _FLOAT_RANK, code_bytes(shape, 1)), dtype=torch.uint8)
        codes[:, :, 1] = 0x3F
        yield _run_float_ops, (tensors.half(), codes.flatten(1))

    for sides, dtype, is_masked, non_negative, fixed in _PARAFAC_CASES:
        factors = [draw(-4, 16, (_COUNT, _PARAFAC_RANK, side)) / 16 for side in sides]
        factors[0][:, 0] *= dtype == torch.float32  # only float64 fits noise reproducibly
        planted = _twin_float.khatri_rao(*factors).sum(1).view(_COUNT, *sides).to(dtype)
        tensors = planted + draw(-8, 9, planted.shape) / 256
        masks = [draw(5, tensors.shape) > 0] * is_masked
        yield partial(_run_parafac, non_negative, fixed), (tensors, *masks)


def _every_transform() -> Tensor:
    """Two transforms for each image, such that each kind comes first once and second once."""
    arguments = {
        TransformKind.SHEAR: (UNIT // 5, -UNIT // 7, 0),
        TransformKind.ROTATE: (UNIT * 4 // 5, UNIT * 3 // 5, 0),
        TransformKind.TRANSLATE: (5, -3, 0),
        TransformKind.SOLARIZE: (100, 0, 0),
        TransformKind.CUTOUT: (-2, 9, 16),
    }
    rows = [(kind, *arguments.get(kind, (7000, 0, 0))) for kind in TransformKind]
    first = torch.tensor(rows, dtype=torch.int32, device="cpu")
    return torch.stack([first, first.roll(1, 0)], dim=1)


def _run_policy(backend: Backend, images: Tensor, transforms: Tensor) -> _Results:
    out = torch.zeros_like(images, dtype=torch.float32, memory_format=torch.channels_last)
    backend.policy(images, transforms, [1.0, 2.0, 3.0], [4.0, 5.0, 6.0], out)
    return {"policy": out}


def _run_parafac(
    non_negative: tuple[int, ...],
    fixed: tuple[int, ...],
    backend: Backend,
    tensors: Tensor,
    mask: Tensor | None = None,
) -> _Results:
    """Factors are not unique, so the tensors that they describe are compared."""
    sides, restarts = tuple(tensors.shape[1:]), 2
    starts = random_starts(
        sides, _PARAFAC_RANK, restarts, 0, non_negative, tensors.device, tensors.dtype
    )
    shapes = (_PARAFAC_RANK, sum(sides)), (_PARAFAC_RANK,), (4,)
    out = ParafacOutputs(*(tensors.new_zeros(_COUNT, restarts, *shape) for shape in shapes))
    options = not fixed, non_negative, fixed, _PARAFAC_SWEEPS, _PARAFAC_TOLERANCE, FIRST_RIDGE
    backend.parafac(ParafacInputs(tensors, mask, starts, *options), out)
    fits = _twin_float.khatri_rao(out.weights[..., None], *out.factors.split(list(sides), dim=3))
    return {"parafac": torch.cat([fits.sum(2), out.reports], dim=2)}


def _run_float_ops(backend: Backend, tensors: Tensor, codes: Tensor) -> _Results:
    """The batch has a raw tensor, two coded ones and a new one, in each layout and type."""
    shape, device = image_shape(tensors), tensors.device
    recipe = float_recipe_for(shape, _FLOAT_RANK, _SWEEPS, 0, device)
    errors, encoded = tensors.new_zeros(_COUNT, dtype=torch.float32), torch.zeros_like(codes)
    backend.float_encode(tensors, recipe, 0.0, encoded, errors)
    decoded = _twin_float.reconstruct(encoded, shape, torch.float32)
    misfits = (decoded - tensors).flatten(1).norm(dim=1) / tensors.float().norm()

    raw, positions = tensors[0].flatten().view(torch.uint8), torch.arange(4, device=device)
    classes = positions.new_tensor([[7, 0, 1, 0, 0, len(raw)]])
    store = Store(
        torch.cat([raw, codes.flatten()]), classes, 1 + _COUNT, shape, Decoder(_FLOAT_RANK)
    )
    batches: list[Tensor] = []
    for layout, dtype in (
        (torch.contiguous_format, torch.float32),
        (torch.channels_last, torch.bfloat16),
        (torch.contiguous_format, torch.float16),
    ):
        values = tensors.new_zeros(len(positions), *shape, dtype=dtype).to(memory_format=layout)
        out = Batch(values, torch.zeros_like(positions), positions.char())
        backend.float_batch(FloatBatchInputs(store, positions, tensors, positions[:_COUNT]), out)
        batches += [part.flatten().float() for part in out]
    return {"float_encode": torch.cat([errors, misfits]), "float_batch": torch.cat(batches)}


def _run_cp_ops(backend: Backend, images: Tensor, factors: Tensor) -> _Results:
    shape, rank = image_shape(images), factors.shape[1]
    codes, errors = images.new_zeros(_COUNT, code_bytes(shape, rank)), factors.new_zeros(_COUNT)
    decoded, fitted = torch.zeros_like(images), torch.zeros_like(factors)
    recipe = recipe_for(shape, rank, _SWEEPS, images.device)
    backend.cp_als(images, recipe, fitted)
    # Factors are not unique, so their fit is compared.
    misfit = torch.einsum("nrc,nrh,nrw->nchw", fitted.split(list(shape), dim=2)) - images
    backend.encode(images, recipe, codes, errors)
    backend.quantize(factors, shape, codes)
    backend.reconstruct(codes, None, decoded)
    return {
        "cp_als": misfit.norm() / images.float().norm(),
        "encode": errors,
        "quantize": codes,
        "reconstruct": decoded,
        "batch": _run_batch(backend, images, codes.flatten(), Decoder(rank), ends_bytes=0),
    }


def _run_sparse_ops(backend: Backend, images: Tensor) -> _Results:
    shape = image_shape(images)
    slots = images.new_zeros(_COUNT, sparse.stream_count(shape), sparse.stream_capacity(shape))
    lengths = images.new_zeros(slots.shape[:2], dtype=torch.int32)
    backend.sparse_encode(images, _INVERSE_STEP, slots, lengths)
    data, sizes = sparse.join_streams(slots, lengths)

    stops = sizes.cumsum(0)
    levels = lengths.new_zeros(_COUNT, *sparse.padded_shape(shape))
    out = SparseDecoded(torch.zeros_like(images), images.new_zeros(_COUNT).bool(), levels)
    backend.sparse_decode(Spans(data, stops - sizes, stops), _INVERSE_STEP, out)
    exact = 2 * torch.cat([levels.flatten(), out.damaged])  # beyond the tolerance

    # As graded codes: the first has its step as it is, and the second a third of it.
    divisors, decoder = data.new_tensor([[1], [3]]), Decoder(0, _INVERSE_STEP, graded=True)
    codes = zip(divisors, data.split(sizes.tolist()), strict=True)
    data = torch.cat([part for code in codes for part in code])
    ends = (sizes + 1).cumsum(0).int().view(torch.uint8)
    return {
        "sparse_encode": torch.cat([slots.flatten(), lengths.flatten()]),
        "sparse_decode": torch.cat([out.images.flatten(), exact]),
        "batch": _run_batch(backend, images, torch.cat([ends, data]), decoder, len(ends)),
    }


def _run_batch(
    backend: Backend, images: Tensor, codes: Tensor, decoder: Decoder, ends_bytes: int
) -> Tensor:
    """A raw image, two coded ones and a new one, with their labels and kinds. One is resized."""
    shape, raw_bytes = image_shape(images), images[0].numel()
    positions = torch.arange(4, device=images.device)
    arena = torch.cat([images[0].flatten(), codes])
    classes = positions.new_tensor([[7, 0, 1, 0, raw_bytes, raw_bytes + ends_bytes]])
    crops = positions.new_tensor([[-2, 3, *shape[1:], 1], [1, 2, 16, 12, 0]] * 2).int()
    store = Store(arena, classes, 1 + _COUNT, shape, decoder)
    scale, bias = [1.0] * shape[0], [0.0] * shape[0]
    inputs = BatchInputs(store, positions, images, positions[:_COUNT], crops, None, scale, bias)
    pixels = images.new_zeros(len(positions), *shape[1:], shape[0], dtype=torch.float32)
    out = Batch(pixels.permute(0, 3, 1, 2), torch.zeros_like(positions), positions.char())
    backend.batch(inputs, out)
    return torch.cat([pixels.flatten(), 2 * out.labels, 2 * out.kinds])  # beyond the tolerance

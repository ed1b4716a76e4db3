"""Feature maps: fits beside TensorLy, codes beside the twin, and reconstruction beside `bmm`."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import tdmer
from bench.ceilings import share
from bench.rig import Rig
from bench.table import Entry, Row, versus
from bench.tensorly_rival import MISSING, default_error, fastest_float_parafac, is_installed
from tdmer import ops
from tdmer.ops import _twin_float
from tdmer.ops._float_layout import DEFAULT_CODE_SWEEPS, DEFAULT_SWEEPS, float_recipe_for
from tdmer.ops._layout import LEVELS, WEIGHT_BYTES, ZERO_POINT, ImageShape, image_shape
from tests.float_cases import feature_maps, store_of

TIMES_TENSORLY, TIMES_THE_TWIN, TIMES_BMM = 50, 3, 2


class Case(NamedTuple):
    shape: ImageShape
    rank: int

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.shape))}, rank {self.rank}"


CASES = (
    Case((256, 14, 14), 8),
    Case((256, 14, 14), 32),
    Case((512, 7, 7), 4),
    Case((2048, 7, 7), 16),
)

QUICK_CASE = Case((32, 4, 4), 3)
_TENSORS, TENSORLY_TENSORS = 32, 4
_GPU_BYTES = 1 << 28


def rows(rig: Rig) -> Iterator[Row]:
    for case in [QUICK_CASE] if rig.quick else CASES:
        maps = feature_maps(2 if rig.quick else _TENSORS, case.shape)
        yield from _fit_rows(rig, case, maps)
        yield _encoding_row(rig, case, rig.filled(maps, _GPU_BYTES))
        yield from _reconstruction_rows(rig, case, rig.filled(maps, _GPU_BYTES))


def _fit_rows(rig: Rig, case: Case, maps: Tensor) -> Iterator[Row]:
    """Each contender gets the fewest sweeps with which it reaches TensorLy's default error."""
    few, batch = maps[:TENSORLY_TENSORS], rig.filled(maps, _GPU_BYTES)
    fit, compare = partial(tdmer.parafac, batch, case.rank), partial(versus, per="tensor")
    work, target = f"parafac, {case}", None if rig.on_gpu else TIMES_TENSORLY
    defaults = f"tdmer's defaults, error {fit().errors[: len(few)].mean():.4f}"
    if not is_installed():
        ours = Entry(defaults, rig.race({0: fit}, rounds=3)[0] / len(batch))
        yield compare(work, ours, [Entry(MISSING)], at_least=target)
        return

    level = default_error(rig, few, case.rank)
    sweeps, error = _sweeps_to_reach(few.to(rig.device), case.rank, level)
    rival = fastest_float_parafac(rig, few, case.rank, level)
    contenders = {"ours": partial(fit, sweeps, tolerance=0), "defaults": fit, "rival": rival.work}
    seconds = rig.race(contenders, rounds=3)
    ours = Entry(f"tdmer, {sweeps} sweeps, error {error:.4f}", seconds["ours"] / len(batch))
    tensorly = Entry(f"{rival.name}, error {-rival.quality:.4f}", seconds["rival"] / len(few))
    yield compare(work, ours, [tensorly], at_least=target)
    yield compare(work, Entry(defaults, seconds["defaults"] / len(batch)), [tensorly])


def _encoding_row(rig: Rig, case: Case, maps: Tensor) -> Row:
    sweeps = 2 if rig.quick else DEFAULT_CODE_SWEEPS // 4
    pieces = [len(maps)] if rig.on_gpu or rig.quick else [8, len(maps)]
    twins = {piece: partial(_encode_with_twin, maps, case.rank, sweeps, piece) for piece in pieces}
    encode = partial(ops.encode_float_cp, maps, case.rank, sweeps, tolerance=0)
    each = {key: x / len(maps) for key, x in rig.race({"ours": encode} | twins, rounds=3).items()}

    with FlopCounterMode(display=False) as counter:
        _encode_with_twin(maps[:1], case.rank, sweeps, 1)
    # The kernels compute only half of the symmetric moments.
    pairs = maps[0, 0].numel()
    operations = counter.get_total_flops() - pairs * (pairs - 1) * case.shape[0]
    return versus(
        f"FloatCP encode, {case}",
        Entry(f"tdmer, {sweeps} sweeps", each["ours"]),
        [Entry(f"torch twin, {piece} at a time", each[piece]) for piece in pieces],
        at_least=None if rig.on_gpu else TIMES_THE_TWIN,
        per="tensor",
        share=share(rig, encode, len(maps), operations, maps[0].nbytes),
    )


def _sweeps_to_reach(maps: Tensor, rank: int, level: float) -> tuple[int, float]:
    for sweeps in itertools.count(1):
        error = tdmer.parafac(maps, rank, sweeps, tolerance=0).errors.mean().item()
        if error <= level or sweeps == DEFAULT_SWEEPS:
            break
    return sweeps, error


def _encode_with_twin(maps: Tensor, rank: int, sweeps: int, piece: int) -> None:
    """In float32, which is faster than the float64 that the twin uses as a backend."""
    shape = image_shape(maps)
    recipe = float_recipe_for(shape, rank, sweeps, 0, maps.device)
    for part in maps.split(piece):
        codes = part.new_empty(len(part), ops.float_code_bytes(shape, rank), dtype=torch.uint8)
        _twin_float.float_encode(part, recipe, 0, codes, part.dtype)


def _reconstruction_rows(rig: Rig, case: Case, maps: Tensor) -> Iterator[Row]:
    """Both sides gather a batch of codes in a shuffled order."""
    codes, _ = ops.encode_float_cp(maps, case.rank, sweeps=5)
    index = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0)).to(rig.device)
    store, values = store_of(maps[:0], codes), math.prod(case.shape)
    for dtype in (torch.float32, torch.bfloat16):
        contenders = {
            precision: partial(reconstruct_with_bmm, codes, index, case.shape, precision, dtype)
            for precision in {torch.float32, dtype}
        }
        ours = partial(ops.float_batch, store, index, dtype=dtype, validate=False)
        each = {k: x / len(index) for k, x in rig.race({"ours": ours} | contenders, 5).items()}
        moved = codes[0].nbytes + values * dtype.itemsize
        yield versus(
            f"Reconstruction, {case}, {_name(dtype)}",
            Entry("tdmer", each["ours"]),
            [Entry(f"torch.bmm, {_name(precision)}", each[precision]) for precision in contenders],
            at_least=None if rig.on_gpu else TIMES_BMM,
            per="tensor",
            share=share(rig, ours, len(index), 2 * case.rank * values, moved),
        )


def reconstruct_with_bmm(
    codes: Tensor, index: Tensor, shape: ImageShape, precision: torch.dtype, dtype: torch.dtype
) -> Tensor:
    components = codes[index].unflatten(1, (-1, WEIGHT_BYTES + sum(shape)))
    weights = components[:, :, :WEIGHT_BYTES].contiguous().view(torch.bfloat16).to(precision)
    a, b, c = components[:, :, WEIGHT_BYTES:].to(precision).sub_(ZERO_POINT).split(shape, dim=2)
    pairs = _twin_float.khatri_rao(b * (weights / LEVELS**3), c)
    return torch.bmm(a.mT, pairs).to(dtype).unflatten(2, shape[1:])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

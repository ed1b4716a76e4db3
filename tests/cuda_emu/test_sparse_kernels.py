"""SparseTucker's CUDA kernels under every schedule and plan of the emulated device."""

import pytest
import torch

from tdmer import _native
from tdmer.ops import _sparse_format as f
from tdmer.ops import _twin_sparse
from tdmer.ops._layout import Spans
from tdmer.ops._native_backend import _BATCH, _SPARSE_DECODE, _SPARSE_ENCODE
from tests.cuda_emu.comparisons import padded_crops, resized_crops
from tests.cuda_emu.emulator import LARGEST_SHARED_BYTES, ORDERS, SMALLEST_SHARED_BYTES
from tests.cuda_emu.sparse_comparisons import (
    Case,
    codes_of,
    compare_batch,
    compare_decode,
    compare_encode,
)

CIFAR = Case((3, 32, 32))
FINEST = 1 << 14
CASES = (
    CIFAR,
    Case((1, 1, 1), count=19),  # more streams than one block has warps or teams
    Case((2, 75, 19), count=2, inverse_step=FINEST),
    Case((4, 15, 50), count=2, inverse_step=1),
    Case((5, 40, 7), count=2, inverse_step=FINEST),
)
DEVICES = (
    {"order": "forward", "max_blocks": 1, "shared_bytes": SMALLEST_SHARED_BYTES},
    {"order": "reverse", "multiprocessors": 1},
    {"order": "random"},
)


@pytest.mark.parametrize("device", DEVICES, ids=ORDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_encode_and_decode_are_one_launch_each_and_exact(gpu, case, device):
    with gpu.configured(**device):
        compare_encode(case)
        assert not compare_decode(case).any()
    assert gpu.take_record().launches == 2


def test_a_code_may_list_more_lengths_than_a_warp_has_lanes(gpu):
    assert not compare_decode(Case((1, 35 * 32, 1), count=1)).any()


def test_blocks_too_dense_for_the_fast_path_are_read_all_the_same(gpu):
    """Some outrun a window with their escapes, and some only the staged bytes."""
    case, model = Case((1, 16, 256)), f.tables_on(torch.device("cpu"))
    random = torch.Generator().manual_seed(0)
    # Entries spread evenly over about five octaves take a little over four bits a token.
    octaves = 5 + 0.6 * torch.rand(24, 16, 1, 1, 1, generator=random)
    core = (2 ** (octaves * torch.rand(24, 16, 1, f.TILE, f.TILE, generator=random))).int() - 1
    levels = _twin_sparse.choose_levels(f.to_diagonals(core << f.FRACTION_BITS), model)
    data, sizes = _twin_sparse.write_streams(levels, model)
    starts = data.shape[1] * torch.arange(len(data))
    assert not compare_decode(case, Spans(data.flatten(), starts, starts + sizes)).any()


def test_the_model_is_as_the_kernels_assume():
    model = f.tables_on(torch.device("cpu"))
    assert 0 <= model.weights.min() <= model.weights.max() <= 255
    assert min(model.priors.min(), model.prices.min()) >= 0
    assert (model.frequencies[:, f.ESCAPE] == 1).all()


@pytest.mark.parametrize("order", ORDERS)
def test_damage_in_any_byte_gets_the_same_verdict(gpu, order):
    case = Case((2, 33, 9), count=2, inverse_step=683)
    data, _, stops = codes_of(case)
    code = data[: stops[0]]
    flips = torch.eye(len(code), dtype=torch.uint8) << 3 * ORDERS.index(order)
    variants = torch.cat([code[None], code ^ flips])
    starts = len(code) * torch.arange(len(variants))
    with gpu.configured(order=order):
        damaged = compare_decode(case, Spans(variants.flatten(), starts, starts + len(code)))
    assert damaged.any()
    assert not damaged[0]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("case", "multiprocessors", "shared_bytes", "threads", "blocks"),
    [
        (CIFAR, 132, LARGEST_SHARED_BYTES, 256, 35),  # a block for each image
        (CIFAR, 1, LARGEST_SHARED_BYTES, 256, 2),  # four crews in a block
        (Case((1, 40, 21)), 1, LARGEST_SHARED_BYTES, 256, 2),  # two crews of two teams
        (Case((4, 70, 18), count=2), 2, SMALLEST_SHARED_BYTES, 192, 2),  # canvases in the workspace
        (Case((1, 300, 3), count=2), 2, LARGEST_SHARED_BYTES, 512, 35),  # more strips than teams
    ],
    ids=str,
)
def test_batch_is_one_launch_under_every_plan(
    gpu, case, multiprocessors, shared_bytes, threads, blocks, order
):
    crops = padded_crops(case.shape) + resized_crops(case.shape)
    with gpu.configured(order=order, multiprocessors=multiprocessors, shared_bytes=shared_bytes):
        compare_batch(case, crops)
    assert gpu.take_record()[:3] == (1, blocks, threads)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.uint8, (17, 131)),
        (torch.float32, (1, 1)),
        (torch.bfloat16, (95, 64)),
        (torch.float16, None),
    ],
)
def test_batch_writes_every_output_of_any_size_and_type(gpu, dtype, size):
    compare_batch(Case((3, 33, 20)), None, dtype, size)


@pytest.mark.parametrize(
    ("crop", "tiles"),
    [
        ([0, 0, 80, 40, 0], 15),
        ([32, 0, 32, 40, 0], 6),
        ([31, 20, 2, 12, 1], 8),  # a stream is read from its start up to the crop's right edge
        ([70, -30, 50, 31, 0], 1),
        ([80, 0, 5, 40, 0], 0),
    ],
)
def test_batch_parses_only_what_a_crop_needs_and_only_once(gpu, crop, tiles):
    compare_batch(Case((1, 80, 40)), [crop], sources=[1])
    passes = gpu.take_record().barriers
    tables_loaded = 1
    in_teams = sum(count for site, count in passes.items() if site.startswith("sparse_team"))
    assert in_teams == tables_loaded + tiles


def workspace_bytes(gpu, op, shape, count):
    with gpu.configured(multiprocessors=132):
        return _native.Kernels(gpu.table_address).workspace_bytes(op, (*shape, 0, 2990), count, 1)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (_SPARSE_ENCODE, (3, 32, 32)),
        (_SPARSE_ENCODE, (1024, 16, 16384)),
        (_SPARSE_ENCODE, (4, 4096, 16384)),
        (_BATCH, (4, 1024, 1024)),
    ],
)
def test_the_workspace_is_bounded(gpu, op, shape):
    (size,) = {workspace_bytes(gpu, op, shape, count) for count in (10**4, 10**10)}
    assert 0 < size <= 512 << 20


@pytest.mark.parametrize("op", (_BATCH, _SPARSE_DECODE))
@pytest.mark.parametrize("side", (32, 64, 224))
def test_decoding_the_usual_shapes_needs_no_workspace(gpu, op, side):
    assert workspace_bytes(gpu, op, (3, side, side), 10**4) == 0


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 70, 20)])
def test_batch_divides_each_graded_codes_step(gpu, shape):
    compare_batch(Case(shape, count=4), None, sources=[1, 2, 3, 4, 0], divisors=[1, 3, 9, 0])

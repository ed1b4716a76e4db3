"""CP-ALS, quantisation, reconstruction and encoding, on every backend."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tdmer
from tdmer.ops._backends import TWIN, use_backend
from tdmer.ops._cp import decode, encode_cp
from tests.photos import TUNED_RANKS, photo_crops, psnr

shapes = st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(1, 70))
ranks = st.integers(1, 36)
EXTREMES = [((4, 1024, 3), 5), ((1, 2, 1024), 7), ((2, 9, 11), 128), ((3, 130, 150), 33)]


def product(factors):
    rows = [factor.cpu().double() for factor in factors.factors]
    return torch.einsum("ncr,nhr,nwr->nchw", *rows)


def pack(weights, columns):
    """Codes from halves (N, R) and integers (N, R, C + H + W), as in docs/reference/formats.md."""
    halves = np.asarray(weights, "<f2")[..., None].view(np.uint8)
    rows = np.concatenate([halves, (np.asarray(columns) + 128).astype(np.uint8)], axis=2)
    return torch.from_numpy(rows).flatten(1)


def check_first_sweeps(device, shape, rank, sweeps):
    images = photo_crops(2, shape)
    ours = product(tdmer.cp_als(images.to(device), rank, sweeps))
    with use_backend(TWIN):
        twin = product(tdmer.cp_als(images, rank, sweeps))
    assert (ours - twin).square().mean().sqrt() < 0.1


@settings(max_examples=20)
@given(shapes, ranks, st.sampled_from([1, 2, 6]))
def test_sweeps_match_the_twin(backend, shape, rank, sweeps):
    check_first_sweeps(backend.device, shape, rank, sweeps)


@pytest.mark.parametrize(("shape", "rank"), EXTREMES)
def test_sweeps_match_the_twin_at_the_limits(backend, shape, rank):
    check_first_sweeps(backend.device, shape, rank, 2)


@pytest.mark.parametrize(("side", "count"), [(32, 20), (64, 3), (224, 1)])
def test_encoding_is_as_good_as_the_twins(backend, side, count):
    images, rank = photo_crops(count, (3, side, side)), TUNED_RANKS[side]
    codes, errors = encode_cp(images.to(backend.device), rank)
    with use_backend(TWIN):
        twin_codes, twin_errors = encode_cp(images, rank)
        ours, twin = (decode(x.cpu(), images.shape[1:], rank) for x in (codes, twin_codes))
    assert psnr(images, ours) == pytest.approx(psnr(images, twin), abs=0.1)
    # ALS amplifies rounding: one smooth crop in thirty differs by over 3%, either way.
    differences = (errors.cpu() / twin_errors - 1).abs()
    assert differences.median() < 0.01
    assert differences.max() < 0.1


@settings(max_examples=15)
@given(shapes, ranks)
def test_the_error_is_that_of_the_decoded_image(backend, shape, rank):
    images = photo_crops(2, shape).to(backend.device)
    codes, errors = encode_cp(images, rank, sweeps=5)
    assert codes.shape == (2, (sum(shape) + 2) * rank)
    residual = images.double() - decode(codes, shape, rank)
    expected = residual.flatten(1).norm(dim=1) / images.double().flatten(1).norm(dim=1).clamp_min(1)
    torch.testing.assert_close(errors, expected.float(), rtol=2e-3, atol=1e-5)


@settings(max_examples=25)
@given(shapes, ranks, st.sampled_from([1e-6, 3, 100, 1000, 60000]))
@example((4, 1024, 3), 5, 100)
@example((1, 2, 1024), 128, 1000)
def test_reconstruction_is_the_rounded_product(backend, shape, rank, largest_weight):
    random = np.random.default_rng(rank)
    weights = (random.uniform(-1, 1, (3, rank)) * largest_weight).astype(np.float16)
    columns = random.integers(-128, 128, (3, rank, sum(shape)))
    parts = np.split(columns / 127, np.cumsum(shape[:2]), axis=2)
    exact = np.einsum("nr,nrc,nrh,nrw->nchw", weights.astype(float), *parts, optimize=True)
    index = [2, 0, 2, 1]
    decoded = decode(pack(weights, columns).to(backend.device), shape, rank, index).cpu().numpy()
    assert np.abs(decoded - exact[index].clip(0, 255)).max() < 0.9


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_clip(backend, weight):
    codes = pack([[weight]], [[[1, 1, 0, -1, 5]]]).to(backend.device)
    expected = {np.inf: [255, 0, 0], -np.inf: [0, 0, 255]}.get(weight, [0, 0, 0])
    assert decode(codes, (1, 3, 1), 1).flatten().tolist() == expected


@settings(max_examples=15)
@given(shapes, ranks, st.sampled_from([1e-3, 0.02, 1, 30]))
def test_quantisation_rounds_each_column_to_its_peak(backend, shape, rank, size):
    generator = torch.Generator().manual_seed(rank)
    columns = [size * (2 * torch.rand(2, side, rank, generator=generator) - 1) for side in shape]
    columns[1][0, :, 0] = 0
    weights = 0.5 + torch.rand(2, rank, generator=generator)
    factors = tdmer.CPFactors(weights.to(backend.device), [x.to(backend.device) for x in columns])
    rows = tdmer.quantize(factors).data.cpu().view(2, rank, -1)

    peaks = [column.abs().amax(1, keepdim=True) for column in columns]
    levels = torch.cat([127 * c / p for c, p in zip(columns, peaks, strict=True)], 1).nan_to_num()
    assert (rows[:, :, 2:] - 128.0 - levels.mT).abs().max() < 0.5001
    stored = rows[:, :, :2].flatten().clone().view(torch.float16).view(2, rank).float()
    expected = weights * (peaks[0] * peaks[1] * peaks[2])[:, 0]
    torch.testing.assert_close(stored, expected, rtol=2**-11 + 1e-6, atol=2**-25)


@pytest.mark.parametrize(
    ("shape", "rank"), [((3, 32, 32), 12), ((1, 1, 1), 1), ((3, 1, 1), 12), ((4, 5, 40), 128)]
)
def test_flat_images_come_back_exactly(backend, shape, rank):
    greys = torch.tensor([0, 1, 127, 128, 254, 255], dtype=torch.uint8, device=backend.device)
    images = greys[:, None, None, None].expand(-1, *shape)
    codes = tdmer.compress(images, tdmer.CP(rank))
    assert torch.equal(codes.decode(), images)
    assert codes.errors.tolist() == [0] * len(greys)
    assert torch.equal(tdmer.reconstruct(tdmer.quantize(tdmer.cp_als(images, rank))), images)


def test_patterns_that_smooth_grey_components_miss_are_found(backend):
    images = torch.zeros(4, 3, 32, 32, dtype=torch.uint8)
    images[0, :, ::2, ::2] = images[0, :, 1::2, 1::2] = 255  # a chessboard
    images[1, 0, :, ::2] = images[1, 1, :, 1::2] = 200  # stripes of constant brightness
    images[2, 2, 17, 5] = 255
    images[3] = torch.tensor([250, 3, 77])[:, None, None]
    decoded = tdmer.compress(images.to(backend.device), tdmer.CP(12)).decode().cpu()
    assert (decoded.int() - images).abs().max() <= 1


def test_bytes_depend_on_the_image_alone(backend):
    images = photo_crops(7, (3, 20, 28)).to(backend.device)
    expected, _ = encode_cp(images, 6, sweeps=8)
    wide = images.repeat_interleave(2, dim=3)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            for view, rows in (
                (images[4:5], [4]),
                (images.flip(0), [6, 5, 4, 3, 2, 1, 0]),
                (images[1::3].contiguous(memory_format=torch.channels_last), [1, 4]),
                (wide[:2, :, :, ::2], [0, 1]),
                (images[3].expand(2, -1, -1, -1), [3, 3]),
            ):
                assert torch.equal(encode_cp(view, 6, sweeps=8)[0], expected[rows])
    finally:
        torch.set_num_threads(threads)


def test_empty_batches(backend):
    images = torch.zeros(0, 3, 8, 9, dtype=torch.uint8, device=backend.device)
    quantized = tdmer.quantize(tdmer.cp_als(images, 4))
    assert (len(quantized), quantized.nbytes) == (0, 0)
    assert tdmer.reconstruct(quantized).shape == images.shape
    codes, errors = encode_cp(images, 4)
    assert (codes.shape, errors.shape) == ((0, 88), (0,))


def test_the_op_decodes_a_position_out_of_range_as_black(backend):
    codes = pack([[255]], [[[127] * 5]]).to(backend.device)
    index = torch.tensor([0, 1, -1, 2**62, -(2**63)], device=backend.device)
    images = torch.ops.tdmer.reconstruct(codes, (1, 2, 2), index)
    assert images.flatten(1).tolist() == [[255] * 4] + [[0] * 4] * 4

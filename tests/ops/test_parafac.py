"""The fit of float tensors, on every backend."""

import itertools

import numpy as np
import pytest
import torch

import tdmer
from tdmer import ops
from tdmer.ops._backends import TWIN, use_backend
from tests.float_cases import factor_match, observed, planted, planted_parts, relative_errors

SHAPES = [(37, 5, 6), (5, 37, 6), (5, 6, 37), (9, 11, 10), (3, 19, 18)]  # two have no moments
SHAPES += [(70, 3, 2, 5), (4, 3, 6, 2, 5), (3, 2, 3, 4, 1, 3)]


def rows_of(factors):
    return torch.cat(
        [*factors.factors, factors.errors[:, None, None].expand(-1, 1, factors.rank)], 1
    )


def above_a_baseline(count, shape, offset, slope, seed=0):
    signal, factors = planted_parts(count, shape, [1, 1, 1], noise=0.01, seed=seed)
    size = np.sqrt(np.square(signal).mean())
    baseline = offset * size * (1 + slope * np.linspace(0, 1, shape[-1]))
    return torch.tensor(signal + baseline), factors


@pytest.mark.parametrize("shape", SHAPES)
def test_a_few_sweeps_match_the_twin(backend, shape):
    tensors = planted(2, shape, 8, noise=0.1)
    factors = tdmer.parafac(tensors.to(backend.device), 5, sweeps=4)
    with use_backend(TWIN):
        expected = tdmer.parafac(tensors, 5, sweeps=4)
    assert [factor.shape for factor in factors.factors] == [(2, side, 5) for side in shape]
    assert relative_errors(factors.to_tensor(), expected.to_tensor()).max() < 1e-3
    true_errors = relative_errors(factors.to_tensor(), tensors).float()
    torch.testing.assert_close(factors.errors.cpu(), true_errors, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(40, 5, 6), (9, 11, 10)])
def test_a_planted_tensor_is_recovered(backend, shape):
    assert tdmer.parafac(planted(2, shape, 4).to(backend.device), 4).errors.max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "share"), [((30, 25, 20), 1), ((60, 8, 6), 1), ((30, 25, 20), 0.7)]
)
def test_small_components_are_recovered(backend, shape, share):
    """A random start finds hardly any of these, and with gaps nor does a plain SVD."""
    count = 1 if backend.name == "emulated" else 5
    tensors, factors = planted_parts(count, shape, [1, 0.1, 0.03, 0.01], noise=0.001)
    tensors = torch.tensor(tensors, dtype=torch.float32, device=backend.device)
    fits = tdmer.parafac(tensors, 4, mask=None if share == 1 else observed(shape, share))
    for number, (_, found) in enumerate(fits):
        assert factor_match(found, [factor[number] for factor in factors]) > 0.99


@pytest.mark.parametrize("options", [{}, {"non_negative": True, "mask": observed((160, 90, 75))}])
def test_threads_that_share_a_large_tensor_change_nothing(threads, options):
    tensors, fits = planted(1, (160, 90, 75), 3).abs(), []
    for count in (1, 3):
        threads(count)
        fits.append(rows_of(tdmer.parafac(tensors, 7, sweeps=1, **options)))
    assert torch.equal(*fits)


@pytest.mark.parametrize("shape", [(37, 5, 6), (9, 11, 10)])
def test_a_fit_depends_on_neither_batch_nor_threads_nor_strides(backend, threads, shape):
    tensors = planted(3, shape, 8, noise=0.1).to(backend.device)
    threads(2)
    together = rows_of(tdmer.parafac(tensors, 5, sweeps=6))
    threads(1)
    spaced = tensors.repeat_interleave(2, dim=3)[..., ::2]
    for batch in (tensors, tensors.to(memory_format=torch.channels_last), spaced):
        assert torch.equal(rows_of(tdmer.parafac(batch[2:], 5, sweeps=6)), together[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats_are_read_exactly(backend, dtype):
    tensors = planted(1, (37, 5, 6), 3).to(backend.device)
    scales = tensors.new_tensor([1, 1e-6])[:, None, None, None]  # the second makes subnormal halves
    tensors = (tensors * scales).to(dtype)
    expected = rows_of(tdmer.parafac(tensors.float(), 3, sweeps=3))
    for batch in (tensors, tensors.to(memory_format=torch.channels_last)):
        assert torch.equal(rows_of(tdmer.parafac(batch, 3, sweeps=3)), expected)


@pytest.mark.parametrize("shape", [(9, 8, 7), (30, 4, 5)])
def test_float64_keeps_its_range_and_precision(backend, shape):
    tensors = torch.from_numpy(planted_parts(1, shape, [1, 1, 1], noise=0)[0]).to(backend.device)
    for scale in (1e250, 1e-250):
        fit = tdmer.parafac(tensors * scale, 3)
        assert fit.weights.dtype == torch.float64
        assert relative_errors(fit.to_tensor() / scale, tensors) < 1e-10
        assert fit.errors < 1e-10


def test_every_scale_gives_the_same_fit(backend):
    tensor = planted(1, (20, 4, 5), 3, noise=0.2)
    peaks = torch.tensor([1, 1e-37, 1e-20, 1e20, 1e38])[:, None, None, None]
    tensors = (tensor / tensor.abs().max() * peaks).to(backend.device)
    factors = tdmer.parafac(tensors, 3, sweeps=5)
    codes, errors = ops.encode_float_cp(tensors, 3, sweeps=5)
    decoded = ops.decode_float_cp(codes, (20, 4, 5))
    for fits, reported in ((factors.to_tensor(), factors.errors.cpu()), (decoded, errors.cpu())):
        assert reported[0] < 0.4
        for found in (reported, relative_errors(fits, tensors)):
            assert (found - reported[0]).abs().max() < 2e-3


def test_the_ends_of_the_range_give_finite_factors(backend):
    signs = planted(1, (20, 4, 5), 1).sign()
    tensors = torch.cat([signs * torch.finfo().max, signs * 1e-44]).to(backend.device)
    factors = tdmer.parafac(tensors, 1, sweeps=10)
    assert rows_of(factors).isfinite().all()
    assert factors.errors.max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "rank"),
    [((1, 1, 1), 3), ((12, 1, 1), 2), ((1, 7, 6), 9), ((20, 2, 2), 9), ((3, 2, 2), 40)],
)
def test_degenerate_tensors_get_a_close_fit(backend, shape, rank):
    """Each rank is enough for any tensor of its shape."""
    spike = torch.zeros(1, *shape)
    spike[0, -1, -1, -1] = -5
    tensors = torch.cat([planted(1, shape, 9), torch.full_like(spike, 3), spike, 0 * spike])
    factors = tdmer.parafac(tensors.to(backend.device), rank, sweeps=15)
    codes, errors = ops.encode_float_cp(tensors.to(backend.device), rank, sweeps=15)
    decoded = ops.decode_float_cp(codes, shape)
    assert relative_errors(factors.to_tensor()[:3], tensors[:3]).max() < 0.01
    assert relative_errors(decoded[:3], tensors[:3]).max() < 0.03
    assert not (factors.to_tensor()[3].any() or decoded[3].any() or factors.errors[3] or errors[3])


@pytest.mark.parametrize(
    ("shape", "share", "dtype", "offset"),
    [
        ((14, 12, 10), 1, torch.float32, 3e3),
        ((14, 12, 10), 0.7, torch.float32, 3e3),
        ((60, 8, 7), 1, torch.float32, 3e3),
        ((9, 8, 7, 6), 1, torch.float32, 3e3),
        ((14, 12, 10), 1, torch.float64, 3e4),
        ((60, 8, 7), 1, torch.float64, 1e7),
        ((14, 12, 10), 0.7, torch.float64, 1e7),
    ],
)
@pytest.mark.parametrize("slope", [0, 1])
def test_components_are_recovered_above_a_large_baseline(
    backend, shape, share, dtype, offset, slope
):
    """The baseline is one more component. The error left is that of the planted noise."""
    count = 1 if backend.name == "emulated" else 6
    tensors, factors = above_a_baseline(count, shape, offset, slope)
    tensors = tensors.to(backend.device, dtype)
    fits = tdmer.parafac(tensors, 4, mask=None if share == 1 else observed(shape, share))
    assert fits.converged.all() and fits.errors.max() < 0.02 / offset
    for number, (_, found) in enumerate(fits):
        assert factor_match([x[:, 1:] for x in found], [x[number] for x in factors]) > 0.99


@pytest.mark.parametrize("seed", [334, 538, 640])
def test_a_guess_that_beats_the_fit_from_it_is_finished(backend, seed):
    """With these seeds, the fit that follows the guess at the hidden values gets stuck."""
    shape, offset = (14, 12, 10), 300
    tensors, _ = above_a_baseline(1, shape, offset, slope=1, seed=seed)
    fit = tdmer.parafac(tensors.to(backend.device, torch.float32), 4, mask=observed(shape))
    assert fit.converged and fit.errors < 0.01 / offset


def test_a_large_offset_does_not_spoil_the_fit(backend):
    """Its moments are singular to float32's precision."""
    tensors = 1000 + torch.randn(16, 100, 1, 9, generator=torch.Generator().manual_seed(0))
    count = 1 if backend.name == "emulated" else len(tensors)
    assert tdmer.parafac(tensors[:count].to(backend.device), 9).errors.max() < 0.005


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_tensor_that_is_not_finite_is_named_and_spares_its_neighbours(backend, value):
    tensors = planted(3, (20, 4, 5), 3).to(backend.device)
    expected, _ = ops.encode_float_cp(tensors, 3, sweeps=2)
    tensors[1, -1, -1, -1] = value
    for fit in (tdmer.parafac, ops.encode_float_cp):
        with pytest.raises(ValueError, match="Tensor 1 holds NaN or infinity"):
            fit(tensors, 3, sweeps=2)
    codes, errors = ops.encode_float_cp(tensors, 3, sweeps=2, validate=False)
    assert torch.equal(codes[::2], expected[::2])
    assert errors.isnan().tolist() == [False, True, False]
    assert not ops.decode_float_cp(codes, (20, 4, 5))[1].any()


def test_many_bad_tensors_make_a_short_message():
    with pytest.raises(ValueError, match="Tensors 0, 1, 2, 3, 4 and 4 more hold"):
        tdmer.parafac(torch.full((9, 2, 2, 2), torch.nan), 1)


def test_sweeps_tolerance_and_seed_take_effect(backend):
    tensors = planted(1, (20, 6, 5), 12).to(backend.device)

    def error(**options):
        return tdmer.parafac(tensors, 5, **options).errors.item()

    errors = [error(sweeps=sweeps, tolerance=0) for sweeps in (1, 3, 10, 30)]
    assert all(later < earlier for earlier, later in itertools.pairwise(errors))
    assert error(tolerance=1) == error(sweeps=50, tolerance=1) > errors[3]  # both stop early
    assert error(sweeps=1, init="random", seed=1) != error(sweeps=1, init="random")
    for options, report in (({"sweeps": 3}, (3, False)), ({"tolerance": 1}, (10, True))):
        fit = tdmer.parafac(tensors, 5, **options)
        assert fit.sweeps.item() <= report[0] and fit.converged.item() == report[1]


def test_the_fit_leaves_no_trace():
    tensors, state = planted(2, (8, 4, 5), 2).requires_grad_(), torch.get_rng_state()
    before = tensors.detach().clone()
    assert not tdmer.parafac(tensors, 2).to_tensor().requires_grad
    assert torch.equal(tensors, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert tdmer.parafac(tensors[:0], 2).to_tensor().shape == (0, 8, 4, 5)


def test_factors_give_a_shape_that_no_image_may_have():
    assert tdmer.parafac(planted(1, (2048, 2, 3), 1), 1, sweeps=1).image_shape == (2048, 2, 3)


def test_a_rank_past_the_kernels_uses_the_twin_and_says_so():
    with pytest.warns(RuntimeWarning, match="float tensors of up to 16,777,216 values"):
        assert tdmer.parafac(planted(1, (4, 3, 2), 2), 129, sweeps=5).errors < 0.01


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tensors": [[1.0]]}, TypeError, "Stack them"),
        ({"tensors": torch.ones(1, 2, 2, 2).long()}, TypeError, "Convert them"),
        ({"tensors": np.ones((1, 2, 2, 2), dtype=complex)}, TypeError, "must be real"),
        ({"tensors": torch.ones(1, 2, 2, 2).to_sparse()}, TypeError, "to_dense"),
        ({"tensors": torch.ones(2, 2)}, ValueError, r"3 to 6 modes, not \(2, 2\).$"),
        ({"tensors": torch.ones([1] * 8)}, ValueError, "3 to 6 modes"),
        ({"tensors": torch.ones(2, 2, 2)}, ValueError, r"tensors\[None\]"),
        ({"tensors": torch.ones(1, 2, 0, 2)}, ValueError, "positive sizes"),
        ({"tensors": torch.ones(1).expand(1, 1024, 1024, 1024)}, ValueError, "size limit"),
        ({"rank": 0}, ValueError, "rank must be"),
        ({"sweeps": 0}, ValueError, "sweeps must be"),
        ({"tolerance": -1}, ValueError, "tolerance must be"),
        ({"seed": 0.5}, TypeError, "seed must be"),
        ({"mask": torch.ones(3, 2, 2)}, ValueError, "does not fit"),
        ({"mask": torch.full((2, 2, 2), 0.5)}, ValueError, "cannot weight"),
        ({"mask": torch.zeros(2, 2, 2)}, ValueError, "Tensor 0 has no observed value"),
        ({"tensors": np.ma.masked_all((1, 2, 2, 2))}, ValueError, "no observed value"),
        ({"non_negative": [3]}, ValueError, "A mode in non_negative must be"),
        ({"non_negative": 1}, TypeError, "list of modes"),
        ({"restarts": 0}, ValueError, "restarts must be"),
        ({"init": "hosvd"}, ValueError, "init must be"),
        ({"init": [torch.ones(2, 2)] * 3}, ValueError, "init needs factors of the shapes"),
        ({"init": [torch.ones(2, 1) / 0] * 3}, ValueError, "real and finite"),
        ({"fixed_modes": [0]}, ValueError, "Pass them as init"),
        ({"init": [torch.ones(2, 1)] * 3, "fixed_modes": range(3)}, ValueError, "nothing to fit"),
        ({"init": [torch.zeros(2, 1)] * 3, "fixed_modes": [1]}, ValueError, "column of zeros"),
        (
            {"tensors": torch.ones(1, 40, 40, 40), "rank": 1024, "mask": True},
            ValueError,
            "Lower the rank",
        ),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        tdmer.parafac(**{"tensors": torch.ones(1, 2, 2, 2), "rank": 1} | change)

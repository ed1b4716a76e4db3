"""The fit of float tensors, on every backend. TensorLy is the outside check."""

import itertools

import numpy as np
import pytest
import tensorly
import torch
from tensorly import datasets, decomposition

import tdmer
from tdmer import ops
from tdmer.ops._backends import TWIN, use_backend
from tests.float_cases import feature_maps, planted, relative_errors

pytestmark = pytest.mark.filterwarnings("ignore:Trying to compute SVD")

SHAPES = [(37, 5, 6), (5, 37, 6), (5, 6, 37), (9, 11, 10), (3, 19, 18)]  # two have no moments


def rows_of(factors):
    return torch.cat(
        [*factors.factors, factors.errors[:, None, None].expand(-1, 1, factors.rank)], 1
    )


def tensorly_error(array, rank):
    fit = tensorly.cp_to_tensor(decomposition.parafac(array, rank, random_state=0))
    return np.linalg.norm(fit - array) / np.linalg.norm(array)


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


def test_feature_maps_are_fitted_as_well_as_by_tensorly():
    maps = feature_maps(4, (128, 7, 7))
    expected = np.mean([tensorly_error(array, 8) for array in maps.numpy()])
    assert tdmer.parafac(maps, 8).errors.mean() < 1.002 * expected


@pytest.mark.parametrize(
    ("load", "rank"),
    [
        (datasets.load_covid19_serology, 3),
        (datasets.load_covid19_serology, 8),
        pytest.param(datasets.load_indian_pines, 4, marks=pytest.mark.exhaustive),
    ],
)
def test_tensorlys_own_data_is_fitted_as_well_as_by_tensorly(load, rank):
    array = np.asarray(load().tensor, dtype=np.float64)
    errors = tdmer.parafac(array.astype(np.float32)[None], rank).errors
    assert errors.item() < 1.005 * tensorly_error(array, rank)


@pytest.mark.parametrize("library", ["numpy", "pytorch"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # NumPy's, about torch's __array_wrap__
def test_an_item_works_in_tensorlys_functions(library):
    factors = tdmer.parafac(planted(2, (6, 20, 5), 3, noise=0.1), 3)
    with tensorly.backend_context(library):
        fit = tensorly.cp_to_tensor(factors[1])
    torch.testing.assert_close(torch.as_tensor(fit), factors.to_tensor()[1])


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


def test_float64_keeps_its_range_and_precision():
    factors = [
        torch.randn(side, 3, generator=torch.Generator().manual_seed(side)) for side in (9, 8, 7)
    ]
    tensor = torch.einsum("ir,jr,kr->ijk", *(factor.double() for factor in factors))
    fit = tdmer.parafac((tensor * 1e250).numpy()[None], 3, tolerance=0)
    assert fit.weights.dtype == torch.float64
    assert relative_errors(fit.to_tensor() / 1e250, tensor[None]) < 1e-6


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
    assert error(sweeps=1, seed=1) != errors[0]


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
        ({"tensors": np.ones((1, 2, 2, 2), dtype=complex)}, TypeError, "Convert them"),
        ({"tensors": torch.ones(2, 2, 2)}, ValueError, r"tensors\[None\]"),
        ({"tensors": torch.ones(1, 2, 0, 2)}, ValueError, "three positive sizes"),
        ({"tensors": torch.ones(1).expand(1, 1024, 1024, 1024)}, ValueError, "size limit"),
        ({"rank": 0}, ValueError, "rank must be"),
        ({"sweeps": 0}, ValueError, "sweeps must be"),
        ({"tolerance": -1}, ValueError, "tolerance must be"),
        ({"seed": 0.5}, TypeError, "seed must be"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        tdmer.parafac(**{"tensors": torch.ones(1, 2, 2, 2), "rank": 1} | change)

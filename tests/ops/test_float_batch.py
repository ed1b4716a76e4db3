"""Codes of float tensors, and the batches that are made from them."""

import pytest
import torch

import tdmer
from tdmer import ops
from tdmer.ops._backends import TWIN, use_backend
from tests.float_cases import planted, relative_errors, store_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def test_a_code_means_what_the_format_says(backend):
    """A weight of 2 as a little-endian bfloat16, then the three columns' levels plus 128."""
    code = torch.tensor([[0x00, 0x40, 255, 1, 255, 128, 255, 192]], dtype=torch.uint8)
    columns = torch.tensor([[1, -1], [1, 0], [1, 64 / 127]])
    decoded = ops.decode_float_cp(code.to(backend.device), (2, 2, 2))
    torch.testing.assert_close(decoded[0].cpu(), 2 * torch.einsum("i,j,k->ijk", *columns))


@pytest.mark.parametrize("shape", [(37, 5, 6), (5, 37, 6), (9, 10, 11)])
def test_a_code_is_nearly_as_good_as_the_factors(backend, shape):
    tensors = planted(2, shape, 4, noise=0.2).to(backend.device)
    codes, errors = ops.encode_float_cp(tensors, 4, sweeps=20)
    assert codes.shape == (2, 4 * (sum(shape) + 2)) == (2, ops.float_code_bytes(shape, 4))
    true_errors = relative_errors(ops.decode_float_cp(codes, shape), tensors).float()
    torch.testing.assert_close(errors.cpu(), true_errors, rtol=0, atol=1e-5)
    assert (errors < 1.01 * tdmer.parafac(tensors, 4, sweeps=20).errors).all()


def test_many_nearly_equal_components_do_not_spoil_a_code(backend):
    """Rounding makes their last system indefinite. The CPU's sums need longer columns for that."""
    is_small = backend.name in ("emulated", "reference")
    shape, rank = ((260, 256, 1), 64) if is_small else ((1100, 1024, 1), 128)
    tensors = 1000 + torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    codes, errors = ops.encode_float_cp(tensors.to(backend.device), rank, sweeps=10)
    assert errors.max() < 0.01
    assert relative_errors(ops.decode_float_cp(codes, shape), tensors).max() < 0.01


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "rank"),
    [((70, 7, 7), 33), ((1, 1, 1), 1), ((3, 2, 1), 2), ((2, 46, 47), 3), ((2051, 1, 3), 2)],
)
def test_a_batch_matches_the_twin(backend, shape, rank, channels_last):
    tensors = planted(2, shape, 3)
    with use_backend(TWIN):
        codes, _ = ops.encode_float_cp(tensors, rank, sweeps=1)
        decoded = ops.decode_float_cp(codes, shape)
    store = store_of(tensors.to(backend.device), codes.to(backend.device))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for dtype, new_type in zip(DTYPES, DTYPES[::-1], strict=True):
        new = tensors.to(backend.device, new_type, memory_format=torch.channels_last), [8, 9]
        values, labels, kinds = ops.float_batch(store, [3, 1, 5, 2], new, dtype, channels_last)
        assert values.is_contiguous(memory_format=layout)
        assert (labels.tolist(), kinds.tolist()) == ([7, 7, 9, 7], [2, 1, 0, 2])
        assert torch.equal(values[1].cpu(), tensors[1].half().to(dtype))
        assert torch.equal(values[2], new[0][1].to(dtype))
        slack = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(values[[3, 0]].cpu().float(), decoded, rtol=slack, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_half_is_copied_as_torch_converts_it(backend, dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 64, 32, 32)
    codes = torch.zeros(0, ops.float_code_bytes((64, 32, 32), 1), dtype=torch.uint8)
    store = store_of(halves.to(backend.device), codes.to(backend.device))
    values, _, _ = ops.float_batch(store, [0], dtype=dtype)
    torch.testing.assert_close(values.cpu(), halves.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_position_outside_the_store_gives_zeros_or_an_error(backend):
    tensors = planted(2, (9, 3, 4), 2).to(backend.device)
    store = store_of(tensors[:1], ops.encode_float_cp(tensors, 2, sweeps=1)[0])
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        ops.float_batch(store, [3])
    cut = store._replace(arena=store.arena[:-1])
    values, labels, kinds = ops.float_batch(cut, [-1, 1, 2, 3], validate=False)
    assert (labels.tolist(), kinds.tolist()) == ([-1, 7, -1, -1], [-1, 2, -1, -1])
    assert values.flatten(1).any(1).tolist() == [False, True, False, False]


def test_what_does_not_match_the_store_is_refused():
    tensors = planted(2, (9, 3, 4), 2)
    codes, _ = ops.encode_float_cp(tensors, 2, sweeps=1)
    with pytest.raises(ValueError, match="new tensors have the shape"):
        ops.float_batch(store_of(tensors, codes), [0], (tensors.mT, [0, 0]))
    with pytest.raises(ValueError, match="2 new tensors but 1 labels"):
        ops.float_batch(store_of(tensors, codes), [0], (tensors, [0]))
    with pytest.raises(ValueError, match="rank · 18"):
        ops.decode_float_cp(codes[:, 1:], (9, 3, 4))

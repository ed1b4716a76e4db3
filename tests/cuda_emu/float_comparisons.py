"""The emulated ops on float tensors, held against the twin."""

import torch

from tdmer import ops
from tdmer.ops._backends import TWIN, use_backend
from tests.conftest import find_backend
from tests.float_cases import planted, store_of


def compare_float_ops(shape, rank):
    """Returns the codes, after two sweeps."""
    tensors = planted(2, shape, 40, noise=0.3)
    with use_backend(TWIN):
        twin_codes, twin_errors = ops.encode_float_cp(tensors, rank, sweeps=2)
        store = store_of(tensors[:1], twin_codes)
        expected = ops.float_batch(store, [1, 0, 2])
    with use_backend(find_backend("emulated")):
        torch.testing.assert_close(ops.float_batch(store, [1, 0, 2]), expected, rtol=0, atol=1e-3)
        codes, errors = ops.encode_float_cp(tensors, rank, sweeps=2, validate=False)
    torch.testing.assert_close(errors, twin_errors, rtol=0, atol=1e-3)
    return codes

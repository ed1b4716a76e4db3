"""A float tensor's code depends on neither the order of threads nor the place of buffers."""

import pytest
import torch

from tests.cuda_emu.emulator import LARGEST_SHARED_BYTES, ORDERS, SMALLEST_SHARED_BYTES
from tests.cuda_emu.float_comparisons import compare_float_ops


@pytest.mark.parametrize(
    ("shape", "rank"), [((256, 14, 14), 8), ((512, 7, 7), 16), ((9, 30, 21), 5)]
)
def test_every_order_and_plan_gives_the_same_codes(gpu, shape, rank):
    codes, sizes = [], (SMALLEST_SHARED_BYTES, LARGEST_SHARED_BYTES, 16 * 1024)
    for order, max_blocks, shared_bytes in zip(ORDERS, (1, 2, 2**31 - 1), sizes, strict=True):
        with gpu.configured(order=order, max_blocks=max_blocks, shared_bytes=shared_bytes):
            codes.append(compare_float_ops(shape, rank))
        assert gpu.take_record().shared_bytes <= shared_bytes // 2
    assert all(torch.equal(other, codes[0]) for other in codes[1:])

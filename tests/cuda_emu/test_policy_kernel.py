"""The policy kernel gives the twin's pixels under every schedule and plan."""

import pytest

from tests.cuda_emu import comparisons
from tests.cuda_emu.emulator import ORDERS


@pytest.mark.parametrize(("size", "threads"), [((75, 75), 256), ((75, 76), 1024)])
def test_both_plans_match_the_twin_in_every_order(gpu, size, threads):
    """The two sizes lie on either side of the limit of shared memory."""
    for order, max_blocks in zip(ORDERS, (1, 2, 2**31 - 1), strict=True):
        with gpu.configured(order=order, max_blocks=max_blocks):
            comparisons.compare_policy(size)
        record = gpu.take_record()
        assert (record.launches, record.threads) == (1, threads)
        assert record.shared_bytes <= 48 * 1024

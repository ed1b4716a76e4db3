"""Every barrier in the kernels is needed: without it, a comparison with the twin fails."""

import pytest

from tests.cuda_emu import comparisons
from tests.cuda_emu.comparisons import Case
from tests.cuda_emu.emulator import ORDERS, Emulator, barrier_sites

# Several warps, several blocks of the Cholesky factor, and more components than are staged at once.
CASE = Case((3, 40, 36), 33)


def compare_all(gpu: Emulator) -> None:
    for order in ORDERS:
        with gpu.configured(order=order):
            comparisons.compare_batch(CASE, comparisons.padded_crops(CASE.shape))
            comparisons.compare_encode(CASE, max_blocks=1)  # one block fits image after image


def test_the_comparisons_pass_through_every_barrier(gpu):
    compare_all(gpu)
    assert gpu.take_record().barriers == set(barrier_sites())


@pytest.mark.parametrize("site", barrier_sites())
def test_removing_a_barrier_fails_a_comparison(gpu, site):
    with gpu.configured(skipped_barrier=site), pytest.raises(AssertionError):
        compare_all(gpu)

"""Files of format 1 must open to the same values for good: never regenerate these fixtures."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tdmer

FIXTURES = Path(__file__).parents[1] / "fixtures"
RAW_IMAGES = torch.arange(72, dtype=torch.uint8).view(3, 2, 3, 4) * 3
# Per image, two components of (weight, a, b, c). Some of the sums lie outside 0 to 255.
COMPONENTS = [
    [
        (200.0, [127, 64], [127, 100, 50], [127, 90, 60, 30]),
        (50.5, [-127, 127], [10, -127, 77], [127, -3, 0, -127]),
    ],
    [
        (400.0, [90, 127], [-20, 127, 5], [1, 127, 64, 101]),
        (0.75, [127, 127], [127, 127, 127], [127, 127, -127, 0]),
    ],
]


def assert_coded_images(decoded):
    """Each pixel is the rounded sum, except that a backend may round a near tie the other way."""
    images = [
        sum(weight / 127**3 * np.einsum("c,h,w->chw", *columns) for weight, *columns in image)
        for image in COMPONENTS
    ]
    np.testing.assert_allclose(decoded.cpu(), np.clip(images, 0, 255), rtol=0, atol=0.52)


def test_raw_codes():
    codes = tdmer.load(FIXTURES / "raw-codes-1.tdmer")
    assert codes.codec == tdmer.Raw()
    assert torch.equal(codes.decode(), RAW_IMAGES)


def test_cp_codes(backend):
    codes = tdmer.load(FIXTURES / "cp-codes-1.tdmer", backend.device)
    assert (codes.codec, codes.nbytes) == (tdmer.CP(rank=2), 44)
    assert_coded_images(codes.decode())


def test_memory(backend):
    memory = tdmer.load(FIXTURES / "memory-1.tdmer", backend.device)
    assert (memory.budget_bytes, memory.bytes_per_class, memory.nbytes) == (200, None, 116)
    assert (memory.raw_fraction, memory.max_error, memory.seed) == (0.5, 0.25, 7)
    assert memory.codec == tdmer.CP(rank=2, sweeps=9)
    assert list(memory.counts().items()) == [(2**40, (2, 1)), (-3, (1, 1))]
    images, labels, kinds = (part.cpu() for part in memory.batch(range(5)))
    assert labels.tolist() == [2**40] * 3 + [-3] * 2
    assert kinds.tolist() == [1, 1, 2, 1, 2]
    assert torch.equal(images[kinds == 1], RAW_IMAGES)
    assert_coded_images(images[kinds == 2])


@pytest.mark.parametrize("name", ["raw-codes-1", "cp-codes-1", "memory-1"])
def test_saving_what_was_loaded_gives_the_same_file(name, tmp_path):
    tdmer.load(FIXTURES / f"{name}.tdmer").save(tmp_path / "again.tdmer")
    assert (tmp_path / "again.tdmer").read_bytes() == (FIXTURES / f"{name}.tdmer").read_bytes()

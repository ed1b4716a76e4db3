"""What the public functions accept, and what they say about the rest."""

import numpy as np
import pytest
import torch

import tdmer
from tdmer.ops._batch import prepare
from tdmer.ops._checks import as_integers
from tests.photos import photo_crops

IMAGES = photo_crops(2, (3, 8, 10))


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (IMAGES / 255, TypeError, r"uint8.*\* 255"),
        (IMAGES.numpy().astype(np.int64), TypeError, "uint8"),
        (list(IMAGES), TypeError, "Stack them"),
        (IMAGES[0], ValueError, r"images\[None\]"),
        (IMAGES.permute(0, 2, 3, 1), ValueError, r"NHWC.*permute\(0, 3, 1, 2\)"),
        (IMAGES[:, :0], ValueError, "positive"),
        (IMAGES[:1, :1, :1, :1].expand(1, 3, 20_000, 20_000), ValueError, "size limit"),
        (np.broadcast_to(np.uint8(0), (1, 3, 10**6, 10**6)), ValueError, "size limit"),
    ],
)
def test_bad_images(images, error, message):
    with pytest.raises(error, match=message):
        tdmer.cp_als(images, 2)


@pytest.mark.parametrize("rank", [0, -1, 1025, 2.0, True, "3", None])
def test_bad_ranks(rank):
    with pytest.raises((TypeError, ValueError), match="rank must be"):
        tdmer.cp_als(IMAGES, rank)


@pytest.mark.filterwarnings("error")
def test_reversed_and_read_only_arrays():
    expected = tdmer.cp_als(IMAGES, 2).factors[1]
    read_only = IMAGES.numpy().copy()
    read_only.flags.writeable = False
    for array in (read_only, IMAGES.flip(1).numpy()[:, ::-1]):
        assert torch.equal(tdmer.cp_als(array, np.int64(2)).factors[1], expected)


def test_integers_come_in_any_container():
    for values in (
        [3, 1],
        range(3, 0, -2),
        np.array([1, 3], np.uint16)[::-1],
        torch.tensor([3, 1]).char(),
    ):
        assert torch.equal(as_integers(values, "index"), torch.tensor([3, 1]))
    assert as_integers([], "index").dtype == torch.int64


@pytest.mark.parametrize(
    "values",
    [
        [0.5],
        ["a"],
        [2**63],
        [2**70],
        [[1]],
        torch.tensor([True]),
        torch.tensor([2**63], dtype=torch.uint64),
    ],
)
def test_bad_integers(values):
    with pytest.raises((TypeError, ValueError), match="index must be"):
        as_integers(values, "index")


@pytest.mark.parametrize("weight", [1e9, float("nan")])
def test_factors_that_codes_cannot_hold(weight):
    factors = tdmer.cp_als(IMAGES, 2)
    with pytest.raises(ValueError, match="at most 65504"):
        tdmer.quantize(tdmer.CPFactors(factors.weights * weight, factors.factors))


def test_factors_of_mismatched_shapes():
    factors = tdmer.cp_als(IMAGES, 2)
    with pytest.raises(ValueError, match="CPFactors needs"):
        tdmer.CPFactors(factors.weights[:, :1], factors.factors)


@pytest.mark.parametrize(
    "settings",
    [{"pad": -1}, {"pad": 1.5}, {"flip": 0.5}, {"brightness": 63}, {"std": 0}, {"mean": []}],
)
def test_bad_augmentations(settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} must be"):
        tdmer.Augment(**settings)


def test_a_dtype_by_name_is_refused():
    with pytest.raises(TypeError, match="torch dtype"):
        prepare(IMAGES, dtype="float32")


def test_global_settings_neither_matter_nor_move(backend):
    images = IMAGES.to(backend.device)
    expected = tdmer.compress(images, tdmer.CP(2)).decode()
    state = torch.get_rng_state()
    with torch.autocast(backend.device.type, torch.bfloat16), torch.device("meta"):
        decoded = tdmer.compress(images, tdmer.CP(2)).decode()
    assert torch.equal(decoded, expected)
    assert torch.equal(torch.get_rng_state(), state)

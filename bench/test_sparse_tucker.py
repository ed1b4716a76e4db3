"""SparseTucker beside CP and simplejpeg, at CP's PSNR and on one thread each."""

import functools
from bisect import bisect_left

import numpy as np
import pytest
import torch

import tdmer
from bench.batches import BATCH, coded_batches
from tests.photos import TUNED_RANKS, psnr

ENCODE, DECODE = "encode, 1 thread", "decode, 1 thread"


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.cache
def _cp_psnr(images):
    return psnr(images, tdmer.compress(images, tdmer.CP(TUNED_RANKS[images.shape[-1]])).decode())


def lowest_quality(images, round_trip, qualities):
    """The first that is as good as CP."""
    level = _cp_psnr(images)
    return qualities[bisect_left(qualities, level, key=lambda x: psnr(images, round_trip(x)))]


@functools.cache
def sparse_tucker(images):
    def round_trip(quality):
        return tdmer.compress(images, tdmer.SparseTucker(quality)).decode()

    return tdmer.SparseTucker(lowest_quality(images, round_trip, np.arange(201) / 2))


def test_encode(measure, device, images):
    batch, codec = images.to(device), sparse_tucker(images)
    codes, row = measure(ENCODE, "SparseTucker", batch, lambda: tdmer.compress(batch, codec))
    row["psnr"] = psnr(images, codes.decode())


def test_encode_with_cp(measure, device, images):
    batch, codec = images.to(device), tdmer.CP(TUNED_RANKS[images.shape[-1]])
    codes, row = measure(ENCODE, "CP", batch, lambda: tdmer.compress(batch, codec))
    row["psnr"] = psnr(images, codes.decode())


def test_decode(measure, device, images):
    codes = tdmer.compress(images.to(device), sparse_tucker(images))
    decoded, row = measure(DECODE, "SparseTucker", images, codes.decode)
    row["psnr"] = psnr(images, decoded)


@pytest.mark.parametrize("sampling", ["420", "444"])
def test_decode_with_simplejpeg(measure, images, sampling):
    """Into one array that is allocated beforehand."""
    simplejpeg = pytest.importorskip("simplejpeg")
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    decoded = np.empty_like(pixels)

    def encode(quality):
        return [simplejpeg.encode_jpeg(x, quality, colorsubsampling=sampling) for x in pixels]

    def decode(files):
        for file, out in zip(files, decoded, strict=True):
            simplejpeg.decode_jpeg(file, buffer=out)
        return torch.from_numpy(decoded).permute(0, 3, 1, 2)

    files = encode(lowest_quality(images, lambda x: decode(encode(x)), range(1, 101)))
    result, row = measure(DECODE, f"simplejpeg {sampling}", images, lambda: decode(files))
    row["psnr"] = psnr(images, result)


def test_batch(measure, device, images):
    work = coded_batches(images, sparse_tucker(images), device)
    (_, _, kinds), _ = measure("batch, 1 thread", "SparseTucker", images[[0] * BATCH], work)
    assert (kinds == 2).all()

"""Microbenchmarks of the kernels for images, on the first images of `make bench`."""

from functools import partial

import pytest
import torch

import tdmer
from bench.batches import AUGMENT, BATCH, memory_of
from bench.encoding import TENSORLY_IMAGES
from bench.equal_psnr import sparse_tucker_like_cp
from bench.tensorly_rival import usual_parafac
from tdmer.data._policies import Policy
from tests.photos import TUNED_RANKS, psnr

TENSORLY_SWEEPS = {32: 45, 224: 81}  # which reach the PSNR of tdmer's fit
LEAST_PSNR = 20  # a kernel that is below it is broken, and its time means nothing


@pytest.fixture(params=[32, 224])
def side(request, rig):
    if request.param not in rig.sides:
        pytest.skip("too large for --quick")
    return request.param


@pytest.fixture
def images(rig, side):
    """Few enough for the twin and TensorLy, so that every row of a group does the same work."""
    return rig.images(side)[: TENSORLY_IMAGES[side]]


def group(kernel, images):
    return f"{kernel}: {len(images)} images of {images.shape[-1]}²"


def codec_named(name, rig, side):
    if name == "sparse_tucker":
        return sparse_tucker_like_cp(rig, side)
    return tdmer.CP(TUNED_RANKS[side]) if name == "cp" else tdmer.Raw()


def test_cp_als(measure, side, images, backend):
    work = partial(tdmer.cp_als, images.to(backend.device), TUNED_RANKS[side])
    factors = measure(group("cp_als", images), work, backend)
    assert psnr(images, tdmer.reconstruct(factors)) > LEAST_PSNR


def test_cp_als_tensorly(measure, rig, side, images):
    work = usual_parafac(rig, images, TUNED_RANKS[side], TENSORLY_SWEEPS[side])
    assert len(measure(group("cp_als", images), work)) == len(images)


def test_quantize(measure, side, images, backend):
    factors = tdmer.cp_als(images.to(backend.device), TUNED_RANKS[side])
    codes = measure(group("quantize", images), partial(tdmer.quantize, factors), backend)
    assert psnr(images, tdmer.reconstruct(codes)) > LEAST_PSNR


@pytest.mark.parametrize("codec", ["cp", "sparse_tucker"])
def test_encode(measure, rig, side, images, backend, codec):
    work = partial(tdmer.compress, images.to(backend.device), codec_named(codec, rig, side))
    codes = measure(group(f"encode {codec}", images), work, backend)
    assert psnr(images, codes.decode()) > LEAST_PSNR


@pytest.mark.parametrize("codec", ["cp", "sparse_tucker"])
def test_reconstruct(measure, rig, side, images, backend, codec):
    codes = tdmer.compress(images.to(backend.device), codec_named(codec, rig, side))
    decoded = measure(group(f"reconstruct {codec}", images), codes.decode, backend)
    assert psnr(images, decoded) > LEAST_PSNR


@pytest.mark.parametrize("codec", ["raw", "cp", "sparse_tucker"])
def test_batch(measure, rig, backend, codec):
    memory = memory_of(rig.images(32), codec_named(codec, rig, 32), backend.device)
    work = partial(memory.sample, BATCH, AUGMENT)
    pixels, *_ = measure(f"batch {codec}: {BATCH} images of 32²", work, backend)
    assert pixels.shape == (BATCH, 3, 32, 32)


@pytest.mark.parametrize("name", ["randaugment", "autoaugment", "cutout"])
def test_policy(measure, side, images, backend, name):
    policy = Policy(name, (side, side), AUGMENT)
    transforms = policy.draw(len(images), torch.Generator().manual_seed(0)).to(backend.device)
    pixels = images.to(backend.device, memory_format=torch.channels_last)  # as the batch op's are
    work = partial(policy.apply, pixels, transforms)
    assert measure(group(f"policy {name}", images), work, backend).shape == images.shape

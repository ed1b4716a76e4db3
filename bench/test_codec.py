"""Encoding, decoding and batches, beside TensorLy and plain torch."""

import pytest
import torch

import tdmer
from bench.batches import BATCH, coded_batches
from tdmer.ops import _twin_cp
from tdmer.ops._layout import image_shape
from tdmer.ops._recipe import DEFAULT_SWEEPS, recipe_for
from tests.oracle import tensorly_factors, tensorly_pixels
from tests.photos import TUNED_RANKS, psnr

GPU_BATCH_BYTES = 1 << 28  # a GPU needs more images than the data has to fill it
PIECE_BYTES = [1 << 18, 1 << 20, 1 << 22, 1 << 30]


def rank_of(images):
    return TUNED_RANKS[images.shape[-1]]


def fill(device, images):
    repeats = GPU_BATCH_BYTES // images.nbytes if device.type == "cuda" else 1
    return images.to(device).repeat(repeats, 1, 1, 1)


def test_encode(measure, device, images):
    batch, codec = fill(device, images), tdmer.CP(rank_of(images))
    codes, row = measure("encode", "tdmer", batch, lambda: tdmer.compress(batch, codec))
    row["psnr"] = psnr(images, codes.decode(range(len(images))))


def test_encode_with_the_twin(measure, device, images):
    """In float32, which is faster than the float64 that the twin uses as a backend."""
    batch, shape = images.to(device), image_shape(images)
    recipe = recipe_for(shape, rank_of(images), DEFAULT_SWEEPS, batch.device)
    (codes, _), row = measure(
        "encode", "torch twin", batch, lambda: _twin_cp.encode(batch.float(), recipe)
    )
    row["psnr"] = psnr(images, _twin_cp.reconstruct(codes, shape, torch.float32))


def test_encode_with_tensorly(measure, images):
    """Only `parafac` is timed; the rounding to 8 bits is not."""

    def decompose():
        return [tensorly_factors(image, rank_of(images)) for image in images]

    fits, row = measure("encode", "TensorLy", images, decompose, once=True)
    row["psnr"] = psnr(images, torch.stack([tensorly_pixels(*fit) for fit in fits]))


def test_decode(measure, device, images):
    batch = fill(device, images)
    codes = tdmer.compress(batch, tdmer.CP(rank_of(images)))
    decoded, row = measure("decode", "tdmer", batch, codes.decode)
    row["psnr"] = psnr(images, decoded[: len(images)])


@pytest.mark.parametrize("piece_bytes", PIECE_BYTES)
def test_decode_with_bmm(measure, device, images, piece_bytes):
    """From the same bytes to the same pixels, in pieces of several sizes, as caches matter."""
    batch, shape = fill(device, images), image_shape(images)
    if device.type == "cuda" and piece_bytes < PIECE_BYTES[-1]:
        pytest.skip("small pieces only add launches on a GPU")
    codes = tdmer.compress(batch, tdmer.CP(rank_of(images)))._packed.data
    step = max(1, piece_bytes // batch[0].nbytes)

    def decode():
        decoded = torch.empty_like(batch)
        for piece, out in zip(codes.split(step), decoded.split(step), strict=True):
            weights, (a, b, c) = _twin_cp.dequantize(piece, shape, torch.float32)
            left = ((a * weights[:, :, None])[:, :, :, None] * b[:, :, None, :]).flatten(2)
            out.flatten(1, 2).copy_(torch.bmm(left.mT, c).clamp_(0, 255).round_())
        return decoded

    decoded, row = measure("decode", f"bmm, {min(step, len(batch))} a time", batch, decode)
    row["psnr"] = psnr(images, decoded[: len(images)])


def test_batch(measure, device, images):
    work = coded_batches(images, tdmer.CP(rank_of(images)), device)
    (_, _, kinds), _ = measure("batch", "tdmer", images[[0] * BATCH], work)
    assert (kinds == 2).all()

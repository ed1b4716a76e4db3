"""Real images for tests and benchmarks, and the measure of their quality."""

import functools
import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import skimage.data
import torch
import torchvision.transforms.functional as F
from PIL import Image

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TUNED_RANKS = {32: 12, 64: 24, 224: 80}


def photo_crops(count, shape, seed=0):
    """Random crops of four photos that scikit-image ships."""
    channels, height, width = shape
    random = np.random.default_rng(seed)
    crops = torch.empty(count, *shape, dtype=torch.uint8)
    for number in range(count):
        photo = _photo(number % 4, max(height, width))
        top, left = (random.integers(photo.shape[1 + i] - shape[1 + i] + 1) for i in range(2))
        crops[number] = photo[torch.arange(channels) % 3, top : top + height, left : left + width]
    return crops


@functools.cache
def benchmark_images(side):
    """The usual inputs at one of the tuned sides, from DATA."""
    if side == 32:
        cells = pq.read_table(DATA / "cifar100" / "test-00000-of-00001.parquet")["img"][:1000]
        images = [Image.open(io.BytesIO(cell["bytes"])) for cell in cells.to_pylist()]
    elif side == 64:
        with tarfile.open(DATA / "tiny-imagenet-10.tar.gz") as archive:
            members = (m for m in archive if m.isfile() and "val/images/" in m.name)
            images = [Image.open(io.BytesIO(archive.extractfile(m).read())) for m in members]
    else:
        photos = (Image.open(path) for path in sorted((DATA / "imagenet-photos").iterdir()))
        images = [F.center_crop(F.resize(photo.convert("RGB"), 256), 224) for photo in photos]
    return torch.stack([F.pil_to_tensor(image.convert("RGB")) for image in images])


def psnr(images, decoded):
    """The mean of the images' PSNRs, in dB. An exact image counts as one wrong pixel."""
    squares = (images.cpu().double() - decoded.cpu().double()).square().flatten(1).sum(1)
    return (10 * torch.log10(255**2 * images[0].numel() / squares.clamp_min(1))).mean().item()


@functools.cache
def _photo(number, side):
    name = ("astronaut", "chelsea", "coffee", "rocket")[number]
    photo = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)
    return F.resize(photo, max(side, 160))

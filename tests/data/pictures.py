"""Small image files for tests."""

import io

import numpy as np
from PIL import Image

from tdmer.data._dataset import DataOptions, read_classes
from tdmer.data._registry import DATASETS


def open_set(name, folder, **options):
    return DATASETS[name](DataOptions(folder, **options))


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def flat(level, size=(8, 8)):
    """A PNG file that can be told from others by any one of its pixels."""
    return encode(Image.new("L", size, level))


def noise(seed, size):
    width, height = size
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def levels(dataset, split):
    """Each class's flat images, by their grey levels."""
    images, labels = read_classes(getattr(dataset, split), range(len(dataset.class_names)))
    return {
        name: images[labels == label, 0, 0, 0].tolist()
        for label, name in enumerate(dataset.class_names)
    }

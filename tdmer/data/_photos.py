"""A small data set that needs no download: crops of the photos that scikit-image ships."""

from importlib.resources import files

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tdmer.data._dataset import DataError, DataOptions, Dataset, TensorSplit
from tdmer.ops import Augment

PHOTOS = {
    "astronaut": "astronaut.png",
    "brick": "brick.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "grass": "grass.png",
    "gravel": "gravel.png",
    "retina": "retina.jpg",
    "rocket": "rocket.jpg",
    "tissue": "ihc.png",
}
CROP = 32
CELL = 48
GRID = 6  # a photo is cut into GRID × GRID cells, and no crop leaves its cell
TRAIN_CROPS = 200
TEST_CROPS = 100
AUGMENT = Augment(pad=4, flip=True, brightness=63 / 255, mean=(0.45,) * 3, std=(0.25,) * 3)


def open_photos(options: DataOptions) -> Dataset:
    """Ten classes, one per photo. Training and test crops share no pixel."""
    if options.folder is not None:
        raise DataError("the photos data set comes with scikit-image; leave out --data")
    generator = torch.Generator().manual_seed(0)
    crops = [crop_photo(_load(file), generator) for file in PHOTOS.values()]
    train, test = (
        TensorSplit(torch.cat(part), torch.arange(len(part)).repeat_interleave(len(part[0])))
        for part in zip(*crops, strict=True)
    )
    return Dataset(list(PHOTOS), (3, CROP, CROP), AUGMENT, train, test)


def crop_photo(photo: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Training and test crops. Every third diagonal of cells is kept for testing."""
    cells = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))
    for_test = cells.sum(1) % 3 == 0

    def crops(region: Tensor, count: int) -> Tensor:
        offsets = torch.randint(CELL - CROP + 1, (count, 2), generator=generator)
        corners = region[torch.arange(count) % len(region)] * CELL + offsets
        return torch.stack([photo[:, y : y + CROP, x : x + CROP] for y, x in corners.tolist()])

    return crops(cells[~for_test], TRAIN_CROPS), crops(cells[for_test], TEST_CROPS)


def _load(name: str) -> Tensor:
    """The photo's central square, resized to the grid."""
    with (files("skimage") / "data" / name).open("rb") as file, Image.open(file) as image:
        square = ImageOps.fit(image.convert("RGB"), (GRID * CELL, GRID * CELL))
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)

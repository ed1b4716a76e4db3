"""The built-in data sets: CIFAR, the ImageNets, and the demo's photos."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tdmer.data._dataset import PHOTO_SIZE, DataError, DataOptions, Dataset, Found, TensorSplit
from tdmer.data._decode import View
from tdmer.data._encoded import EncodedSplit
from tdmer.data._files import Notes, refuse_broken_links
from tdmer.data._listings import (
    BRIGHTNESS,
    ClassFolders,
    Listing,
    assemble,
    list_files,
    open_splits,
    padded_crops,
    required_folder,
    resized_crops,
)
from tdmer.data._parquet import ParquetSources, feature, read_labels, read_schema
from tdmer.data._splits import shuffled_classes
from tdmer.ops import Augment

# CIFAR-100 and CIFAR-10, from torchvision's download or from Parquet files.


SIZE = 32
IMAGE_SHAPE = (3, SIZE, SIZE)
DOWNLOAD_FOLDER = Path("data")


class Variant(NamedTuple):
    classes: int
    archive_folder: str
    label_column: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def name(self) -> str:
        return f"CIFAR-{self.classes}"

    @property
    def augment(self) -> Augment:
        return Augment(pad=4, flip=True, brightness=63 / 255, mean=self.mean, std=self.std)


CIFAR_100 = Variant(
    100, "cifar-100-python", "fine_label", (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
)
CIFAR_10 = Variant(  # PyCIL's constants
    10, "cifar-10-batches-py", "label", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
)


def open_cifar100(options: DataOptions) -> Dataset:
    return _open(CIFAR_100, options.folder)


def open_cifar10(options: DataOptions) -> Dataset:
    return _open(CIFAR_10, options.folder)


def _open(variant: Variant, folder: Path | None) -> Dataset:
    """Read `folder`, whichever form it holds. Only without one is anything downloaded."""
    if folder is None:
        return _from_torchvision(variant, DOWNLOAD_FOLDER, download=True)
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder; give --data the folder that holds {variant.name}"
        )
    if folder.name == variant.archive_folder:
        return _from_torchvision(variant, folder.parent, download=False)
    if (folder / variant.archive_folder).is_dir():
        return _from_torchvision(variant, folder, download=False)
    return _from_parquet(variant, folder)


def _from_torchvision(variant: Variant, root: Path, download: bool) -> Dataset:
    from torchvision.datasets import CIFAR10, CIFAR100  # slow to import

    reader = CIFAR100 if variant is CIFAR_100 else CIFAR10
    try:
        train, test = (reader(root, train, download=download) for train in (True, False))
    except (OSError, RuntimeError) as error:
        if download:
            raise DataError(
                f"cannot download {variant.name} into {root} ({error}); give --data a local copy"
            ) from error
        raise DataError(
            f"{root / variant.archive_folder} is incomplete or damaged; unpack the archive again"
        ) from error
    train_split, test_split = (
        TensorSplit(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets))
        for part in (train, test)
    )
    return Dataset(train.classes, IMAGE_SHAPE, variant.augment, train_split, test_split)


def _from_parquet(variant: Variant, folder: Path) -> Dataset:
    paths = [_parquet_paths(variant, folder, name) for name in ("train", "test")]
    train, test = (_parquet_split(files, variant.label_column) for files in paths)
    known = feature(read_schema(paths[0][0]), variant.label_column).get("names")
    names = [str(name) for name in known or range(variant.classes)]
    for split in (train, test):
        if ((split.classes < 0) | (split.classes >= len(names))).any():
            raise DataError(f"{folder} has labels outside 0 to {len(names) - 1}")
    return Dataset(names, IMAGE_SHAPE, variant.augment, train, test)


def _parquet_paths(variant: Variant, folder: Path, name: str) -> list[Path]:
    paths = sorted(folder.glob(f"{name}*.parquet"))
    if not paths:
        raise DataError(
            f"{folder} holds neither {name}*.parquet nor {variant.archive_folder}; "
            f"leave out --data to download {variant.name}"
        )
    return paths


def _parquet_split(paths: list[Path], label_column: str) -> EncodedSplit:
    parts = []
    for path in paths:
        labels = read_labels(path, "img", label_column)
        if not pa.types.is_integer(labels.type) or labels.null_count:
            raise DataError(f"{path} needs an integer in every row of {label_column!r}")
        parts.append(labels.to_numpy().astype(np.int64))
    classes = torch.from_numpy(np.concatenate(parts))
    sources = ParquetSources(paths, "img")
    return EncodedSplit(sources, np.arange(len(classes)), classes, View(SIZE, None), trusted=True)


# ImageNet-1k, its two hundred-class subsets, and Tiny-ImageNet. Classes are WordNet ids.


CLASSES = 1000
TINY_SIZE = 64


class Subset(NamedTuple):
    name: str
    places: Sequence[int]  # among the thousand ids in sorted order
    ends: tuple[str, str]  # the first and last id, which tell the subsets apart
    brightness: float


SEED_1993 = Subset(
    "imagenet100", sorted(shuffled_classes(CLASSES, 1993)[:100]), ("n01514668", "n15075141"), 0
)
FIRST_100 = Subset("imagenet100-first", range(100), ("n01440764", "n01855672"), 0)
ALL = Subset("imagenet1k", range(CLASSES), ("n01440764", "n15075141"), BRIGHTNESS)


def open_imagenet(subset: Subset, options: DataOptions) -> Dataset:
    """From a folder with all thousand classes, or with just the subset's."""
    root = required_folder(options, "ImageNet's train/ and val/")
    train, test, notes = _open_splits(root, options)
    names = options.class_names
    if names is None:
        names = _choose(subset, train)
        if not test.names:
            raise DataError(f"{test.root} needs a folder per WordNet id, as in {train.root}")
    size = PHOTO_SIZE if options.image_size is None else options.image_size
    protocol = resized_crops(size, subset.brightness)
    listings = train.listing(names), test.listing(names)
    return assemble(names, *listings, protocol, options, _found(notes))


def open_tiny_imagenet(options: DataOptions) -> Dataset:
    """The original layout, or one whose validation images are sorted into class folders."""
    root = required_folder(options, "Tiny-ImageNet")
    if (root / "tiny-imagenet-200").is_dir():
        root /= "tiny-imagenet-200"
    train, sorted_test, notes = _open_splits(root, options)
    names = options.class_names or train.names
    if not names:
        raise DataError(f"{root} has no train/<id>/images; give --data the unpacked archive")
    if set(names) & set(sorted_test.names):
        test = sorted_test.listing(names)
    else:
        test = _annotated(root / "val", names, resuming=options.class_names is not None)
    protocol = padded_crops(TINY_SIZE if options.image_size is None else options.image_size)
    return assemble(names, train.listing(names), test, protocol, options, _found(notes))


def _open_splits(root: Path, options: DataOptions) -> tuple[ClassFolders, ClassFolders, Notes]:
    roots, notes = [root / "train", root / "val"], Notes(root)
    for split in roots:
        if options.class_names is None and split.is_dir():
            refuse_broken_links(split)
    if (root / "test").is_dir():
        notes.pass_over("folders", root / "test")
    train, test = open_splits(roots, options, notes)
    return train, test, notes


def _found(notes: Notes) -> Found:
    return notes.found("training images in train, test images in val", (), {})


def _choose(subset: Subset, train: ClassFolders) -> list[str]:
    ids = train.names
    if len(ids) == CLASSES:
        return [ids[place] for place in subset.places]
    if len(ids) == len(subset.places) and (ids[0], ids[-1]) == subset.ends:
        return ids
    found = f"{len(ids)} classes" + (f", {ids[0]} to {ids[-1]}" if ids else "")
    own = f", or its own 100, {' to '.join(subset.ends)}" if subset is not ALL else ""
    raise DataError(
        f"{train.root} has {found}, but {subset.name} needs all {CLASSES}{own}; "
        "use --dataset folder for other classes"
    )


def _annotated(folder: Path, names: Sequence[str], resuming: bool) -> Listing:
    """The images that val_annotations.txt gives to `names`."""
    annotations = folder / "val_annotations.txt"
    try:
        lines = annotations.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise DataError(f"cannot read {annotations}: {error.strerror}") from error
    paths: dict[str, list[str]] = {name: [] for name in names}
    for number, fields in enumerate(map(str.split, lines), 1):
        if len(fields) == 1:
            raise DataError(f"line {number} of {annotations} needs a file name and a class")
        if (
            fields
            and fields[1] in paths
            and (not resuming or (folder / "images" / fields[0]).exists())
        ):
            paths[fields[1]].append(fields[0])
    return list_files(folder / "images", paths.values())


# A small data set that needs no download: crops of the photos that scikit-image ships.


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

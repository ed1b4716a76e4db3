"""CIFAR-100 and CIFAR-10, from torchvision's download or from Parquet files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from tdmer.data._dataset import DataError, DataOptions, Dataset, TensorSplit
from tdmer.data._decode import View
from tdmer.data._encoded import EncodedSplit
from tdmer.data._parquet import ParquetSources, feature, read_labels, read_schema
from tdmer.ops import Augment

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

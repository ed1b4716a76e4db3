"""CIFAR-100, from torchvision's download or from Parquet files."""

from pathlib import Path

import torch

from tdmer import Augment
from tdmer.data._dataset import DataError, DataOptions, Dataset, TensorSplit
from tdmer.data._parquet import ParquetSplit

CLASSES = 100
IMAGE_SHAPE = (3, 32, 32)
DOWNLOAD_FOLDER = Path("data")
AUGMENT = Augment(
    pad=4,
    flip=True,
    brightness=63 / 255,
    mean=(0.5071, 0.4867, 0.4408),
    std=(0.2675, 0.2565, 0.2761),
)


def open_cifar100(options: DataOptions) -> Dataset:
    """Read `folder`, whichever form it holds. Only without one is anything downloaded."""
    folder = options.folder
    if folder is None:
        return _from_torchvision(DOWNLOAD_FOLDER, download=True)
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; give --data the folder that holds CIFAR-100")
    if folder.name == "cifar-100-python":
        return _from_torchvision(folder.parent, download=False)
    if (folder / "cifar-100-python").is_dir():
        return _from_torchvision(folder, download=False)
    return _from_parquet(folder)


def _from_torchvision(root: Path, download: bool) -> Dataset:
    from torchvision.datasets import CIFAR100  # slow to import

    try:
        train, test = (CIFAR100(root, train, download=download) for train in (True, False))
    except (OSError, RuntimeError) as error:
        if download:
            raise DataError(
                f"cannot download CIFAR-100 into {root} ({error}); give --data a local copy"
            ) from error
        raise DataError(
            f"{root / CIFAR100.base_folder} is incomplete or damaged; unpack the archive again"
        ) from error
    train_split, test_split = (
        TensorSplit(torch.from_numpy(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets))
        for part in (train, test)
    )
    return Dataset(train.classes, IMAGE_SHAPE, AUGMENT, train_split, test_split)


def _from_parquet(folder: Path) -> Dataset:
    train, test = (_parquet_split(folder, name) for name in ("train", "test"))
    names = train.class_names() or [str(index) for index in range(CLASSES)]
    for split in (train, test):
        if ((split.classes < 0) | (split.classes >= len(names))).any():
            raise DataError(f"{folder} has labels outside 0 to {len(names) - 1}")
    return Dataset(names, IMAGE_SHAPE, AUGMENT, train, test)


def _parquet_split(folder: Path, name: str) -> ParquetSplit:
    paths = sorted(folder.glob(f"{name}*.parquet"))
    if not paths:
        raise DataError(
            f"{folder} holds neither {name}*.parquet nor cifar-100-python; "
            "leave out --data to download CIFAR-100"
        )
    return ParquetSplit(paths, "img", "fine_label", IMAGE_SHAPE[1:])

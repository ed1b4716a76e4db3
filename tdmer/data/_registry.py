"""Data sets by name. Each is opened with the folder that the user gave, if any."""

from collections.abc import Callable
from pathlib import Path

from tdmer.data._cifar import open_cifar100
from tdmer.data._dataset import Dataset
from tdmer.data._photos import open_photos

DATASETS: dict[str, Callable[[Path | None], Dataset]] = {
    "cifar100": open_cifar100,
    "photos": open_photos,
}

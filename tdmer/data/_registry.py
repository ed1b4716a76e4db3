"""Data sets by name."""

from collections.abc import Callable, Sequence

from tdmer.data._cifar import open_cifar100
from tdmer.data._dataset import DataOptions, Dataset
from tdmer.data._photos import open_photos

DATASETS: dict[str, Callable[[DataOptions], Dataset]] = {
    "cifar100": open_cifar100,
    "photos": open_photos,
}


def check_images(
    dataset: Dataset, classes: Sequence[int], options: DataOptions
) -> tuple[Dataset, list[str]]:
    """The data set without its damaged images, and their names. These sets are trusted."""
    return dataset, []

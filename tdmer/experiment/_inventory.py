"""Which classes a run learns, in which order, and how many images they have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any
from unicodedata import normalize

import torch

from tdmer.data._dataset import DataError, Dataset
from tdmer.data._splits import shuffled_classes
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.experiment._fingerprint import Fingerprint


@dataclass(frozen=True)
class Inventory:
    """A checkpoint keeps it, so that the run can go on without the finished tasks' files."""

    class_names: list[str]  # all of the data set's
    class_sizes: list[int]  # training images, by label
    skipped: list[str]  # damaged files
    # Checkpoints of the first release have neither.
    layout: dict[str, Any] | None = None  # how the data was read, in its reader's own terms
    fingerprint: Fingerprint | None = None


def find_class_order(order: int | Sequence[int | str], names: Sequence[str]) -> list[int]:
    """The data set's class for each label, from a seed or a list of class numbers or names."""
    if isinstance(order, int):
        return shuffled_classes(len(names), order)
    numbers = {name: number for number, name in enumerate(names)}
    entries = [normalize("NFC", x) if isinstance(x, str) else x for x in order]
    if not all(x in numbers for x in entries) and all(str(x).isdecimal() for x in entries):
        entries = [int(x) for x in entries]
    classes = []
    for entry in entries:
        if isinstance(entry, str):
            require_known("class in class_order:", entry, numbers)
        elif not 0 <= entry < len(names):
            raise SettingsError(
                f"class_order has {entry}, but classes run from 0 to {len(names) - 1}"
            )
        classes.append(numbers[entry] if isinstance(entry, str) else entry)
    repeated, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise SettingsError(f"class_order has the class {names[repeated]!r} {count} times")
    return classes


def count_images(dataset: Dataset, order: Sequence[int]) -> list[list[int]]:
    """The training images of each label, and the test images."""
    return [
        torch.bincount(split.classes, minlength=len(dataset.class_names))[list(order)].tolist()
        for split in (dataset.train, dataset.test)
    ]


def take_inventory(
    dataset: Dataset,
    order: Sequence[int],
    skipped: Sequence[str],
    fingerprint: Fingerprint,
    earlier: Inventory | None,
    first_needed: int,
    inherited_sizes: Sequence[int] = (),
) -> Inventory:
    """Labels from `first_needed` on must have images: on resuming, as many as `earlier`."""
    train_sizes, test_sizes = count_images(dataset, order)
    for label in range(first_needed, len(order)):
        name, size = dataset.class_names[order[label]], train_sizes[label]
        if earlier and size != earlier.class_sizes[label]:
            raise _changed(name, size, earlier.class_sizes[label])
        if size == 0 or test_sizes[label] == 0:
            kind = "test" if size else "training"
            raise DataError(
                f"class {name!r} has no {kind} images; it needs one to train on and one to test"
            )
    if earlier:
        skipped = sorted({*earlier.skipped, *skipped})
        return replace(earlier, skipped=skipped, fingerprint=earlier.fingerprint or fingerprint)
    sizes = [sum(pair) for pair in zip_longest(train_sizes, inherited_sizes, fillvalue=0)]
    layout = dict(dataset.found.record)
    return Inventory(list(dataset.class_names), sizes, sorted(skipped), layout, fingerprint)


def check_revisited(
    inventory: Inventory, inherited_sizes: Sequence[int], train_sizes: Sequence[int]
) -> None:
    """Under `--from`, old classes must bring the images that they brought when the run began."""
    for label, inherited in enumerate(inherited_sizes):
        if train_sizes[label] != (before := inventory.class_sizes[label] - inherited):
            raise _changed(inventory.class_names[label], train_sizes[label], before)


def _changed(name: str, size: int, before: int) -> DataError:
    return DataError(
        f"class {name!r} has {size} training images, but had {before} "
        "when this run began; restore them, or start again with another --out"
    )

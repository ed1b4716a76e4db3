"""ImageNet-1k, its two hundred-class subsets, and Tiny-ImageNet. Classes are WordNet ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tdmer.data._class_folders import ClassFolders, list_files, open_splits
from tdmer.data._dataset import PHOTO_SIZE, DataError, DataOptions, Dataset, Found
from tdmer.data._files import refuse_broken_links
from tdmer.data._notes import Notes
from tdmer.data._protocols import (
    BRIGHTNESS,
    Listing,
    assemble,
    padded_crops,
    required_folder,
    resized_crops,
)
from tdmer.data._splits import shuffled_classes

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

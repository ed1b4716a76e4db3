"""From a listing of images to a data set: class folders, the image size, views and augmentation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tdmer.data._dataset import PHOTO_SIZE, SMALL_SIDE, DataError, DataOptions, Dataset, Found
from tdmer.data._decode import FULL_DEPTH, Source, View, decode, used_depth
from tdmer.data._encoded import EncodedSplit, Sources
from tdmer.data._files import (
    FileSources,
    Notes,
    entries,
    find_images,
    leads_away,
    plain_name,
    subfolders,
)
from tdmer.data._splits import held_out
from tdmer.ops import Augment

MIN_SIZE, MAX_SIZE = 8, 1024
BRIGHTNESS = 63 / 255
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_SIZE_SAMPLES, _DEPTH_SAMPLES = 16, 64
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


ByClass = Mapping[str, Sequence[str]]  # each class's relative paths


class Listing(NamedTuple):
    """A split, before its image size is known."""

    sources: Sources
    numbers: np.ndarray
    classes: np.ndarray

    def sample(self, most: int) -> Iterator[Source]:
        return self.sources.scan(self.numbers[:: len(self.numbers) // most + 1])

    def divide(self, for_test: np.ndarray) -> tuple["Listing", "Listing"]:
        """The training and test images, by a mask."""
        sources, numbers, classes = self
        train = Listing(sources, numbers[~for_test], classes[~for_test])
        return train, Listing(sources, numbers[for_test], classes[for_test])


def required_folder(options: DataOptions, content: str) -> Path:
    if options.folder is None:
        raise DataError(f"give --data the folder that holds {content}")
    if not options.folder.is_dir():
        refuse_archives(options.folder)
        raise DataError(f"{options.folder} is not a folder; give the one that holds {content}")
    return options.folder


def refuse_archives(path: Path) -> None:
    """`path` is the data, in which no classes were found."""
    for file in map(Path, entries(path)) if path.is_dir() else [path]:
        if file.name.lower().endswith(_ARCHIVES) and file.is_file():
            raise DataError(f"{file} is an archive; unpack it first, and give the unpacked folder")


class ClassFolders:
    """The sub-folders of `root` by class name. A missing `root` has none."""

    def __init__(
        self, root: Path, folders: Iterable[Path], follows: Callable[[Path], bool], notes: Notes
    ) -> None:
        self.root, self._follows, self._notes = root, follows, notes
        self._folders: dict[str, list[Path]] = {}  # several if names differ only in Unicode form
        for folder in folders:
            self._folders.setdefault(plain_name(folder.name), []).append(folder)
        self.names = sorted(self._folders)

    def images(self, name: str, inside: str = "") -> Iterator[str]:
        """A class's paths, relative to `root`: all, or those of the sub-folder `inside`."""
        for folder in self._folders.get(name, []):
            if (folder / inside).is_dir():
                prefix = Path(folder.name, inside).as_posix()
                paths = find_images(folder / inside, self._follows, self._notes.pass_over)
                yield from (f"{prefix}/{path}" for path in paths)

    def listing(self, names: Sequence[str]) -> Listing:
        return list_files(self.root, (list(self.images(name)) for name in names))


def open_splits(roots: Sequence[Path], options: DataOptions, notes: Notes) -> list[ClassFolders]:
    """A link in a class is not followed into or above any class of these splits."""
    folders = {root: subfolders(root) if root.is_dir() else [] for root in roots}
    if options.resumes_unrecorded:
        return [ClassFolders(root, folders[root], lambda _: True, notes) for root in roots]
    for root, paths in folders.items():
        folders[root] = list(filter(leads_away, paths))
        for link in sorted({*paths} - {*folders[root]}):
            notes.pass_over("links back into the data", link)
    classes = {path.resolve() for paths in folders.values() for path in paths}
    above = {parent for path in classes for parent in path.parents}

    def follows(link: Path) -> bool:
        target = link.resolve()
        is_inside = not classes.isdisjoint([target, *target.parents])
        return not is_inside and target not in above and leads_away(link)

    return [ClassFolders(root, folders[root], follows, notes) for root in roots]


def list_files(root: Path, paths_by_class: Iterable[Sequence[str]]) -> Listing:
    sources, counts = FileSources(root), []
    for paths in paths_by_class:
        sources.extend(paths)
        counts.append(len(paths))
    return Listing(sources, np.arange(sum(counts)), np.repeat(np.arange(len(counts)), counts))


# The size, test view and augmentation of images that can be resized.


class Protocol(NamedTuple):
    view: View
    augment: Augment


def padded_crops(size: int) -> Protocol:
    """CIFAR's protocol, in proportion to `size`."""
    augment = Augment(
        pad=_checked(size) // 8, flip=True, brightness=BRIGHTNESS, mean=_MEAN, std=_STD
    )
    return Protocol(View(size, size), augment)


def resized_crops(size: int, brightness: float = BRIGHTNESS) -> Protocol:
    """ImageNet's protocol, in proportion to `size`."""
    augment = Augment(resized_crop=True, flip=True, brightness=brightness, mean=_MEAN, std=_STD)
    return Protocol(View(size, round(_checked(size) * 256 / 224)), augment)


def protocol_for(train: Listing, options: DataOptions) -> Protocol:
    """The protocol for the user's own images. Small ones keep their size unless one is given."""
    if (size := options.image_size) is None:
        sides = []
        for source in train.sample(_SIZE_SAMPLES):
            with suppress(DataError):
                sides.append(min(decode(source).size))
        side = max(sides, default=PHOTO_SIZE)
        size = max(side, MIN_SIZE) if side <= SMALL_SIDE else options.photo_size
    view, augment = padded_crops(size) if size <= SMALL_SIDE else resized_crops(size)
    return Protocol(view._replace(bit_depth=options.bit_depth or _find_depth(train)), augment)


def _find_depth(train: Listing) -> int:
    """One depth for all 16-bit files keeps a dark image dark. 0 if there seem to be none."""
    depth = 0
    for source in train.sample(_DEPTH_SAMPLES):
        with suppress(DataError):
            depth = max(depth, used_depth(source) or 0)
        if depth == FULL_DEPTH:
            break
    return depth


def _checked(size: int) -> int:
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise DataError(f"the image size must be from {MIN_SIZE} to {MAX_SIZE}, not {size}")
    return size


# The data set.


def assemble(
    names: Sequence[str],
    train: Listing,
    test: Listing,
    protocol: Protocol,
    options: DataOptions,
    found: Found,
) -> Dataset:
    view, augment = protocol
    if 0 < view.bit_depth < FULL_DEPTH:
        white = 2**view.bit_depth - 1
        hint = f"16-bit files are read as {view.bit_depth}-bit, with {white:,} as white."
        found = replace(found, hints=[*found.hints, hint])
    train_split, test_split = (
        EncodedSplit(sources, numbers, torch.from_numpy(classes), view, options.workers)
        for sources, numbers, classes in (train, test)
    )
    return Dataset(list(names), (3, view.size, view.size), augment, train_split, test_split, found)


def assemble_files(
    names: Sequence[str],
    train: tuple[Path, ByClass],
    test: tuple[Path, ByClass] | None,
    options: DataOptions,
    found: Found,
) -> Dataset:
    """Without `test`, a share of each class is held out."""
    root, paths = train
    train_list = list_files(root, (paths.get(name, ()) for name in names))
    if test is None:
        masks = [
            held_out(name, list(map(plain_name, paths.get(name, ()))), options.holdout)
            for name in names
        ]
        train_list, test_list = train_list.divide(np.concatenate(masks))
    else:
        test_list = list_files(test[0], (test[1].get(name, ()) for name in names))
    protocol = protocol_for(train_list, options)
    return assemble(names, train_list, test_list, protocol, options, found)

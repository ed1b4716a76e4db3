"""Finding image files, and keeping their paths compactly."""

import os
import unicodedata
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from tdmer.data._dataset import DataError
from tdmer.data._decode import Source, open_header

# HEIC is here to be reported as unreadable rather than passed over.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


class FileSources:
    """Paths below `root` in one buffer, which forked workers share instead of copying."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._text = bytearray()
        self._ends = array("q", [0])

    def extend(self, relative_paths: Iterable[str]) -> None:
        for path in relative_paths:
            self._text += os.fsencode(path)
            self._ends.append(len(self._text))

    def scan(self, numbers: np.ndarray) -> Iterator[Source]:
        return map(self._source, numbers)

    def random_access(self, numbers: np.ndarray) -> Callable[[int], Source]:
        return lambda position: self._source(numbers[position])

    def _source(self, number: int) -> Source:
        relative = bytes(self._text[self._ends[number] : self._ends[number + 1]])
        path = self._root / os.fsdecode(relative)
        return Source(plain_name(str(path)), path)


def plain_name(name: str) -> str:
    """A printable name that is the same whether the file system composes accents or not."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def holds_images(folder: Path) -> bool:
    """Whether any lie in the folder itself."""
    return any(map(_is_image, _entries(folder)))


def find_images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The relative paths of the images at any depth, in order. Links are followed, loops not."""
    real = folder.resolve()
    if real in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{path}" for path in find_images(Path(entry), above | {real}))
        elif _is_image(entry):
            yield entry.name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_clutter(entry.name)]
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: (plain_name(entry.name), entry.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its suffix, so that a damaged image or a broken link is reported; else by content."""
    if entry.name.lower().endswith(_IMAGE_SUFFIXES):
        return entry.is_file() or not Path(entry).exists()
    if not entry.is_file():
        return False
    try:
        with warnings.catch_warnings(action="ignore"), open_header(Path(entry)):
            return True
    except Exception:  # Pillow's parsers raise many kinds
        return False

"""Reading one table of image files and their labels."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from tdmer.data._dataset import LABEL_COLUMNS, DataError, column_key, some
from tdmer.data._files import IMAGE_SUFFIXES, plain_name
from tdmer.data._split_names import SplitName

MAX_TABLE_BYTES = 256 << 20
_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_id", "id")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset", "data_set", "phase")
_MISSING = re.compile(r"nan|na|#?n/a|null|#[\w/]+[!?]")
_SAMPLE_ROWS = 1000


class NoLabels(DataError):
    """The file is no table of images with labels."""


class NoSuchColumn(DataError):
    """The table lacks the column that was asked for."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class Columns(NamedTuple):
    """Counted from 0."""

    file: int
    label: int
    split: int | None
    label_name: str


class ImageIndex:
    """Finds images by the ends of their paths, with or without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._by_end: dict[str, list[str]] = {}
        for path in self.paths:
            parts = _without_suffix(plain_name(path)).split("/")
            for end in {parts[-1], "/".join(parts[-2:])}:
                self._by_end.setdefault(end, []).append(path)

    def matches(self, cell: str) -> list[str]:
        """A cell may lack the start of a path, or have the start that it had on another machine."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        stem = _without_suffix(name)
        parts = stem.split("/")
        found = {}
        for path in self._by_end.get("/".join(parts[-2:])) or self._by_end.get(parts[-1], []):
            own = plain_name(path) if stem != name else _without_suffix(plain_name(path))
            if f"/{own}".endswith(f"/{name}") or name.endswith(f"/{own}"):
                found[path] = min(len(own), len(name))
        longest = max(found.values(), default=0)
        return [path for path, length in found.items() if length == longest]


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def read_rows(path: Path) -> list[Row]:
    """Those that are not empty, without the spaces around their cells."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise DataError(f"{path} is past the limit of {MAX_TABLE_BYTES >> 20} MiB for a table")
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
        lines = [line.strip()[:500] for line in text.splitlines() if line.strip(",;\t| ")]
        sample = "\n".join(lines[len(lines) // 2 :][:20])  # well below any title
        delimiter = csv.Sniffer().sniff(sample, ",;\t| ").delimiter
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
    except csv.Error as error:
        raise NoLabels(
            f"{path} is no table: each row needs a file name and a label, with the same number "
            "of commas, semicolons or tabs"
        ) from error
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"cannot read line {reader.line_num} of {path}: {error}") from error
    return [row for row in rows if any(row.cells)]


def find_columns(
    path: Path, rows: Sequence[Row], images: ImageIndex, label_column: str | None
) -> tuple[Columns, list[Row]]:
    """The columns, and the rows below the header and any title."""
    sample = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    scores = [
        _file_score(cells, images)
        for cells in zip_longest(*(x.cells for x in sample), fillvalue="")
    ]
    if not any(count for count, _ in scores):
        raise NoLabels(f"no column of {path} names images that are in the folder of --data")
    best = [number for number, score in enumerate(scores) if score == max(scores)]
    header, body = _find_header(rows, best[0], images, label_column)
    width = max(map(_width, [header] if header else body))
    names = [header.cell(number) if header else str(number + 1) for number in range(width)]
    for row in body:
        if _width(row) > width:
            raise DataError(
                f"line {row.line} of {path} has more cells than the header; "
                "put a label that contains the separator in double quotes"
            )
    files = [number for number in best if number < width and names[number]] or best
    if len(files) > 1 and any(len({row.cell(x) for x in files}) > 1 for row in body):
        raise DataError(
            f"several columns of {path} name images: {some([names[x] for x in files])}; keep one"
        )
    split = _split_column(names, body)
    others = {n: name for n, name in enumerate(names) if name and n not in (*files, split)}
    label = _label_column(path, others, label_column)
    return Columns(files[0], label, split, names[label]), body


def _width(row: Row) -> int:
    return max(number for number, cell in enumerate(row.cells, 1) if cell)


def _file_score(cells: Sequence[str], images: ImageIndex) -> tuple[int, bool]:
    """Row numbers can match files too, so among equals the column with extensions wins."""
    named = [cell for cell in set(cells) if cell and images.matches(cell)]
    return len(named), any(cell != _without_suffix(cell) for cell in named)


def _find_header(
    rows: Sequence[Row], file: int, images: ImageIndex, label_column: str | None
) -> tuple[Row | None, list[Row]]:
    def names_image(row: Row) -> bool:
        cell = row.cell(file)
        return cell != _without_suffix(cell) or bool(cell and images.matches(cell))

    start = next(number for number, row in enumerate(rows) if names_image(row))
    wide = [number for number in range(start) if sum(map(bool, rows[number].cells)) > 1]
    titles = {*LABEL_COLUMNS, *_FILE_COLUMNS, column_key(label_column or "label")}
    titled = [number for number in wide if titles & set(map(column_key, rows[number].cells))]
    if not wide:
        return None, list(rows[start:])
    header = rows[place := titled[-1] if titled else wide[0]]
    cells = (pair for row in rows[start:] for pair in zip(row.cells, header.cells, strict=False))
    if not titled and any(cell and cell == above for cell, above in cells):
        return None, list(rows[place:])  # it has a label, so it is a row whose image is missing
    return header, [row for row in rows[place + 1 :] if row.cells != header.cells]


def _split_column(names: Sequence[str], body: Sequence[Row]) -> int | None:
    for number, name in enumerate(names):
        values = [SplitName.of(value) for value in {row.cell(number) for row in body}]
        is_titled = column_key(name) in _SPLIT_COLUMNS and any(x.word for x in values)
        is_evident = len(names) > 2 and all(x.word and not x.rest for x in values)
        if is_titled or is_evident:
            return number
    return None


def _label_column(path: Path, columns: dict[int, str], wanted: str | None) -> int:
    if not columns:
        raise NoLabels(f"{path} has no column of labels beside its file names")

    def called(name: str) -> Iterator[int]:
        return (x for x, own in columns.items() if column_key(own) == column_key(name))

    if wanted is not None:
        found = list(called(wanted)) or [x for x in columns if str(x + 1) == wanted]
    else:
        found = next(filter(None, (list(called(name)) for name in LABEL_COLUMNS)), list(columns))
    if len(found) != 1:
        choices = some(list(columns.values()), most=20)
        if wanted is not None and not found:
            raise NoSuchColumn(f"{path} has no column of labels {wanted!r}; choose from {choices}")
        raise DataError(
            f"cannot tell which column of {path} holds the labels; "
            f"give --label-column one of {choices}, by name or by number"
        )
    return found[0]


def class_name(cell: str) -> str:
    """A spreadsheet, pandas or NumPy may have written 3 as 3.0 or 3.000e+00."""
    is_float = re.fullmatch(r"-?\d{1,15}(\.0+|(\.\d+)?[eE]\+\d\d)", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else cell


def doubtful_labels(names: Collection[str]) -> Iterator[str]:
    """Warnings about labels that look like slips."""
    keys = {x: unicodedata.normalize("NFKC", x).casefold().rstrip(".") for x in names}
    spellings = Counter(keys.values())
    if alike := sorted(name for name, key in keys.items() if spellings[key] > 1):
        yield f"labels that are spelt almost alike are taken as separate classes: {some(alike)}"
    if blank := sorted(name for name, key in keys.items() if _MISSING.fullmatch(key)):
        yield f"{some(blank)} is taken as a class; leave the cell empty if an image has no label"

"""Images whose classes, and perhaps splits, come from tables or from their files' names."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tdmer.data._cells import ImageIndex, label_in_name, refuse_alike, refuse_missing_values
from tdmer.data._dataset import DataError, DataOptions, Dataset, some
from tdmer.data._files import TABLE_SUFFIXES, Notes, entries, find_images, subfolders
from tdmer.data._layout import SplitName, are_splits, by_preference, require_split
from tdmer.data._listings import ByClass, assemble_files
from tdmer.data._table import Columns, NoLabels, NoSuchColumn, Row, find_columns, read_rows

# Tables are sought near the top. A folder with more has one for each image, or none for the set.
_MOST_TABLES = _MOST_FOLDERS = 20
_SEARCH_DEPTH = 4


class _Table(NamedTuple):
    path: Path
    columns: Columns
    rows: Sequence[Row]
    folder: str = ""  # below which its images lay when the run began


class _Entry(NamedTuple):
    image: str
    label: str
    split: str  # empty where nothing names one
    table: Path
    line: int


def open_labelled(root: Path, options: DataOptions) -> Dataset:
    """As a resumed run began, or as `labels` or `label_from_name` says."""
    images, notes = ImageIndex(find_images(root)), Notes(root)
    if options.layout:
        tables = [
            _Table(root / x["path"], Columns(*x["columns"]), read_rows(root / x["path"]), x["in"])
            for x in options.layout["tables"]
        ]
        return _assemble(root, tables, images, options, notes)
    if options.labels is None:
        return _assemble(root, [], images, options, notes)
    if options.label_from_name:
        raise DataError("--labels and --label-from-name both give the labels; drop one")
    path = options.labels if options.labels.exists() else root / options.labels
    if not path.is_file():
        raise NoLabels(f"--labels needs a file, and {options.labels} is not one")
    if ".." not in (relative := _seen_from(root, path)).parts:
        path = root / relative
    table = _read(path, images, options)
    return _assemble(root, _with_companions(table, images, options, notes), images, options, notes)


def open_with_evident_table(root: Path, options: DataOptions) -> Dataset | None:
    """None if no table in the folder labels its images. Several readings are refused."""
    if not (paths := list(_find_tables(root))):
        return None
    images, notes = ImageIndex(find_images(root)), Notes(root)
    readings: dict[Path, _Table | DataError] = {}
    for path in paths:
        try:
            readings[path] = _read(path, images, options)
        except NoLabels:
            continue
        except DataError as error:  # an unreadable .txt is more likely prose than a table
            if path.suffix.lower() != ".txt" or error.__cause__ is None:
                readings[path] = error
    candidates = [x for x in readings if not _split_of(x, root).tests] or list(readings)
    if len(candidates) > 1:
        raise DataError(
            f"{root} has several tables that may label its images: "
            f"{some([notes.name(x) for x in candidates])}; choose one with --labels"
        )
    if not candidates:
        return None
    if isinstance(table := readings[candidates[0]], DataError):
        raise table
    return _assemble(root, _with_companions(table, images, options, notes), images, options, notes)


def _seen_from(root: Path, table: Path) -> Path:
    return Path(os.path.relpath(table.parent.resolve(), root.resolve()), table.name)


def _read(path: Path, images: ImageIndex, options: DataOptions) -> _Table:
    return _Table(path, *find_columns(path, read_rows(path), images, options.label_column))


def _find_tables(folder: Path, depth: int = _SEARCH_DEPTH) -> Iterator[Path]:
    """A competition's sample submission has labels too, but they are made up."""
    with suppress(DataError):
        files = [Path(x) for x in entries(folder) if x.name.lower().endswith(TABLE_SUFFIXES)]
        if len(files) > _MOST_TABLES:
            files = [x for x in files if x.suffix.lower() != ".txt"][:_MOST_TABLES]
        yield from (x for x in files if x.is_file() and "submission" not in x.name.lower())
        if depth > 1 and len(below := subfolders(folder)) <= _MOST_FOLDERS:
            for child in below:
                yield from _find_tables(child, depth - 1)


def _split_of(table: Path, root: Path) -> SplitName:
    """By its name, as in `val.csv`, or by its folder's, as in `val/labels.csv`."""
    name = SplitName.of(table.stem)
    if name.word is None and table.parent != root and table.is_relative_to(root):
        name = SplitName.of(f"{table.parent.name}/{table.stem}")
    return name


def _with_companions(
    table: _Table, images: ImageIndex, options: DataOptions, notes: Notes
) -> list[_Table]:
    """`train.csv` brings `val.csv` and `test.csv` with it."""
    root, tables = notes.root, [table]
    own, same_column = (
        _split_of(table.path, root),
        replace(options, label_column=table.columns.label_name),
    )
    for path in dict.fromkeys([*_find_tables(table.path.parent, 1), *_find_tables(root)]):
        split = _split_of(path, root)
        is_near = table.path.parent.parent == path.parent.parent or path.parent == table.path.parent
        is_alike = is_near and path.suffix == table.path.suffix and split.rest == own.rest
        if is_alike and split.tests and not own.tests:
            with suppress(NoLabels, NoSuchColumn):
                tables.append(_read(path, images, same_column))
        if split.word and all(path != x.path for x in tables):
            notes.pass_over("tables", path)
    return tables


def _entries_of(
    table: _Table, images: ImageIndex, options: DataOptions, notes: Notes
) -> Iterator[_Entry]:
    path, columns, root = table.path, table.columns, notes.root
    named_split, is_resumed = _split_of(path, root).word or "", options.layout is not None
    home = _seen_from(root, path).parent.as_posix()
    for row in table.rows:
        file, split = row.cell(columns.file), row.cell(columns.split) or named_split
        matches = images.matches(file, columns.moved) if file else []
        found = [x for x in matches if x.startswith(table.folder)]
        if len(found) > 1:
            found = _nearest(found, file, home, split)
        place = f"line {row.line} of {path}"
        if len(found) > 1:
            raise DataError(f"{file!r} in {place} may be {some(found)}; give its path in the table")
        if not found and is_resumed:  # the run's fingerprint tells whether it is still needed
            continue
        if not (label := columns.label_of(row, place)):
            notes.pass_over("rows without a label", f"line {row.line} of {notes.name(path)}")
        elif found:
            yield _Entry(found[0], label, split, path, row.line)
        elif options.skip_damaged:
            notes.pass_over("rows without an image", f"line {row.line} of {notes.name(path)}")
        else:
            raise DataError(
                f"{place} names {file!r}, which is no image in {root}; "
                "correct the row, or pass --skip-damaged"
            )


def _nearest(found: list[str], file: str, home: str, split: str) -> list[str]:
    """Among files of one name: the one beside the table, or else those in the row's split."""
    beside = [x for x in found if x == posixpath.normpath(f"{home}/{file}")]
    wanted = SplitName.of(split or "train")
    splits = {x: SplitName.of(posixpath.dirname(x)) for x in found}
    same = [x for x in found if splits[x].word == wanted.word]
    alike = [x for x in found if splits[x].word and splits[x].trains == wanted.trains]
    return beside or same or alike or found


def _assemble(
    root: Path, tables: Sequence[_Table], images: ImageIndex, options: DataOptions, notes: Notes
) -> Dataset:
    """Without `tables`, the labels come from the files' names."""
    by_table = [list(_entries_of(table, images, options, notes)) for table in tables]
    listed = [entry for own in by_table for entry in own] if tables else _named(images, root)
    record: dict[str, Any] = dict(options.layout or _decide_splits(listed, options, notes))
    if not options.layout:  # a resumed run takes all this over, since it may have lost some files
        record["tables"] = [
            {
                "path": str(_seen_from(root, x.path)),
                "columns": [*x.columns],
                "in": _common_folder(y),
            }
            for x, y in zip(tables, by_table, strict=True)
        ]
    if (level := record["split_level"]) is not None:
        listed = [x._replace(split=x.image.split("/")[level]) for x in listed]
    train, test = _divide(listed, record["test"], notes)
    names = options.class_names or _class_names(train, test, options, notes)
    mentioned = {entry.image for entry in listed}
    for image in images.paths:
        if image not in mentioned:
            notes.pass_over("images without a label", root / image)

    words, used = "classes from the files' names", ["label_from_name"]
    if tables:
        name, used = tables[0].columns.label_name, ["labels", "label_column"]
        source = f"column {name}" if name else "the columns"
        words = f"classes from {source} of {notes.name(tables[0].path)}"
    if record["test"] is not None:
        sources = sorted({notes.name(x.table) for x in listed if x.split == record["test"]})
        words += f", test images from the split {record['test']}"
        words += f" in {some(sources)}" if tables else ""
    used.append("holdout" if record["test"] is None else "test_split")
    found, splits = notes.found(words, used, record), {entry.split for entry in listed}
    if len(splits) == 1 and SplitName.of(only := splits.pop()).tests:
        found = replace(found, lone_test_split=only)
    test_files = None if record["test"] is None else (root, test)
    return assemble_files(names, (root, train), test_files, options, found)


def _named(images: ImageIndex, root: Path) -> list[_Entry]:
    labels = ((image, label_in_name(image)) for image in images.paths)
    return [_Entry(image, label, "", root, 0) for image, label in labels if label]


def _decide_splits(listed: Sequence[_Entry], options: DataOptions, notes: Notes) -> dict[str, Any]:
    splits, level = {entry.split for entry in listed}, None
    if len(splits) == 1:  # the folders may tell more
        depth = _common_folder(listed).count("/")
        if are_splits(folders := {entry.image.split("/")[depth] for entry in listed}):
            splits, level = folders, depth
    notes.test_splits = by_preference(sorted(splits)) if len(splits) > 1 else []
    test = next(iter(notes.test_splits), None)
    if options.test_split is not None:
        test = require_split(options.test_split, [x for x in sorted(splits) if not _trains(x)])
    return {"split_level": level, "test": test}


def _common_folder(listed: Sequence[_Entry]) -> str:
    start = posixpath.commonprefix([entry.image for entry in listed])
    return start[: start.rfind("/") + 1]


def _trains(split: str) -> bool:
    return not split or SplitName.of(split).trains


def _divide(listed: Sequence[_Entry], test: str | None, notes: Notes) -> tuple[ByClass, ByClass]:
    """The training and test images in order of path, so that the order of the rows is free."""
    counts = Counter(entry.split for entry in listed)
    trained = {x for x in counts if _trains(x) or (test is None and len(counts) == 1)}
    for split in sorted(counts.keys() - trained - {test}):
        notes.pass_over("splits", f"{split} ({counts[split]:,} rows)")
    used = [entry for entry in listed if entry.split in trained or entry.split == test]
    seen: dict[str, _Entry] = {}
    for entry in used:
        first = seen.setdefault(entry.image, entry)
        if first.label != entry.label or (first.split == test) != (entry.split == test):
            raise DataError(
                f"line {first.line} of {first.table} and line {entry.line} of {entry.table} give "
                f"{entry.image} different labels or splits; an image can have only one of each"
            )
    parts: tuple[dict[str, list[str]], dict[str, list[str]]] = ({}, {})
    for image in sorted(seen):
        parts[seen[image].split == test].setdefault(seen[image].label, []).append(image)
    return parts


def _class_names(train: ByClass, test: ByClass, options: DataOptions, notes: Notes) -> list[str]:
    if not train:
        raise DataError(f"no training image of {notes.root} has a label")
    only_tested = test.keys() - train.keys()
    if unknown := sorted(only_tested - {*options.learnt}):
        raise DataError(f"the test images have classes without training images: {some(unknown)}")
    refuse_alike(train, options.learnt, "spell them the same")
    refuse_missing_values(train, options.learnt)
    are_numbers = all(name.isdecimal() for name in train)
    return [*sorted(train, key=lambda x: (len(x) * are_numbers, x)), *sorted(only_tested)]

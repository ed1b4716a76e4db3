"""Any labelled image data set in Hugging Face's Parquet files."""

import json
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdmer.data._cells import refuse_alike
from tdmer.data._dataset import LABEL_COLUMNS, DataError, DataOptions, Dataset, column_key, some
from tdmer.data._decode import Source
from tdmer.data._files import Notes, is_clutter
from tdmer.data._layout import (
    TRAIN_WORDS,
    USUAL_TESTS,
    SplitName,
    by_preference,
    require_split,
)
from tdmer.data._listings import Listing, assemble, protocol_for, required_folder
from tdmer.data._splits import held_out

# Reading images and labels from Parquet files with Hugging Face's column layout.


_ROWS_AT_ONCE = 128


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a large row group is read page by page instead of whole.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path}: {error}") from error


def read_schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def feature(schema: pa.Schema, column: str) -> dict[str, Any]:
    """What Hugging Face keeps about a column in the schema, if anything."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column])
    except (KeyError, TypeError, ValueError):
        return {}


def read_labels(path: Path, image_column: str, label_column: str) -> pa.ChunkedArray:
    with _opened(path) as file:
        columns = file.schema_arrow.names
        for column in (image_column, label_column):
            if column not in columns:
                raise DataError(f"{path} has no column {column!r}, only {', '.join(columns)}")
        return file.read(columns=[label_column]).column(0)


class ParquetSources:
    """A column's cells, numbered through the files in turn."""

    def __init__(self, paths: Sequence[Path], column: str) -> None:
        self._paths, self._column = paths, column
        sizes = []
        for path in paths:
            with _opened(path) as file:
                sizes.append(file.metadata.num_rows)
        self._starts = np.cumsum([0, *sizes])

    def scan(self, numbers: np.ndarray) -> Iterator[Source]:
        by_file = np.split(numbers, np.searchsorted(numbers, self._starts[1:-1]))
        for path, start, wanted in zip(self._paths, self._starts, by_file, strict=False):
            if len(wanted):
                for number, cell in zip(wanted, self._cells(path, wanted - start), strict=True):
                    content = cell.get("bytes") if isinstance(cell, dict) else cell
                    yield Source(
                        self._name(number), content if isinstance(content, bytes) else None
                    )

    def random_access(self, numbers: np.ndarray) -> Callable[[int], Source]:
        """Parquet cannot seek to a row, so the cells are copied to a nameless temporary file."""
        bounds = np.zeros(len(numbers) + 1, dtype=np.int64)

        def source(position: int) -> Source:
            spool.seek(bounds[position])
            content = spool.read(bounds[position + 1] - bounds[position])
            return Source(self._name(numbers[position]), content or None)

        try:
            spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(source, spool.close)
            for position, cell in enumerate(self.scan(numbers)):
                content = cell.content if isinstance(cell.content, bytes) else b""
                bounds[position + 1] = bounds[position] + spool.write(content)
            spool.flush()
        except OSError as error:
            raise DataError(
                f"cannot copy the Parquet images to a temporary file: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from error
        return source

    def _name(self, number: int) -> str:
        index = int(np.searchsorted(self._starts, number, side="right")) - 1
        return f"row {number - self._starts[index]} of {self._paths[index]}"

    def _cells(self, path: Path, rows: np.ndarray) -> Iterator[object]:
        """Row groups with no wanted row are not read."""
        with _opened(path) as file:
            start = 0
            for group in range(file.num_row_groups):
                stop = start + file.metadata.row_group(group).num_rows
                if np.searchsorted(rows, start) < np.searchsorted(rows, stop):
                    for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [self._column], False):
                        first, last = np.searchsorted(rows, [start, start + len(batch)])
                        yield from batch.column(0).take(rows[first:last] - start).to_pylist()
                        start += len(batch)
                start = stop


# Any labelled image data set in Hugging Face's Parquet files.


_IMAGE_COLUMNS = ("image", "img")


class _Table:
    """A split's files. `names` are the classes that occur, in the order of their label values."""

    def __init__(self, paths: Sequence[Path], image_column: str, label_column: str) -> None:
        self._sources = ParquetSources(paths, image_column)
        self._files = [_read_classes(path, image_column, label_column) for path in paths]
        values = {name: value for names, _ in self._files for name, value in names.items()}
        self.names = sorted(values, key=lambda name: (isinstance(values[name], str), values[name]))

    def listing(self, names: Sequence[str]) -> Listing:
        places = {name: place for place, name in enumerate(names)}
        parts = [
            np.array([places.get(name, -1) for name in own_names], dtype=np.int64)[rows]
            for own_names, rows in self._files
        ]
        classes = np.concatenate(parts)
        return Listing(self._sources, np.flatnonzero(classes >= 0), classes[classes >= 0])


def open_parquet(options: DataOptions) -> Dataset:
    """A folder of files named after their splits, or a hold-out from the training files."""
    notes, splits = _find_files(options)
    record = options.layout or _decide(splits, options, notes)
    train_paths, columns = splits.get(record["train"]), (record["images"], record["labels"])
    if train_paths is None:
        raise _nothing_to_train_on(notes.root)
    for split in sorted(splits.keys() - {record["train"], record["test"]}):
        for path in splits[split]:
            notes.pass_over("Parquet files", path)
    test_paths = splits.get(record["test"], [])
    table = _Table(train_paths, *columns)
    names = options.class_names or table.names
    if not names:
        raise DataError(f"{train_paths[0]} has no rows")
    if options.class_names is None and "names" not in feature(
        read_schema(train_paths[0]), columns[1]
    ):
        refuse_alike(names, options.learnt, "spell them the same")
    train = table.listing(names)
    words = f"classes from column {record['labels']} of {some([*map(notes.name, train_paths)])}"
    if record["test"] is not None:
        if not test_paths:
            raise DataError(f"{notes.root} has lost its {record['test']} files; restore them")
        words += f", test images in {some([*map(notes.name, test_paths)])}"
        test_table = _Table(test_paths, *columns)
        unknown = sorted(set(test_table.names) - set(names))
        if unknown and options.class_names is None:
            raise DataError(
                f"the test files have classes without training images: {', '.join(unknown)}"
            )
        test = test_table.listing(names)
    else:
        for_test = np.zeros(len(train.numbers), dtype=bool)
        for place, name in enumerate(names):
            members = np.flatnonzero(train.classes == place)
            for_test[members] = held_out(name, list(map(str, range(len(members)))), options.holdout)
        train, test = train.divide(for_test)
    found = notes.found(words, ["label_column", "test_split" if test_paths else "holdout"], record)
    protocol = protocol_for(train, options)
    return assemble(names, train, test, protocol, options, found)


def _find_files(options: DataOptions) -> tuple[Notes, dict[str, list[Path]]]:
    """The files by the word that names their split, which is empty where there is none."""
    if options.folder is not None and options.folder.is_file():
        return Notes(options.folder.parent), {"": [options.folder]}
    root = required_folder(options, "the Parquet files")
    splits: dict[str, list[Path]] = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if path.suffix.lower() == ".parquet" and not any(map(is_clutter, relative.parts)):
            if options.resumes_unrecorded:
                words = reversed(re.findall("[a-z]+", str(relative).lower()))
                split = next((word for word in words if word in ("train", *USUAL_TESTS)), None)
            else:
                split = SplitName.of(str(relative)).word
            splits.setdefault(split or "", []).append(path)
    return Notes(root), splits


def _nothing_to_train_on(root: Path) -> DataError:
    return DataError(f"{root} holds no Parquet files to train on, such as train-0.parquet")


def _decide(splits: Mapping[str, list[Path]], options: DataOptions, notes: Notes) -> dict[str, Any]:
    """The splits and the columns to use, which a resumed run takes over."""
    alone = [split for split in splits if len(splits) == 1 and split not in USUAL_TESTS]
    train = next((split for split in (*TRAIN_WORDS, "", *alone) if split in splits), None)
    if train is None:
        raise _nothing_to_train_on(notes.root)
    if len(parents := sorted({str(path.parent) for path in splits[train]})) > 1:
        raise DataError(
            f"there are training files in {', '.join(parents)}; give the path of one of them"
        )
    images, labels = _choose_columns(splits[train][0], options)
    tests = notes.test_splits = [
        split
        for split in by_preference(splits.keys() - {train})
        if split in USUAL_TESTS or labels in read_schema(splits[split][0]).names
    ]
    wanted = options.test_split
    test = next(iter(tests), None) if wanted is None else require_split(wanted, tests)
    return {"train": train, "test": test, "images": images, "labels": labels}


def _choose_columns(path: Path, options: DataOptions) -> tuple[str, str]:
    schema = read_schema(path)
    images = [field.name for field in schema if _holds_bytes(field.type)]
    images = [name for name in _IMAGE_COLUMNS if name in images][:1] or images
    labels = _label_columns(schema, options)
    for role, found, remedy in (
        ("images", images, f"name that column {_IMAGE_COLUMNS[0]!r}"),
        ("labels", labels, "give one of these to --label-column"),
    ):
        if len(found) != 1:
            raise DataError(
                f"cannot tell which column of {path} holds the {role}: it has "
                f"{', '.join(schema.names)}; {remedy}"
            )
    return images[0], labels[0]


def _label_columns(schema: pa.Schema, options: DataOptions) -> list[str]:
    """The best candidates. One with a usual name wins even if its values turn out unfit."""
    if (wanted := options.label_column) is not None:
        numbered = [name for number, name in enumerate(schema.names, 1) if str(number) == wanted]
        alike = [name for name in schema.names if column_key(name) == column_key(wanted)]
        return [wanted] if wanted in alike else alike or numbered
    declared = [name for name in schema.names if "names" in feature(schema, name)]
    fit = declared or [field.name for field in schema if _holds_labels(field.type)]
    usual = [name for name in LABEL_COLUMNS if name in fit]
    if not options.resumes_unrecorded:
        for among in (fit, declared or schema.names):
            usual += [x for name in LABEL_COLUMNS for x in among if column_key(x) == name]
    return usual[:1] or fit


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _holds_labels(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _read_classes(
    path: Path, image_column: str, label_column: str
) -> tuple[dict[str, int | str], np.ndarray]:
    """The label value of each class name that occurs, and each row's place among those names."""
    labels = read_labels(path, image_column, label_column)
    kind = labels.type
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind):
        with suppress(pa.ArrowException):  # a safe cast refuses fractions and NaN
            labels = labels.cast(pa.int64())
    if not _holds_labels(labels.type) or labels.null_count:
        raise DataError(
            f"{path} needs a whole number or a name in every row of {label_column!r}; "
            "--label-column chooses another column"
        )
    distinct, rows = np.unique(labels.to_numpy(), return_inverse=True)
    values = distinct.tolist()
    names = feature(read_schema(path), label_column).get("names")
    if not names or not pa.types.is_integer(labels.type):
        return {str(value): value for value in values}, rows
    if not all(0 <= value < len(names) for value in values):
        raise DataError(
            f"{path} has labels outside 0 to {len(names) - 1}; move an unlabelled split elsewhere"
        )
    # ImageNet has two classes called "crane".
    return {
        f"{names[value]} ({value})" if names.count(names[value]) > 1 else str(names[value]): value
        for value in values
    }, rows

"""Any labelled image data set in Hugging Face's Parquet files."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tdmer.data._dataset import TEST_SPLITS, DataError, DataOptions, Dataset
from tdmer.data._files import is_clutter
from tdmer.data._holdout import held_out
from tdmer.data._parquet import ParquetSources, feature, read_labels, read_schema
from tdmer.data._protocols import Listing, assemble, protocol_for, required_folder

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class")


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
    train_paths, test_paths = _find_files(options)
    columns = _choose_columns(train_paths[0])
    table = _Table(train_paths, *columns)
    names = options.class_names or table.names
    if not names:
        raise DataError(f"{train_paths[0]} has no rows")
    train = table.listing(names)
    if test_paths:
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
    return assemble(names, train, test, protocol_for(train, options.image_size), options)


def _find_files(options: DataOptions) -> tuple[list[Path], list[Path]]:
    if options.folder is not None and options.folder.is_file():
        return [options.folder], []
    root = required_folder(options, "the Parquet files")
    splits: dict[str | None, list[Path]] = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if path.suffix.lower() == ".parquet" and not any(map(is_clutter, relative.parts)):
            words = reversed(re.findall("[a-z]+", str(relative).lower()))
            split = next((word for word in words if word in ("train", *TEST_SPLITS)), None)
            splits.setdefault(split, []).append(path)
    train = splits.get("train") or splits.get(None)
    if train is None:
        raise DataError(f"{root} holds no Parquet files to train on, such as train-0.parquet")
    if len(parents := sorted({str(path.parent) for path in train})) > 1:
        raise DataError(
            f"there are training files in {', '.join(parents)}; give --data one of them"
        )
    tests = (splits[name] for name in TEST_SPLITS if name in splits)
    return train, next(tests, [])


def _choose_columns(path: Path) -> tuple[str, str]:
    schema = read_schema(path)
    images = [field.name for field in schema if _holds_bytes(field.type)]
    labels = [name for name in schema.names if "names" in feature(schema, name)]
    labels = labels or [field.name for field in schema if _holds_labels(field.type)]

    def choose(role: str, candidates: list[str], usual: Sequence[str]) -> str:
        chosen = [name for name in usual if name in candidates][:1] or candidates
        if len(chosen) != 1:
            raise DataError(
                f"cannot tell which column of {path} holds the {role}: it has "
                f"{', '.join(schema.names)}; name that column {usual[0]!r}"
            )
        return chosen[0]

    return choose("images", images, _IMAGE_COLUMNS), choose("labels", labels, _LABEL_COLUMNS)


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
    if not _holds_labels(labels.type) or labels.null_count:
        raise DataError(f"{path} needs an integer or a name in every row of {label_column!r}")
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

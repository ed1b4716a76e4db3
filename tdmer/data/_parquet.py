"""Reading images and labels from Parquet files with Hugging Face's column layout."""

import json
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdmer.data._dataset import DataError
from tdmer.data._decode import Source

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

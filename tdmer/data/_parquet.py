"""Images in Parquet files with Hugging Face's column layout."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor

from tdmer.data._dataset import DataError


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path}: {error}") from error


class ParquetSplit:
    """The RGB images of some Parquet files. Only the rows asked for are decoded."""

    def __init__(
        self, paths: list[Path], image_column: str, label_column: str, size: tuple[int, int]
    ) -> None:
        self._paths = paths
        self._image_column = image_column
        self._label_column = label_column
        self._size = size
        self.classes = torch.cat([self._read_labels(path) for path in paths])

    def class_names(self) -> list[str] | None:
        """The names that Hugging Face keeps in the schema, if they are there."""
        with _opened(self._paths[0]) as file:
            metadata = file.schema_arrow.metadata
        try:
            features = json.loads(metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[self._label_column]["names"]]
        except (KeyError, TypeError, ValueError):
            return None

    def read(self, rows: Tensor) -> Tensor:
        images = np.empty((len(rows), 3, *self._size), np.uint8)
        for position, (path, row, cell) in enumerate(self._cells(rows.numpy())):
            images[position] = self._decode(cell, f"row {row} of {path}").transpose(2, 0, 1)
        return torch.from_numpy(images)

    def _read_labels(self, path: Path) -> Tensor:
        with _opened(path) as file:
            columns = file.schema_arrow.names
            for column in (self._image_column, self._label_column):
                if column not in columns:
                    raise DataError(f"{path} has no column {column!r}, only {', '.join(columns)}")
            labels = file.read(columns=[self._label_column]).column(0)
        if not pa.types.is_integer(labels.type) or labels.null_count:
            raise DataError(f"{path} needs an integer in every row of {self._label_column!r}")
        return torch.from_numpy(labels.to_numpy().astype(np.int64))

    def _cells(self, rows: np.ndarray) -> Iterator[tuple[Path, int, object]]:
        """Each wanted row's file, its number in that file, and its image cell."""
        start = 0
        for path in self._paths:
            file_start = start
            with _opened(path) as file:
                for batch in file.iter_batches(1024, columns=[self._image_column]):
                    first, last = np.searchsorted(rows, [start, start + len(batch)])
                    wanted = rows[first:last]
                    cells = batch.column(0).take(wanted - start).to_pylist()
                    for row, cell in zip(wanted, cells, strict=True):
                        yield path, row - file_start, cell
                    start += len(batch)

    def _decode(self, cell: object, place: str) -> np.ndarray:
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise DataError(f"{place} holds no image bytes")
        height, width = self._size
        try:
            with Image.open(io.BytesIO(content)) as image:
                if image.size != (width, height):
                    raise DataError(
                        f"{place} is {image.width}×{image.height} pixels, not {width}×{height}"
                    )
                return np.asarray(image.convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            raise DataError(f"{place} is a damaged image; fetch the file again") from error

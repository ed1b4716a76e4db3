"""Some classes' feature maps, which take the place of their images."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from tdmer.data._dataset import DataError, LabelledImages
from tdmer.data._images import WHOLE, Shard, TaskImages
from tdmer.data._uploads import Uploads
from tdmer.memory import gather
from tdmer.ops import ImageShape, image_shape

_LARGEST = torch.finfo(torch.float16).max


class TaskMaps(TaskImages):
    """The chosen `rows` of float (N, C, H, W) maps on the CPU, or all. They are read as float32."""

    def __init__(self, maps: Tensor, labels: Tensor, rows: Tensor | None = None) -> None:
        self.labels, self.shape, self._maps = labels, image_shape(maps), maps
        self._rows = torch.arange(len(maps)) if rows is None else rows

    @classmethod
    def spilled(cls, batches: Iterable[Tensor], shape: ImageShape, labels: Tensor) -> "TaskMaps":
        """Keep the batches as float16 in a temporary file, which lasts as long as the maps."""
        if not len(labels):
            return cls(torch.empty(0, *shape), labels)
        with tempfile.TemporaryFile(buffering=0) as file:
            for maps in batches:
                values = maps.clamp(-_LARGEST, _LARGEST).half().contiguous().cpu().numpy()
                try:
                    values.tofile(file)
                except OSError as error:
                    raise DataError(
                        f"cannot write {len(labels) * values[0].nbytes:,} bytes of feature maps to "
                        f"{tempfile.gettempdir()} ({error}); set TMPDIR to a folder with room"
                    ) from error
            mapped = np.memmap(file, np.float16, "r+", shape=(len(labels), *shape))
        return cls(torch.from_numpy(mapped), labels)

    def batches(self, batch_size: int, shard: Shard = WHOLE) -> Iterator[LabelledImages]:
        part, uploads = shard.of(0, len(self)), Uploads(self.labels.device)
        for start in part[::batch_size]:
            stop = min(start + batch_size, part.stop)
            maps = self.read(np.arange(start, stop)).contiguous(memory_format=torch.channels_last)
            yield LabelledImages(uploads.send(maps), self.labels[start:stop])

    def read(self, positions: np.ndarray) -> Tensor:
        return self._maps[gather(self._rows, positions)].float()

    def _subset(self, is_kept: Tensor) -> TaskImages:
        return TaskMaps(self._maps, self.labels[is_kept], self._rows[is_kept])

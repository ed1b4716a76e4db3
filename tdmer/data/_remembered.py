"""A memory's exemplars, read as if they were a data set's images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdmer.data._images import StreamedImages, TaskImages
from tdmer.data._workers import Workers
from tdmer.memory import ReplayMemory


def labels_of(memory: ReplayMemory) -> Tensor:
    """Each exemplar's label, by position, on the CPU."""
    counts = memory.counts()
    sizes = torch.tensor([sum(pair) for pair in counts.values()], dtype=torch.int64)
    return torch.tensor(list(counts), dtype=torch.int64).repeat_interleave(sizes)


def remembered_images(memory: ReplayMemory, device: torch.device) -> TaskImages:
    """The exemplars in order of position. They are decoded each time that they are read."""
    split = _Exemplars(memory, labels_of(memory))
    return StreamedImages(split, torch.arange(len(memory)), split.classes.to(device), Workers(0))


@dataclass(frozen=True)
class _Exemplars:
    memory: ReplayMemory
    classes: Tensor

    def read(self, rows: Tensor) -> Tensor:
        return self.memory.batch(rows)[0].contiguous().cpu()

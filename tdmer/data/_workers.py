"""Decoding groups of images in loader workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from tdmer.data._dataset import DataError
from tdmer.data._decode import Source, View, centre_view, decode, random_view

Task = TypeVar("Task")
Result = TypeVar("Result")


class Job(NamedTuple):
    sources: Sequence[Source]
    view: View
    crop_seeds: Sequence[int] | None = None  # one per image asks for random resized crops


def render(job: Job) -> Tensor:
    """The job's images as uint8 (N, 3, size, size)."""
    size = job.view.size
    pixels = np.empty((len(job.sources), 3, size, size), np.uint8)
    for row, source in enumerate(job.sources):
        if job.crop_seeds is None:
            image = centre_view(source, job.view)
        else:
            image = random_view(source, size, job.crop_seeds[row])
        pixels[row] = np.asarray(image).transpose(2, 0, 1)
    return torch.from_numpy(pixels)


def find_faults(sources: Sequence[Source]) -> list[tuple[int, str, str]]:
    """The position, name and complaint of each image that cannot be decoded."""
    faults = []
    for position, source in enumerate(sources):
        try:
            decode(source)
        except DataError as error:
            faults.append((position, source.name, str(error)))
    return faults


def in_workers(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """`map`, in order, with at most two tasks per worker taken ahead."""
    if workers == 0:
        yield from map(function, tasks)
        return
    loader = data.DataLoader(
        _Call(function),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    for result in loader:
        if isinstance(result, DataError):
            raise result
        yield result


class _Call(data.Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        try:
            result = self._function(task)
        except DataError as error:  # the loader would bury its message in a traceback
            return error
        # Left to the queue's thread, a lack of shared memory would keep the loader waiting forever.
        return result.share_memory_() if isinstance(result, Tensor) else result


def _unchanged(result: Result) -> Result:
    return result

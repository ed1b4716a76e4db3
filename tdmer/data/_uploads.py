"""Sending a step's images to the GPU while it still works on the steps before."""

from collections import deque
from functools import cache

import torch
from torch import Tensor

from tdmer.ops import upload

BATCHES_AHEAD = 4


class Uploads:
    """Copies batches on a side stream. What the current stream does next waits for the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: deque[torch.cuda.Event] = deque()

    def send(self, images: Tensor) -> Tensor:
        if self._device.type != "cuda" or not images.is_cpu:
            return images.to(self._device)
        main, side = torch.cuda.current_stream(self._device), _copy_stream(self._device)
        # A host that ran far ahead would fill the memory with batches. The GPU stays busy here.
        self._marks.append(main.record_event())
        if len(self._marks) > BATCHES_AHEAD:
            self._marks.popleft().synchronize()
        with torch.cuda.stream(side):
            sent = upload(images, self._device)
        main.wait_stream(side)
        sent.record_stream(main)  # or a later copy could reuse the memory too soon
        return sent


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)

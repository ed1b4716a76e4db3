"""A training step replayed from a CUDA graph, which spares it a thousand launches."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

Step = Callable[[], Tensor]


class GraphedUpdates:
    """Runs `update(batch)`, with one graph for each size of batch.

    A size's first batch runs eagerly, which makes the optimiser's state and lets cuDNN choose its
    algorithms. A graph holds the learning rates as constants, so it is recorded anew if they move.
    """

    def __init__(
        self, update: Callable[[Any], Tensor], optimizer: optim.Optimizer, device: torch.device
    ) -> None:
        self._update, self._optimizer, self._device = update, optimizer, device
        self._inputs: dict[int, Any] = {}
        self._replays: dict[int, Step] = {}
        self._rates: list[float] = []

    def __call__(self, batch: Any) -> Tensor:
        """`batch` is a named tuple of tensors. The next call may overwrite the result."""
        size = len(batch.labels)
        if size not in self._inputs:
            self._inputs[size] = batch._make(x.to(self._device, copy=True) for x in batch)
            return warm_up(lambda: self._update(self._inputs[size]), self._device)

        for fixed, fresh in zip(self._inputs[size], batch, strict=True):
            fixed.copy_(fresh, non_blocking=True)
        if (rates := [group["lr"] for group in self._optimizer.param_groups]) != self._rates:
            self._rates, self._replays = rates, {}
        if size not in self._replays:
            self._replays[size] = self._record(self._inputs[size])
        return self._replays[size]()

    def _record(self, inputs: Any) -> Step:
        self._optimizer.zero_grad()
        # A fused optimiser already counts its steps on the device, and only wants to be told so.
        groups = [x for x in self._optimizer.param_groups if x.get("capturable") is False]
        for group in groups:
            group["capturable"] = True
        replay = record(partial(self._update, inputs), self._device)
        for group in groups:
            group["capturable"] = False
        return replay


def warm_up(step: Step, device: torch.device) -> Tensor:
    """On a side stream, as torch requires of the steps before a capture."""
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        loss = step()
    main.wait_stream(side)
    return loss


def record(step: Step, device: torch.device) -> Step:
    """Runs nothing yet. A loader's threads may go on using the GPU meanwhile."""
    gc.collect()  # a dead graph that is collected during a capture would spoil it
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay

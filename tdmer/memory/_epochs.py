"""Batches for a training loop, which never wait for a GPU."""

import torch
from torch import Tensor

from tdmer.memory._decoding import batch_from
from tdmer.memory._replay import ReplayMemory
from tdmer.ops import Augment, Draws, image_shape


class EpochReader:
    """Makes batches on `device`: the memory's own, or the CPU. The memory must not change.

    Codes that the batch op cannot read are looked up on the host, which knows the positions too.
    """

    def __init__(self, memory: ReplayMemory, device: torch.device) -> None:
        arena = memory._arena if device == memory.device else memory._arena.snapshot()
        self._arena = arena
        self._on_host = arena.for_host() if arena.has_other_codes and device.type != "cpu" else None

    def batch(
        self,
        positions: Tensor,
        host_positions: Tensor,
        new: tuple[Tensor, Tensor],
        augment: Augment,
        dtype: torch.dtype | None,
        draws: Draws,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `ReplayMemory.batch`. Only the exemplars among `host_positions` matter."""
        shape = self._arena.image_shape or image_shape(new[0])
        found = None if self._on_host is None else self._on_host.find_codes(host_positions, shape)
        return batch_from(self._arena, shape, positions, new, augment, draws, dtype, False, found)

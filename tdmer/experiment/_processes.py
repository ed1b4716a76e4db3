"""The processes of a run: one, or all that torchrun started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tdmer.data import Shard

_TIMEOUT = timedelta(hours=12)  # the others wait while the leader checks files or encodes

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> Shard:
        return Shard(self.rank, self.size)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work. All get its result, or raise its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def agree_on(self, value: object) -> bool:
        differs = value != self.from_leader(lambda: value)
        return not self.sum(torch.tensor(int(differs)))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, in order of rank, on the leader's CPU.

        The other processes get back their own rows.
        """
        if self.size == 1:
            return rows
        parts: list[Any] = [None] * self.size
        dist.gather_object(rows.cpu(), parts if self.leads else None)
        return torch.cat(parts) if self.leads else rows

    @torch.no_grad()
    def copy_from_leader(self, module: nn.Module) -> None:
        if self.size > 1:
            for tensor in module.state_dict().values():
                dense = tensor.contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)


def local_rank() -> int | None:
    """This process's number on its machine, if it is one of several."""
    return int(os.environ.get("LOCAL_RANK", "0")) if _launched_size() > 1 else None


@contextmanager
def join_processes(device: torch.device) -> Iterator[ProcessGroup]:
    if _launched_size() == 1:
        yield ProcessGroup()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after an error: it could wait for processes that never come


def _launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))

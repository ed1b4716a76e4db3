"""Which errors are no fault of tdmer's code, and the one line that explains each."""

import re
from typing import NamedTuple

import torch

from tdmer.data import DataError
from tdmer.experiment import DivergenceError, SettingsError
from tdmer.memory import BudgetError
from tdmer.tools import ToolError, printable

USER_ERROR = 2

# torch has a class for only one of these failures, so the others are known by their words.
_SHARED_MEMORY = re.compile(r"out of shared memory|unable to [\w ()]+ file </torch_")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited)")
_GPU_MEMORY = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN|SOLVER)_STATUS_\w*ALLOC\w*_FAILED")
_NOT_REPEATABLE = re.compile(r"(.+?) does not have a deterministic implementation")
_HOST_MEMORY = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|could not create a primitive$"
)

_LESS_MEMORY = {  # by command
    "run": "lower --batch-size, --image-size or --memory, or add --stream",
    "learn": "lower --image-size or --memory-per-class, or choose a smaller --backbone",
    "compress": "lower --image-size",
}


class Failure(NamedTuple):
    message: str
    status: int


def explain(error: Exception, command: str) -> Failure | None:
    """None for an error that needs its traceback.

    A loader's death arrives as a signal, at any line, so only the top of a command can catch it.
    """
    text = str(error)
    if isinstance(error, SettingsError | DataError | ToolError | BudgetError):
        return Failure(text, USER_ERROR)
    if not isinstance(error, MemoryError | RuntimeError | OSError):
        return None
    remedy = _LESS_MEMORY.get(command, "close other programs")
    if _SHARED_MEMORY.search(text):
        return Failure(
            "the processes that read images ran out of shared memory; "
            "lower --workers, even to 0, or enlarge /dev/shm (in Docker, with --shm-size)",
            USER_ERROR,
        )
    if death := _WORKER_DIED.search(text):
        return Failure(
            f"a process that reads images {death[1].replace('is ', 'was ', 1)}, usually for lack "
            "of memory; lower --workers, even to 0, and repeat the command",
            1,
        )
    if operation := _NOT_REPEATABLE.match(text):
        return Failure(
            f"torch has no deterministic form of {operation[1]}; "
            "use another network, or start again without --deterministic",
            USER_ERROR,
        )
    if isinstance(error, torch.OutOfMemoryError) or _GPU_MEMORY.search(text):
        return Failure(f"the GPU ran out of memory; {remedy}, or use --device cpu", USER_ERROR)
    if isinstance(error, MemoryError) or _HOST_MEMORY.search(text):
        return Failure(f"this machine ran out of memory; {remedy}", USER_ERROR)
    if isinstance(error, DivergenceError | OSError):
        return Failure(text or type(error).__name__, 1)
    return None


def one_line(message: object) -> str:
    """A message may quote a file's name, which must not move the cursor or change the colour."""
    return printable(" ".join(str(message).splitlines()))

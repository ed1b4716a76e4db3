"""How far a sweep's run has come, as its folder shows."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from filelock import FileLock, Timeout

from tdmer.experiment import CHECKPOINT_FILE, RESULTS_FILE, UnusableResults, read_results_file

LOG_FILE = "log.txt"
SWEEP_LOCK = ".sweep-lock"  # held by the sweep that has started the run on its own machine
_RUN_LOCK = ".lock"
_FAILURE_FILE = ".failure"


class State(StrEnum):
    FINISHED = "finished"
    RUNNING = "running"
    QUEUED = "queued"
    FAILED = "failed"
    BROKEN = "broken"
    NEW = "new"

    @property
    def needs_work(self) -> bool:
        return self in (State.FAILED, State.BROKEN, State.NEW)


def read_state(folder: Path) -> State:
    with suppress(OSError, UnusableResults):
        read_results_file(folder / RESULTS_FILE)
        return State.FINISHED
    if _is_held(folder / SWEEP_LOCK) or _is_held(folder / _RUN_LOCK):
        return State.RUNNING
    if read_failure(folder):
        return State.FAILED
    return State.BROKEN if (folder / CHECKPOINT_FILE).exists() else State.NEW


def read_failure(folder: Path) -> str | None:
    path = folder / _FAILURE_FILE
    return path.read_text("utf-8") if path.exists() else None


def record_failure(folder: Path, reason: str) -> None:
    (folder / _FAILURE_FILE).write_text(" ".join(reason.split()), "utf-8", "backslashreplace")


def forget_failure(folder: Path) -> None:
    (folder / _FAILURE_FILE).unlink(missing_ok=True)


def _is_held(lock: Path) -> bool:
    if not lock.exists():
        return False
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True

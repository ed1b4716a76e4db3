"""What a run's process is told."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FIRST_TASKS = ".first-tasks"


@dataclass(frozen=True)
class Job:
    preset: str | None
    values: dict[str, Any]  # on top of the preset; `out` is the run's folder
    threads: int | None = None

    @property
    def folder(self) -> Path:
        return Path(self.values["out"])

    @property
    def first_tasks(self) -> Path:
        return self.folder.parent / FIRST_TASKS

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        return cls(**json.loads(text))


def python_command() -> list[str]:
    """`python -m` searches the current folder first, where a clone may have an unbuilt tdmer."""
    is_searched = any(Path(entry).resolve() == Path.cwd() for entry in sys.path)
    return [sys.executable] if is_searched else [sys.executable, "-P"]


# Does a job in this process and gives the exit status. Its module does the same as a script.
Work = Callable[[Job], int]

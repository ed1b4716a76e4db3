"""The metrics of a run, and results.json."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tdmer.codecs._files import write_atomically
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._evaluation import Accuracy
from tdmer.experiment._settings import Settings

FORMAT = 1
RESULTS_FILE = "results.json"
CLASSIFIERS = ("softmax", "nme", "ridge")

Results = dict[str, Any]


@dataclass(frozen=True)
class TaskResult:
    """The state after a task. The exemplars include those of the task's own classes."""

    classes: int
    raw: int
    coded: int
    bytes: int
    budget_bytes: int
    updates: int
    seconds: float
    accuracy: dict[str, Accuracy]  # by classifier


def summarise(history: Sequence[Accuracy]) -> dict[str, object]:
    """One classifier's metrics, from its accuracy after each task."""
    curve = [accuracy.overall for accuracy in history]
    matrix = [accuracy.by_task for accuracy in history]
    drops = [
        max(row[task] for row in matrix[task:]) - matrix[-1][task]
        for task in range(len(matrix) - 1)
    ]
    return {
        "avg": fmean(curve),
        "last": curve[-1],
        "curve": curve,
        "forgetting": fmean(drops) if drops else 0.0,
        "matrix": matrix,
    }


def collect_results(
    settings: Settings,
    backend: str,
    class_order: Sequence[int],
    class_names: Sequence[str],
    tasks: Sequence[TaskResult],
) -> Results:
    results: Results = {
        "format": FORMAT,
        "config": _without("out", asdict(settings)),  # a run's folder may be moved or renamed
        "backend": backend,
        "class_order": list(class_order),
        "class_names": [class_names[index] for index in class_order],
    }
    for name in CLASSIFIERS:
        scored = all(name in task.accuracy for task in tasks)
        results[name] = summarise([task.accuracy[name] for task in tasks]) if scored else None
    results["tasks"] = [_without("accuracy", asdict(task)) for task in tasks]
    return results


def prepare_folder(folder: Path, overwrite: bool) -> None:
    """Make sure, before any training, that the results can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingsError(
            f"cannot write to the folder {folder}: {error.strerror}; choose another --out"
        ) from error
    if (folder / RESULTS_FILE).exists() and not overwrite:
        raise SettingsError(
            f"{folder / RESULTS_FILE} already exists; choose another --out, or add --overwrite"
        )


def write_results(results: Results, folder: Path, overwrite: bool) -> Path:
    """Write atomically, and return the file's path.

    If another run has finished in the same folder meanwhile, these results go beside its file.
    """
    path = folder / RESULTS_FILE
    if path.exists() and not overwrite:
        path = path.with_suffix(f".{os.getpid()}.json")
    write_atomically(path, (json.dumps(results, indent=2) + "\n").encode())
    return path


def _without(key: str, table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != key}

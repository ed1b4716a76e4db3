"""A run's folder: its lock, its checkpoint and its results."""

import json
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from tdmer.codecs import PARTIAL_FILES, open_record, write_atomically, write_record
from tdmer.experiment._checkpoint import Checkpoint, Lineage
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._migrations import CLASSIFIERS, FORMAT, upgraded_results
from tdmer.experiment._paths import CHECKPOINT_FILE, RESULTS_FILE, run_folder

__path__: list[str] = []  # this was a package, and pickles look inside it; see tdmer._moved

Results = dict[str, Any]  # the content of results.json

START_AGAIN = "choose another --out, or add --overwrite to start again"
_LOG_FILES = "events.out.tfevents.*.tdmer"

# What results.json has in every format. A dictionary names the keys that an object needs.
_RESULTS = {
    "config": {"dataset": str, "learner": str, "codec": str, "seed": int},
    "backend": str,
    "processes": int,
    "class_order": list,
    "class_names": list,
    "skipped_images": int,
    "tasks": list,
    "softmax": dict,
    "nme": dict | None,
}
_TASK = dict.fromkeys(("classes", "raw", "coded", "bytes", "budget_bytes", "updates"), int)
_SCORES = {
    **dict.fromkeys(("avg", "last", "forgetting"), int | float | None),
    **dict.fromkeys(("curve", "top5", "old", "new", "matrix"), list),
}


class UnusableResults(ValueError):
    """The file holds no results that this release can read.

    The message is a predicate, such as "is not valid JSON", to be put after the file's name.
    """


class _IncompleteResults(UnusableResults):
    """The file has a known format, but not all that a finished run writes."""


class RunFolder:
    """Anyone may read it. To write, `claim` it within a `with` block, whose end releases it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoint, self._results = path / CHECKPOINT_FILE, path / RESULTS_FILE
        self._lock = FileLock(path / ".lock")
        self._outgoing: list[Path] = []  # the files of a run that is about to be overwritten

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def holds_run(self) -> bool:
        return self._has(self._results) or self._has(self._checkpoint)

    def claim(self, overwrite: bool = False) -> None:
        """Keep other runs out until `release` or the end of this process.

        With `overwrite` the folder then reads as empty, but its files stay until a checkpoint
        replaces them.
        """
        make_folder(self.path)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise SettingsError(
                f"another process is using the folder {self.path}; "
                "wait for it to end, or choose another --out"
            ) from None
        except OSError as error:
            raise _unwritable(self.path, error) from error
        for leftover in self.path.glob(PARTIAL_FILES):  # left by a process killed while saving
            leftover.unlink()
        if overwrite:
            self._outgoing = [*filter(Path.exists, (self._results, self._checkpoint)), *self.logs()]

    def release(self) -> None:
        if self._outgoing:  # the old run was not replaced after all, so drop the new run's logs
            for log in self.logs():
                log.unlink()
        self._lock.release()

    def logs(self) -> list[Path]:
        """TensorBoard's files."""
        return sorted(filter(self._has, self.path.glob(_LOG_FILES)))

    def read_checkpoint(self) -> Checkpoint | None:
        if not self._has(self._checkpoint):
            return None
        return _read_checkpoint(self._checkpoint, advice=f" Or {START_AGAIN}.")

    def read_results(self) -> Results | None:
        """The results, or None if they are absent, or incomplete with a checkpoint beside them."""
        if not self._has(path := self._results):
            return None
        try:
            return read_results_file(path)
        except UnusableResults as fault:
            can_rebuild = self._has(self._checkpoint)
            if can_rebuild and isinstance(fault, _IncompleteResults):
                warnings.warn(f"{path} {fault}, so the checkpoint is used instead", stacklevel=1)
                return None
            rebuild = "delete it to rebuild it from the checkpoint, " * can_rebuild
            raise SettingsError(
                f"{path} already exists, but {fault}; {rebuild}{START_AGAIN}"
            ) from None

    def read_config(self) -> dict[str, Any] | None:
        """The settings of the folder's run, finished or not."""
        with suppress(UnusableResults):
            if self._has(self._results):
                return read_results_file(self._results)["config"]
        checkpoint = self.read_checkpoint()
        return checkpoint.config if checkpoint else None

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._outgoing:
            write_record(self._checkpoint, checkpoint.to_record())
            return
        # In this order, a full disk leaves the old run intact, and a kill never mixes two runs.
        incoming = self.path / PARTIAL_FILES.replace("*", "incoming")
        write_record(incoming, checkpoint.to_record())
        for file in self._outgoing:
            if file != self._checkpoint:
                file.unlink(missing_ok=True)
        incoming.replace(self._checkpoint)
        self._outgoing = []

    def write_results(self, results: Results) -> None:
        """Write one line per key. With `indent`, a confusion matrix could take a million lines."""
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
        write_atomically(self._results, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def _has(self, file: Path) -> bool:
        return file.exists() and file not in self._outgoing


def read_finished(run: str | os.PathLike[str]) -> tuple[Checkpoint, Lineage]:
    """Open a finished run, to use its network or to teach it more."""
    folder = run_folder(run)
    if not (folder / CHECKPOINT_FILE).is_file():
        fault = f"has no {CHECKPOINT_FILE}" if folder.is_dir() else "is not a folder"
        raise SettingsError(f"{folder} {fault}; give the folder of a finished run")
    checkpoint = _read_checkpoint(folder / CHECKPOINT_FILE)
    if (lineage := checkpoint.lineage) is None:
        raise SettingsError(
            f"the checkpoint in {folder} does not say how its images were prepared; "
            "repeat the run with --overwrite"
        )
    if checkpoint.position or checkpoint.finished[-1].classes < len(lineage.class_names):
        raise SettingsError(
            f"the run in {folder} has not finished; repeat its command to resume it"
        )
    return checkpoint, lineage


def read_results_file(path: Path) -> Results:
    """Raises UnusableResults for a file that is incomplete, or in an unknown format."""
    try:
        results = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise UnusableResults("is not valid JSON") from None
    if not isinstance(results, dict) or results.get("format") not in range(1, FORMAT + 1):
        raise UnusableResults("is not in a format that this tdmer reads")
    _require(results, _RESULTS, "")
    for number, task in enumerate(results["tasks"] or [None]):
        _require(task, _TASK, f"tasks.{number}")
    for name in CLASSIFIERS:
        if (scores := results.get(name)) is not None:
            _require(scores, _SCORES, name)
            if len(scores["curve"]) != len(results["tasks"]):
                raise _IncompleteResults(f"does not have one {name} accuracy for each task")
    return upgraded_results(results)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def _unwritable(folder: Path, error: OSError) -> SettingsError:
    return SettingsError(
        f"cannot write to the folder {folder}: {error.strerror}; choose another --out"
    )


def _read_checkpoint(path: Path, advice: str = "") -> Checkpoint:
    try:
        with open_record(path) as record:
            return Checkpoint.from_record(record)
    except ValueError as error:
        raise SettingsError(f"{error}{advice}") from error


def _require(value: Any, form: Any, name: str) -> None:
    """Check `value` against `form`, which is a type or a dict of forms. `name` is its path."""
    if not isinstance(value, dict if isinstance(form, dict) else form):
        raise _IncompleteResults(f"has no valid {name!r}")
    if isinstance(form, dict):
        for key, inner in form.items():
            _require(value.get(key, ...), inner, f"{name}.{key}".lstrip("."))

"""What the folders of a sweep show: which run each holds, and how far the run has come."""

import json
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from tdmer.codecs import write_atomically
from tdmer.experiment import (
    CHECKPOINT_FILE,
    DEFAULT_IMAGES,
    RESULTS_FILE,
    RunFolder,
    Settings,
    SettingsError,
    UnusableResults,
    changed_settings,
    fill_codec_defaults,
    former_defaults,
    identity,
    read_results_file,
    upgraded,
)

Values = dict[str, Any]

LOG_FILE = "log.txt"
JOB_ID_FILE = ".slurm-job"
SWEEP_LOCK = ".sweep-lock"  # held by the sweep that has started the run on its own machine
_RUN_LOCK = ".lock"
_FAILURE_FILE = ".failure"
_REQUEST_FILE = ".request.json"
_REQUEST_FORMAT = 1
_TRAITS = ("learner", "dataset", "increment", "memory", "rank", "raw_fraction", "lr", "epochs")


def identify(request: Settings, apart_from: Collection[str] = ()) -> str:
    """Equal for requests that come to the same run, or would without the settings named."""
    return _key(_as_recorded(request), apart_from)


def _key(config: Values, apart_from: Collection[str]) -> str:
    kept = {name: x for name, x in identity(config).items() if name not in ("device", *apart_from)}
    return json.dumps(kept, sort_keys=True)


def _as_recorded(request: Settings) -> Values:
    config = fill_codec_defaults(request).config()
    return config | {"memory": None} if request.memory == DEFAULT_IMAGES else config


def record_request(folder: Path, request: Settings) -> None:
    """Make the folder of a run that is about to start, and store in it what was asked for.

    The run stores its settings only with its first checkpoint, and with the gaps filled. They do
    not tell, for example, whether the image size was asked for or came from the data.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not RunFolder(folder).holds_run:
        content = {"format": _REQUEST_FORMAT, "config": _as_recorded(request)}
        write_atomically(folder / _REQUEST_FILE, json.dumps(content).encode())


@dataclass(frozen=True)
class _Stored:
    folder: Path
    config: Values
    is_request: bool  # else the folder has none, and these are the settings of its run
    class_count: int | None = None  # of the run's data set

    @cached_property
    def _traits(self) -> Values:
        """Settings that rule out most requests quickly, since each request meets each run."""
        used = identity(self.config)
        return {name: used[name] for name in _TRAITS if used.get(name) is not None}

    def is_meant_by(self, request: Settings) -> bool:
        """Whether `tdmer run` would resume this run for the request, if their seeds were equal."""
        if any(getattr(request, name) not in (None, x) for name, x in self._traits.items()):
            return False
        request = replace(request, seed=self.config["seed"])
        try:
            return not changed_settings(request, self.config, self.folder, self.class_count)
        except SettingsError:
            return False


def _read_stored(folder: Path) -> _Stored | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / _REQUEST_FILE).read_bytes())
        if content["format"] == _REQUEST_FORMAT:
            return _Stored(folder, upgraded(content["config"]), True)
    from_results = None
    with suppress(OSError, UnusableResults):
        results = read_results_file(folder / RESULTS_FILE)
        config, order = results["config"], results["class_order"]
        # Results name only the classes that were learnt. A gap in their numbers shows that the data
        # set had more. Without a gap, only a checkpoint can tell.
        from_results = _Stored(folder, config, False, max(order) + 1)
        if max(order) >= len(order) or not isinstance(config["class_order"], int):
            return from_results
    with suppress(OSError, SettingsError):
        if checkpoint := RunFolder(folder).read_checkpoint():
            return _Stored(folder, checkpoint.config, False, len(checkpoint.inventory.class_names))
    return from_results


class Match(NamedTuple):
    defaults: Values  # an earlier release's, if the run or another seed of it began under them
    settings: Settings  # the request with those defaults
    folder: Path | None


class StoredRuns:
    """The runs in a sweep's folder, found by their settings whatever their folders are called."""

    def __init__(self, sweep_folder: Path) -> None:
        # By former defaults, and then by request without its seed. None stands for no request.
        self._runs: dict[str, dict[str | None, list[_Stored]]] = {}
        self._owners: dict[Path, str] = {}
        self.folders: set[Path] = set()
        paths = sorted(sweep_folder.glob("[!.]*/"))
        paths.sort(key=lambda path: not (path / RESULTS_FILE).exists())
        for stored in filter(None, map(_read_stored, paths)):
            defaults = json.dumps(former_defaults(stored.config))
            request = _key(stored.config, ["seed"]) if stored.is_request else None
            self._runs.setdefault(defaults, defaultdict(list))[request].append(stored)
            self.folders.add(stored.folder)

    def claim(self, request: Settings) -> Match:
        """Two different requests never get one folder, so claim the more specific one first."""
        alike = list(self._apart_from_seed(request))
        for match, stored in alike:
            owner = identify(match.settings) if stored.config["seed"] == request.seed else None
            if owner and self._owners.setdefault(stored.folder, owner) == owner:
                return match._replace(folder=stored.folder)
        return alike[0][0] if alike else Match({}, request, None)

    def _apart_from_seed(self, request: Settings) -> Iterator[tuple[Match, _Stored]]:
        for text in sorted(self._runs, key=len, reverse=True):  # the oldest defaults first
            named, runs = request.named or (), self._runs[text]
            defaults = {name: x for name, x in json.loads(text).items() if name not in named}
            try:
                meant = request.with_defaults(defaults)
                found = runs[identify(meant, ["seed"])]
            except SettingsError:
                continue
            for stored in (*found, *(x for x in runs[None] if x.is_meant_by(meant))):
                yield Match(defaults, meant, None), stored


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


def read_states(folders: Sequence[Path]) -> list[State]:
    """Unlike `read_state`, this also asks Slurm."""
    states = {folder: read_state(folder) for folder in folders}
    states |= _in_queue([folder for folder, state in states.items() if state.needs_work])
    return list(states.values())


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


def _in_queue(folders: Sequence[Path]) -> dict[Path, State]:
    """The folders whose jobs Slurm still has."""
    submitted = {x: (x / JOB_ID_FILE).read_text() for x in folders if (x / JOB_ID_FILE).exists()}
    if not submitted or not shutil.which("squeue"):  # the folder was copied off the cluster
        return {}
    answer = subprocess.run(
        ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"],
        capture_output=True,
        text=True,
    )
    if answer.returncode:
        raise OSError(f"squeue cannot say which runs are queued: {answer.stderr.strip()}")
    states = dict(line.split()[:2] for line in answer.stdout.splitlines() if line.strip())
    return {
        folder: State.RUNNING if states[job] == "RUNNING" else State.QUEUED
        for folder, job in submitted.items()
        if job in states
    }

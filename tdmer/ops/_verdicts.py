"""Runs a GPU's self-test in a child process, and remembers the verdict on disk.

A kernel that faults spoils its process's CUDA context, after which not even the twin could run.
"""

import hashlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tdmer.ops._backend import Backend
from tdmer.ops._gpu import driver_version
from tdmer.ops._native_backend import NativeBackend
from tdmer.ops._self_test import Faults, find_faults

_CHILD = ("-P", "-c", f"from {__name__} import child_main; child_main()")
_PATIENCE_SECONDS = 300  # importing torch from a network drive can take minutes
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


def faults_on_gpu(backend: Backend, library: Path, index: int, retest_faults: bool) -> Faults:
    """Why each op that failed its self-test did. `library` is the file that holds the kernels."""
    path = _verdict_file(library, index)
    faults = _read(path)
    if faults is None or (faults and retest_faults):
        faults, is_certain = _test(backend, torch.device("cuda", index))
        if is_certain:
            with suppress(OSError):  # a home that cannot be written to only costs time
                _write(path, faults)
    return faults


def _verdict_file(library: Path, index: int) -> Path:
    gpu = torch.cuda.get_device_properties(index)
    facts = gpu.name, str(gpu.uuid), driver_version(), torch.__version__
    digest = hashlib.sha256(repr(facts).encode())
    for file in (library, *sorted(Path(__file__).parent.rglob("*.py"))):
        digest.update(file.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "tdmer", f"self-test-{digest.hexdigest()[:32]}.json")


def _read(path: Path) -> Faults | None:
    with suppress(OSError, ValueError):
        if isinstance(faults := json.loads(path.read_bytes()), dict):
            return faults
    return None


def _write(path: Path, faults: Faults) -> None:
    """Processes may write at once. A reader that meets part of a file tests again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(faults))


def _test(backend: Backend, device: torch.device) -> tuple[Faults, bool]:
    """After a child has died, the next one carries on without the op that was running.

    The verdict is not certain if a child was killed or ran out of time, as on a busy machine.
    """
    faults: Faults = {}
    is_certain = True
    while True:
        progress, has_crashed = _run_child(device, faults)
        found = progress["faults"]
        if progress["finished"]:
            return found, is_certain
        if op := progress["running"]:
            fate = "crashed in its self-test" if has_crashed else "did not finish its self-test"
            found = found | {op: f"the {backend.name} {op} kernel {fate}"}
            is_certain &= has_crashed
        if found == faults:  # no second process can use this GPU, as in exclusive mode
            return find_faults(backend, device, faults), is_certain
        faults = found


def _run_child(device: torch.device, faults: Faults) -> tuple[dict[str, Any], bool]:
    """The last progress that the child wrote down, and whether it crashed by itself."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    progress, status = {"faults": faults, "running": None, "finished": False}, 0
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "progress.json")).write_text(json.dumps(progress))
        with suppress(OSError, subprocess.TimeoutExpired):
            status = subprocess.run(
                [sys.executable or "", *_CHILD, str(device), file],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
            ).returncode
        return _read(file) or progress, -status in _CRASHES


# The child's side.


def run_and_report(backend: Backend, device: torch.device, file: Path) -> None:
    """Skips the faults that `file` names, and keeps it current, since any kernel may be the end."""

    def report(faults: Faults, running: str | None, finished: bool = False) -> None:
        file.write_text(json.dumps({"faults": faults, "running": running, "finished": finished}))

    known = json.loads(file.read_bytes())["faults"]
    report(find_faults(backend, device, known, report), None, finished=True)


def child_main() -> None:
    """The child process, whose arguments are a device and the file of its progress."""
    torch.set_num_threads(1)
    torch.cuda.set_device(gpu := torch.device(sys.argv[1]))
    kernels = importlib.import_module("tdmer._native").cuda_kernels()
    run_and_report(NativeBackend("cuda", kernels), gpu, Path(sys.argv[2]))

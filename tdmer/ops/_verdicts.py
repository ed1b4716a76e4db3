"""Runs a GPU's self-test in a child process, and remembers the verdict on disk.

A kernel that faults spoils its process's CUDA context, after which not even the twin could run.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tdmer.ops._backend import Backend
from tdmer.ops._gpu import driver_version
from tdmer.ops._self_test import Faults, find_faults

_CHILD = ("-P", "-m", "tdmer.ops._self_test_child")
_PATIENCE_SECONDS = 300  # importing torch from a network drive can take minutes


def faults_on_gpu(backend: Backend, library: Path, index: int, retest_faults: bool) -> Faults:
    """Why each op that failed its self-test did. `library` is the file that holds the kernels."""
    path = _verdict_file(library, index)
    faults = _read(path)
    if faults is None or (faults and retest_faults):
        faults = _test(backend, torch.device("cuda", index))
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


def _test(backend: Backend, device: torch.device) -> Faults:
    """Each child that dies has found a fault, and the next one carries on without that op."""
    faults: Faults = {}
    while True:
        progress = _run_child(device, faults)
        found = progress["faults"]
        if progress["finished"]:
            return found
        if op := progress["running"]:
            found = found | {op: f"the {backend.name} {op} kernel crashed or hung in its self-test"}
        if found == faults:  # no second process can use this GPU, as in exclusive mode
            return find_faults(backend, device, faults)
        faults = found


def _run_child(device: torch.device, faults: Faults) -> dict[str, Any]:
    """The last progress that the child wrote down."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    progress = {"faults": faults, "running": None, "finished": False}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "progress.json")).write_text(json.dumps(progress))
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable or "", *_CHILD, str(device), file],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
            )
        return _read(file) or progress

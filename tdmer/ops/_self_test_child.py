"""The self-test's process: python -m tdmer.ops._self_test_child DEVICE PROGRESS_FILE."""

import importlib
import json
import sys
from pathlib import Path

import torch

from tdmer.ops._backend import Backend
from tdmer.ops._native_backend import NativeBackend
from tdmer.ops._self_test import Faults, find_faults


def run_and_report(backend: Backend, device: torch.device, file: Path) -> None:
    """Skips the faults that `file` names, and keeps it current, since any kernel may be the end."""

    def report(faults: Faults, running: str | None, finished: bool = False) -> None:
        file.write_text(json.dumps({"faults": faults, "running": running, "finished": finished}))

    known = json.loads(file.read_bytes())["faults"]
    report(find_faults(backend, device, known, report), None, finished=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.cuda.set_device(gpu := torch.device(sys.argv[1]))
    kernels = importlib.import_module("tdmer._native").cuda_kernels()
    run_and_report(NativeBackend("cuda", kernels), gpu, Path(sys.argv[2]))

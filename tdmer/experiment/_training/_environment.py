"""The software and hardware of a run."""

import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import tdmer

_PACKAGE = Path(tdmer.__file__).resolve().parent


def describe_environment(device: torch.device) -> dict[str, Any]:
    libraries = {
        name: version(name) for name in ("torch", "torchvision", "numpy", "pillow", "timm")
    }
    return {
        "versions": {
            "tdmer": tdmer.__version__,
            "python": platform.python_version(),
            **libraries,
            "cuda": torch.version.cuda,
        },
        "commit": source_commit(),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": cpu_name(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        },
    }


def source_commit() -> str | None:
    """The commit that tdmer runs from or was built from, with `-dirty` if it was edited."""
    if (built := _PACKAGE / "commit.txt").is_file():
        return built.read_text(encoding="ascii").strip()
    if not (_PACKAGE.parent / ".git").exists():  # or git would name a project further up
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*", "--abbrev=12"]
    try:
        return subprocess.check_output(
            command, cwd=_PACKAGE, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def cpu_name() -> str:
    """The CPU's name with its family and model, because virtual machines give vague names."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"

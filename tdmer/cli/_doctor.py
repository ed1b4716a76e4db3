"""`tdmer doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from tdmer._api import make_console
from tdmer.ops import backend_report, driver_version, why_no_gpu


def doctor() -> None:
    """Name the backends in use, and why any other is off."""
    console = make_console()
    packages = ", ".join(f"{name} {_version(name)}" for name in ("tdmer", "torch", "torchvision"))
    lines = [
        f"{packages}, Python {platform.python_version()}",
        f"{platform.system()} on {platform.machine()}, CPU threads: {torch.get_num_threads()}",
        f"NVIDIA driver: {driver_version() or 'none'}, "
        f"torch's CUDA: {torch.version.cuda or 'none'}",
        f"GPUs: {_gpus()}",
        "",
        f"{'Backend':<11}{'Device':<8}{'State':<8}Detail",
    ]
    for status in backend_report():
        state = "in use" if status.in_use else "off"
        lines.append(f"{status.name:<11}{status.device!s:<8}{state:<8}{status.detail}".rstrip())
    console.print("\n".join(lines), soft_wrap=True)


def _gpus() -> str:
    if reason := why_no_gpu():
        return f"none, because {reason}"
    return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"

"""`tdmer doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from tdmer._api import make_console
from tdmer.ops import backend_report


def doctor() -> None:
    """Name the backends in use, and why any other is off."""
    console = make_console()
    packages = ", ".join(f"{name} {_version(name)}" for name in ("tdmer", "torch", "torchvision"))
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    lines = [
        f"{packages}, Python {platform.python_version()}",
        f"{platform.system()} on {platform.machine()}, CPU threads: {torch.get_num_threads()}, "
        f"GPUs: {', '.join(gpus) or 'none'}",
        "",
        f"{'Backend':<11}{'Device':<8}{'State':<8}Detail",
    ]
    for status in backend_report():
        state = "in use" if status.in_use else "off"
        lines.append(f"{status.name:<11}{status.device!s:<8}{state:<8}{status.detail}".rstrip())
    console.print("\n".join(lines), soft_wrap=True)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"

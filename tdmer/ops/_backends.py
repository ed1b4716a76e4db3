"""Chooses the backend for a call, and says why whenever that is a slower one."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from tdmer.ops import _float_layout as floats
from tdmer.ops import _native_backend
from tdmer.ops._backend import Backend, TwinBackend
from tdmer.ops._gpu import why_no_gpu
from tdmer.ops._layout import ImageShape
from tdmer.ops._native_backend import NativeBackend, is_native_shape
from tdmer.ops._self_test import OPS
from tdmer.ops._verdicts import faults_on_gpu

TWIN = TwinBackend()
CPU_LEVELS = ("avx512", "avx2", "baseline")  # fastest first

_VARIABLE = "TDMER_BACKEND"
_forced: ContextVar[Backend | None] = ContextVar("forced_backend", default=None)


class BackendStatus(NamedTuple):
    name: str
    device: str
    in_use: bool
    detail: str


class PartialBackend:
    """Sends each op in `faults` to the backend that `fall_back` gives for its reason."""

    def __init__(
        self, backend: Backend, faults: Mapping[str, str], fall_back: Callable[[str], Backend]
    ) -> None:
        self.name, self.faults = f"{backend.name}-partial", faults
        self._backend, self._fall_back = backend, fall_back

    def __getattr__(self, op: str) -> Any:
        return getattr(self._fall_back(self.faults[op]) if op in self.faults else self._backend, op)


def select_backend(device: torch.device, shape: ImageShape, rank: int) -> Backend:
    backend = backend_on(device)
    if backend is TWIN or is_native_shape(shape, rank):
        return backend
    return _fall_back(
        f"the native kernels take up to {_native_backend.MAX_CHANNELS} channels, sides of "
        f"{_native_backend.MAX_SIDE} and rank {_native_backend.MAX_RANK}"
    )


def select_float_backend(device: torch.device, shape: Sequence[int], rank: int) -> Backend:
    backend = backend_on(device)
    if backend is TWIN or floats.is_native_tensor(shape, rank):
        return backend
    return _fall_back(
        f"the native kernels take float tensors of up to {floats.MAX_NATIVE_VALUES:,} values, "
        f"sides of {floats.MAX_NATIVE_SIDE:,} and rank {floats.MAX_NATIVE_RANK}"
    )


def select_parafac_backend(
    device: torch.device, sides: Sequence[int], rank: int, is_masked: bool
) -> Backend:
    backend = select_float_backend(device, sides, rank)
    is_native = floats.work_values(sides, rank, is_masked) <= floats.MAX_NATIVE_WORK_VALUES
    if backend is TWIN or is_native:
        return backend
    return _fall_back("at this rank, the tensor needs more work space than the native kernels take")


def backend_name(device: torch.device | str) -> str:
    return backend_on(torch.device(device)).name


def has_cpu_kernels() -> bool:
    """False where the CPU runs the twin, as on Windows."""
    return isinstance(_choose_cpu(_requested()), NativeBackend)


def is_better_on_host(device: torch.device, *ops: str) -> bool:
    """Whether this GPU would run any of `ops` on the twin, which the CPU's kernels outrun."""
    if device.type != "cuda":
        return False
    backend = backend_on(device)
    is_off = backend is TWIN or any(op in getattr(backend, "faults", ()) for op in ops)
    return is_off and backend_on(torch.device("cpu")) is not TWIN


@contextlib.contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Send every op to `backend`, which must be able to read the tensors' device."""
    token = _forced.set(backend)
    try:
        yield
    finally:
        _forced.reset(token)


def backend_report() -> list[BackendStatus]:
    """Every backend of this machine, with the reason for each that is not in use.

    A GPU that failed its self-test earlier takes it again.
    """
    requested = _requested()
    on_cpu = _choose_cpu(requested)
    cpu_name = TWIN.name if isinstance(on_cpu, str) else on_cpu.name
    passed_over = f"{_VARIABLE} is {requested}" if requested else f"{cpu_name} is faster"

    def status(
        name: str, device: str, found: Backend | str, in_use: bool, detail: str
    ) -> BackendStatus:
        if isinstance(found, str):
            return BackendStatus(name, device, False, found)
        return BackendStatus(name, device, in_use, detail if in_use else passed_over)

    threads = f"{torch.get_num_threads()} threads"
    report = [status(x, "cpu", cpu_backend(x), x == cpu_name, threads) for x in CPU_LEVELS]
    report.append(status(TWIN.name, "cpu", TWIN, cpu_name == TWIN.name, "plain torch"))
    for index in range(1 if why_no_gpu() else torch.cuda.device_count()):
        found, device = cuda_backend(index, retest_faults=True), f"cuda:{index}"
        model = "" if isinstance(found, str) else torch.cuda.get_device_name(index)
        report.append(status("cuda", device, found, requested != TWIN.name, model))
        if isinstance(found, PartialBackend):
            report += [BackendStatus("cuda", device, False, x) for x in found.faults.values()]
    return report


@functools.cache
def cpu_backend(level: str) -> Backend | str:
    """The kernels for one instruction set, or why there are none."""
    native = _native_module()
    if isinstance(native, str):
        return native
    try:
        return NativeBackend(level, native.cpu_kernels(level))
    except RuntimeError as error:
        return str(error)


@functools.cache
def cuda_backend(index: int, retest_faults: bool = False) -> Backend | str:
    """The CUDA kernels that have matched the twin on this GPU, or why all are off."""
    native = _native_module()
    if isinstance(native, str):
        return native
    if not native.has_cuda:
        return f"built without CUDA ({native.why_no_cuda}); put that right and reinstall tdmer"
    if reason := why_no_gpu():
        return f"the kernels are built, but {reason}"
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("Call tdmer once on this GPU before capturing a CUDA graph.")
    backend = NativeBackend("cuda", native.cuda_kernels())
    faults = faults_on_gpu(backend, Path(str(native.__file__)), index, retest_faults)
    if faults.keys() >= OPS:
        return f"every kernel is off; for one, {next(iter(faults.values()))}"
    return PartialBackend(backend, faults, _fall_back) if faults else backend


def backend_on(device: torch.device) -> Backend:
    if forced := _forced.get():
        return forced
    requested = _requested()
    if requested == TWIN.name:
        return TWIN
    if device.type == "cpu":
        found = _choose_cpu(requested)
    elif device.type == "cuda":
        found = cuda_backend(torch.cuda.current_device() if device.index is None else device.index)
    else:
        found = f"there are no native kernels for {device.type}"
    return _fall_back(found) if isinstance(found, str) else found


def _requested() -> str:
    requested = os.environ.get(_VARIABLE, "").strip().lower()
    if requested and requested != TWIN.name and requested not in CPU_LEVELS:
        names = ", ".join((*CPU_LEVELS, TWIN.name))
        raise ValueError(f"{_VARIABLE} is {requested!r}. Unset it, or use one of {names}.")
    return requested


@functools.cache
def _choose_cpu(requested: str) -> Backend | str:
    if requested == TWIN.name:
        return TWIN
    if not requested:
        levels = [cpu_backend(level) for level in CPU_LEVELS]
        return next((found for found in levels if not isinstance(found, str)), levels[-1])
    found = cpu_backend(requested)
    if isinstance(found, str):
        raise ValueError(f"{_VARIABLE} is {requested}, but {found}. Unset it to choose the best.")
    return found


@functools.cache
def _native_module() -> ModuleType | str:
    try:
        return importlib.import_module("tdmer._native")
    except ModuleNotFoundError:
        return "the native kernels were not built; install a C++ compiler and reinstall tdmer"
    except ImportError as error:
        return f"the native kernels do not load ({error}); reinstall tdmer"


@functools.cache
def _fall_back(reason: str) -> Backend:
    warnings.warn(f"tdmer is using its slower torch code: {reason}.", RuntimeWarning, stacklevel=2)
    return TWIN

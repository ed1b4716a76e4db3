"""The `backend` fixture, which runs a test on every implementation that this machine has."""

import gc
import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from tdmer.ops import _backends
from tdmer.ops._backends import PartialBackend
from tdmer.ops._native_backend import NativeBackend

BACKENDS = (
    "reference",
    "baseline",
    "avx2",
    "avx512",
    pytest.param("emulated", marks=pytest.mark.exhaustive),
    pytest.param("cuda", marks=pytest.mark.gpu),
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


class Target(NamedTuple):
    name: str
    device: torch.device


def find_backend(name):
    if name == "reference":
        return _backends.TWIN
    if name == "emulated":
        from tdmer import _native
        from tests.cuda_emu import emulator

        return NativeBackend(name, _native.Kernels(emulator.load().table_address))
    found = _backends.cuda_backend(0) if name == "cuda" else _backends.cpu_backend(name)
    if isinstance(found, str):
        # Only missing hardware excuses a backend; a broken build must not pass as skips.
        lacks_gpu = not torch.cuda.is_available() and not os.environ.get("TDMER_REQUIRE_GPU")
        if lacks_gpu if name == "cuda" else name != "baseline":
            pytest.skip(found)
        pytest.fail(found)
    if isinstance(found, PartialBackend):  # or the twin would pass the tests in a kernel's place
        pytest.fail("; ".join(found.faults.values()))
    return found


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing", action="store_true", help="skip files that import a missing package"
    )


class _ModuleOrSkip(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not find_spec(cause.name.split(".")[0]):
                pytest.skip(f"{self.nodeid} needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--skip-missing"):
        return _ModuleOrSkip.from_parent(parent, path=module_path)
    return None


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk through every imported library


def pytest_runtest_setup(item):
    is_excused = not os.environ.get("TDMER_REQUIRE_GPU")
    if item.get_closest_marker("gpu") and is_excused and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def threads():
    """Sets torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu_device(request):
    """The stand-in GPU, and then a real one."""
    if request.param == "real":
        find_backend("cuda")
        yield torch.device("cuda", 0)
        return
    from tests.stand_in.runtime import DEVICE, stand_in_gpu

    with stand_in_gpu():
        yield DEVICE


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Sends every op to one backend. Tests put their tensors on `backend.device`."""
    device = torch.device("cuda:0" if request.param == "cuda" else "cpu")
    with _backends.use_backend(find_backend(request.param)):
        yield Target(request.param, device)

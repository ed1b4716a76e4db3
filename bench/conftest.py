"""The fixtures of `pytest bench --benchmark-only`, which times each kernel on each backend."""

import bench.environment  # noqa: F401

# isort: split
import contextlib
import math

import pytest
import torch

from bench.rig import Rig
from tdmer.ops._backends import CPU_LEVELS, use_backend
from tests.conftest import Target, find_backend

_SECONDS = 0.3  # for one row, unless a single call takes longer
_MOST_ROUNDS = 1000


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=2, help="for every contender")
    parser.addoption("--quick", action="store_true", help="tiny sizes, which only test the code")


@pytest.fixture
def rig(request):
    """On the CPU, where the inputs are made."""
    options = request.config.option
    with Rig(torch.device("cpu"), options.threads, options.quick).limit_threads() as limited:
        yield limited


@pytest.fixture(params=["reference", *CPU_LEVELS, "cuda"])
def backend(request):
    """Skips a backend that this machine lacks. Only `measure` sends calls to it."""
    find_backend(request.param)
    return Target(request.param, torch.device("cuda:0" if request.param == "cuda" else "cpu"))


@pytest.fixture
def measure(benchmark, rig):
    """Times `work` as a row of `group`, on a backend unless it is a rival's. Returns its result."""

    def measure(group, work, backend=None):
        def finished():
            result = work()
            if backend and backend.device.type == "cuda":
                torch.cuda.synchronize()
            return result

        benchmark.group = group
        benchmark.extra_info |= rig.describe() | {"backend": backend and backend.name}
        with use_backend(find_backend(backend.name)) if backend else contextlib.nullcontext():
            rounds = (
                1 if rig.quick else min(_MOST_ROUNDS, math.ceil(_SECONDS / rig.warm_up(finished)))
            )
            return benchmark.pedantic(finished, rounds=rounds)

    return measure

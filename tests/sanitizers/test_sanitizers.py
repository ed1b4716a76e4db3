"""The CPU kernels and the emulated CUDA kernels under ASan and UBSan."""

import functools
import os
import subprocess
from pathlib import Path

import cmake
import ninja
import pytest

from tests.conftest import find_backend
from tests.cuda_emu import emulator
from tests.sanitizers.fuzz import write_tables

pytestmark = pytest.mark.exhaustive

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "sanitizers"
FLAGS = [
    "-O1",
    "-g1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def tables(tmp_path):
    return write_tables(tmp_path)


@functools.cache
def build_cpu_drivers():
    tool = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    options = [
        f"-DCMAKE_MAKE_PROGRAM={ninja.BIN_DIR}/ninja",
        f"-DCMAKE_CXX_FLAGS={' '.join(FLAGS)}",
    ]
    run(tool, "-S", HERE, "-B", BUILD, "-GNinja", *options)
    run(tool, "--build", BUILD)
    return BUILD


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
def test_cpu_kernels(level, tables):
    find_backend(level)
    assert "47 shapes are clean" in run(build_cpu_drivers() / "driver", level, "40", tables)


def test_the_widest_tiles_without_intrinsics(tables):
    """Reaches the indexing of AVX-512, and the code that Arm runs, on any CPU."""
    assert "47 shapes are clean" in run(
        build_cpu_drivers() / "portable_driver", "baseline", "40", tables
    )


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512", "portable"])
def test_the_convolution(level):
    driver = "convolution_driver"
    if level == "portable":
        driver, level = "portable_convolution_driver", "baseline"
    find_backend(level)
    assert "the convolution is clean" in run(build_cpu_drivers() / driver, level)


def test_the_avx512_branches_match_avx2(tables):
    """Each 512-bit intrinsic runs as two of AVX2, so this needs no CPU with AVX-512."""
    find_backend("avx2")
    assert "47 shapes are clean" in run(
        build_cpu_drivers() / "split_driver", "baseline", "40", tables, "avx2"
    )


def test_emulated_cuda_kernels(tmp_path, tables):
    objects = emulator.build_objects(
        [*emulator.SOURCES, HERE / "driver.cpp"], [*FLAGS, "-DTDMER_EMULATED"]
    )
    run(os.environ.get("CXX", "c++"), *FLAGS, "-pthread", *objects, "-o", tmp_path / "driver")
    assert "17 shapes are clean" in run(tmp_path / "driver", "emulated", "10", tables)

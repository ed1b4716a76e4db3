"""Runs each job beside its rivals, and prints how they compare."""

import functools
import math
import os
from collections import defaultdict

# Some machines pin OpenBLAS to slow kernels, which would handicap TensorLy.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import pytest  # noqa: E402
import torch  # noqa: E402

from tdmer.ops._backends import backend_name  # noqa: E402
from tests.photos import DATA, TUNED_RANKS, benchmark_images, photo_crops  # noqa: E402

_COUNTS = {32: 1000, 64: 500, 224: 50}
_rows = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--images", type=float, default=1.0, help="share of the usual images to use")


@pytest.fixture
def device(request):
    device = torch.device(request.config.getoption("--device"))
    assert backend_name(device) != "reference", "the native kernels are off; see tdmer doctor"
    return device


@pytest.fixture(params=TUNED_RANKS)
def images(request):
    """The usual inputs on the CPU, or as many photo crops where the data sets are absent."""
    side = request.param
    return _images(side, math.ceil(_COUNTS[side] * request.config.getoption("--images")))


@functools.cache
def _images(side, count):
    return benchmark_images(side)[:count] if DATA.is_dir() else photo_crops(count, (3, side, side))


@pytest.fixture
def measure(benchmark, device):
    """Times `work` on a batch shaped like `images`. Returns its result and the row's fields."""

    def run(job, contender, images, work, once=False):
        def finished():
            result = work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return result

        benchmark.group = f"{job}, {images.shape[-1]}²"
        result = benchmark.pedantic(finished) if once else benchmark(finished)
        benchmark.extra_info["microseconds"] = 1e6 * benchmark.stats["median"] / len(images)
        _rows[benchmark.group][contender] = benchmark.extra_info
        return result, benchmark.extra_info

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    source = "the benchmark images" if DATA.is_dir() else "photo crops"
    backend = backend_name(config.getoption("--device"))
    terminalreporter.section(f"{backend}, {torch.get_num_threads()} threads, {source}")
    write = terminalreporter.write_line
    write(f"{'job':<24}{'contender':<18}{'µs an image':>14}{'tdmer is':>11}{'PSNR':>9}")
    for job, contenders in _rows.items():
        ours = contenders.get("tdmer") or contenders.get("SparseTucker", {"microseconds": math.nan})
        for name, row in contenders.items():
            ratio = "" if row is ours else f"{row['microseconds'] / ours['microseconds']:.2f}×"
            quality = f"{row['psnr']:.3f}" if "psnr" in row else ""
            write(f"{job:<24}{name:<18}{row['microseconds']:>14,.3f}{ratio:>11}{quality:>9}")

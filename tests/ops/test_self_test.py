"""The self-test, its child process and its remembered verdict. CPU kernels stand in for CUDA's."""

import json
import types

import pytest
import torch

from tdmer import _native
from tdmer.ops import _backends, _verdicts
from tdmer.ops._backend import Backend
from tdmer.ops._native_backend import NativeBackend
from tdmer.ops._self_test import OPS, find_faults
from tests.conftest import find_backend

CPU = torch.device("cpu")


def with_ops(**replaced):
    backend = NativeBackend("cuda", _native.cpu_kernels("baseline"))
    vars(backend).update(replaced)
    return backend


def raising(error):
    def op(*_):
        raise error

    return op


def test_every_op_has_a_tolerance():
    assert {name for name in vars(Backend) if name[0] != "_"} == OPS


def test_every_kernel_that_does_nothing_is_found():
    assert find_faults(with_ops(**dict.fromkeys(OPS, lambda *_: None)), CPU).keys() == OPS


def test_sound_kernels_pass(backend):
    assert find_faults(find_backend(backend.name), backend.device) == {}


@pytest.mark.parametrize("op", ["quantize", "sparse_encode"])
def test_a_wrong_kernel_does_not_incriminate_those_that_read_its_output(op):
    faults = find_faults(with_ops(**{op: lambda *_: None}), CPU)
    assert faults == {op: f"the cuda {op} kernel disagrees with the torch reference"}


def test_an_error_is_blamed_on_its_op_unless_memory_ran_out():
    faults = find_faults(with_ops(encode=raising(RuntimeError("too many resources\nHint"))), CPU)
    assert faults == {"encode": "the cuda encode kernel failed (too many resources)"}
    ours = RuntimeError("CUDA failed in als_kernel: out of memory")
    for error in (torch.OutOfMemoryError(), ours, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")):
        with pytest.raises(type(error)):
            find_faults(with_ops(encode=raising(error)), CPU)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A made-up GPU. `child(code)` scripts the child, and `start()` acts as a new process."""
    gpu = types.SimpleNamespace(name="A100", uuid="1", driver="580.1", library=tmp_path / "built")
    gpu.library.write_bytes(b"one build")
    module = types.SimpleNamespace(
        __file__=gpu.library, has_cuda=True, cuda_kernels=lambda: _native.cpu_kernels("baseline")
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_backends, "_native_module", lambda: module)
    monkeypatch.setattr(_backends, "cuda_backend", _backends.cuda_backend.__wrapped__)
    monkeypatch.setattr(_backends, "_fall_back", _backends._fall_back.__wrapped__)
    monkeypatch.setattr(_backends, "cpu_backend", lambda _: "not needed")
    monkeypatch.setattr(_backends, "_choose_cpu", lambda _: "not needed")
    monkeypatch.setattr(_verdicts, "driver_version", lambda: gpu.driver)
    answers = {"is_available": True, "is_current_stream_capturing": False, "device_count": 1}
    for name, answer in (
        answers | {"get_device_properties": gpu, "get_device_name": "A100"}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    (starts := tmp_path / "starts").touch()

    def child(code):
        script = f"""
import json, os, pathlib, sys, time
open({str(starts)!r}, "a").write(".")
file = pathlib.Path(sys.argv[2])
known = json.loads(file.read_text())["faults"]
def say(faults, running=None):
    file.write_text(json.dumps(dict(faults=faults, running=running, finished=not running)))
{code}"""
        monkeypatch.setattr(_verdicts, "_CHILD", ("-c", script))

    gpu.child, gpu.children = child, lambda: starts.stat().st_size
    gpu.start = lambda: _backends.backend_on(torch.device("cuda:0"))
    return gpu


def test_a_verdict_holds_for_one_build_gpu_and_driver(gpu):
    gpu.child("say({})")
    assert (gpu.start().name, gpu.start().name, gpu.children()) == ("cuda", "cuda", 1)
    gpu.library.write_bytes(b"another build")
    gpu.start()
    gpu.uuid = "2"
    gpu.start()
    gpu.driver = "590.1"
    gpu.start()
    gpu.start()
    assert gpu.children() == 4


def test_a_damaged_or_unwritable_cache_only_repeats_the_test(gpu, tmp_path, monkeypatch):
    gpu.child("say({})")
    gpu.start()
    (verdict,) = tmp_path.glob("cache/tdmer/*")
    verdict.write_text("{")
    gpu.start()
    assert json.loads(verdict.read_text()) == {}
    monkeypatch.setenv("XDG_CACHE_HOME", str(gpu.library))
    assert (gpu.start().name, gpu.children()) == ("cuda", 3)


def test_a_faulty_op_alone_goes_to_the_twin_until_doctor_clears_it(gpu):
    gpu.child("say({'batch': 'batch is wrong'})")
    backend = gpu.start()
    assert (backend.name, backend.encode.__self__.name) == ("cuda-partial", "cuda")
    with pytest.warns(RuntimeWarning, match="batch is wrong"):
        assert backend.batch.__self__ is _backends.TWIN
    rows = [(x.in_use, x.detail) for x in _backends.backend_report() if x.name == "cuda"]
    assert rows == [(True, "A100"), (False, "batch is wrong")]

    gpu.child("say({})")
    assert gpu.start().name == "cuda-partial"
    _backends.backend_report()
    assert gpu.start().name == "cuda"


def test_a_gpu_whose_kernels_all_fail_gets_the_twin_and_the_reason(gpu):
    gpu.child(f"say({dict.fromkeys(OPS, 'no kernel image is available')})")
    with pytest.warns(RuntimeWarning, match="no kernel image is available"):
        assert gpu.start() is _backends.TWIN


@pytest.mark.parametrize(
    ("end", "fate"),
    [
        ("time.sleep(60)", "did not finish"),
        ("os.kill(os.getpid(), 9)", "did not finish"),
        ("os.abort()", "crashed in"),
    ],
)
def test_a_kernel_whose_test_ends_early_is_off_and_only_a_crash_is_remembered(
    gpu, monkeypatch, end, fate
):
    if "sleep" in end:
        monkeypatch.setattr(_verdicts, "_PATIENCE_SECONDS", 2)
    gpu.child(f"say(known) if known else (say({{}}, 'batch'), {end})")
    assert gpu.start().faults == {"batch": f"the cuda batch kernel {fate} its self-test"}
    gpu.child("say({})")
    assert gpu.start().name == ("cuda-partial" if fate == "crashed in" else "cuda")


def test_where_no_child_can_use_the_gpu_the_test_runs_in_this_process(gpu, monkeypatch):
    gpu.child("sys.exit('the device is busy')")
    monkeypatch.setattr(_verdicts, "find_faults", lambda *_: {"encode": "found here"})
    assert (gpu.start().faults, gpu.children()) == ({"encode": "found here"}, 1)


@pytest.mark.exhaustive
def test_real_children_outlive_a_crash_and_a_spoilt_context(gpu):
    gpu.child("""
import torch
from tdmer import _native
from tdmer.ops import _self_test
from tdmer.ops._native_backend import NativeBackend
from tdmer.ops._verdicts import run_and_report

def fail(*_):
    raise RuntimeError("an illegal memory access")
def spoil(*_):
    _self_test._Trial.wait = fail

backend = NativeBackend("cuda", _native.cpu_kernels("baseline"))
backend.quantize, backend.sparse_decode = lambda *_: os.abort(), spoil
run_and_report(backend, torch.device("cpu"), file)""")
    assert gpu.start().faults == {
        "quantize": "the cuda quantize kernel crashed in its self-test",
        "sparse_decode": "the cuda sparse_decode kernel failed (an illegal memory access)",
    }
    assert gpu.children() == 3


def test_the_childs_command_carries_on_from_its_file(monkeypatch, tmp_path):
    (file := tmp_path / "progress.json").write_text(json.dumps({"faults": {"batch": "known"}}))
    monkeypatch.setattr("sys.argv", ["-c", "cuda:1", str(file)])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(_native, "cuda_kernels", lambda: None, raising=False)
    monkeypatch.setattr(_verdicts, "find_faults", lambda _, on, known, __: known | {"on": str(on)})
    exec(_verdicts._CHILD[-1], {})
    faults = {"batch": "known", "on": "cuda:1"}
    assert json.loads(file.read_text()) == {"faults": faults, "running": None, "finished": True}


@pytest.mark.gpu
def test_the_child_passes_this_gpu():
    progress, _ = _verdicts._run_child(torch.device("cuda:0"), {})
    assert progress == {"faults": {}, "running": None, "finished": True}

"""With a driver older than its CUDA, torch counts the GPUs but raises when it touches one."""

import pytest
import torch

from tdmer import _native
from tdmer.ops import _backends


@pytest.fixture(autouse=True, params=["", "1"])
def old_driver(request, monkeypatch):
    def refuse():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update it."
        )

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", request.param)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(request.param))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", refuse)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(_native, "has_cuda", True)
    monkeypatch.setattr(_backends, "cuda_backend", _backends.cuda_backend.__wrapped__)


def test_doctor_names_the_cause_and_the_remedy(cli):
    status, output, _ = cli("doctor")
    assert status == 0
    assert "GPUs: none, because the NVIDIA driver runs only CUDA 12.2" in output
    (row,) = [line for line in output.splitlines() if line.startswith("cuda")]
    assert "off" in row and "install a torch for CUDA 12" in row


@pytest.mark.parametrize("command", ["run", "demo", "compress photos"])
def test_asking_for_the_gpu_is_refused_in_one_line(cli, command):
    status, _, errors = cli(f"{command} --device cuda")
    assert (status, errors.count("\n")) == (2, 1)
    assert "runs only CUDA 12.2" in errors and "--device cpu" in errors

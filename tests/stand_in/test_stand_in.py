"""The stand-in must object where a GPU would, or the tests that rest on it show nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tdmer.ops import prepare, upload
from tests.stand_in.device import Misplaced
from tests.stand_in.runtime import DEVICE, stand_in_gpu

HOST = torch.arange(4)


@pytest.fixture
def gpu():
    with stand_in_gpu() as stand_in:
        yield stand_in


@pytest.fixture
def x(gpu):
    return torch.arange(4, device=DEVICE)


def test_placement_follows_views_copies_modules_and_gradients(gpu, x):
    layer = copy.deepcopy(torch.nn.BatchNorm1d(2).to(DEVICE))
    layer(x.float().view(2, 2)).sum().backward()
    there = [x[1:], x + torch.tensor(1), HOST.to(x), layer.weight.grad, layer.running_mean]
    assert {(y.device, y.is_cuda, y.is_cpu) for y in there} == {(DEVICE, True, False)}
    assert all(y.is_cpu for y in (HOST, x.cpu(), x.to(HOST), torch.zeros_like(x, device="cpu")))


MISPLACED = {
    "arithmetic": lambda x: x + HOST,
    "a list": lambda x: torch.cat([HOST, x]),
    "a keyword": lambda x: torch.add(x, other=HOST),
    "a layer": lambda x: torch.nn.Linear(4, 1)(x.float()),
    "an index": lambda x: HOST[x],
    "scattered values": lambda x: x.__setitem__(x, HOST),
    "NumPy": lambda x: x.numpy(),
    "a generator": lambda x: torch.rand(1, device=DEVICE, generator=torch.Generator()),
    "another GPU": lambda x: x.to("cuda:0"),
    "pinning": lambda x: x.pin_memory(),
}


@pytest.mark.parametrize("case", MISPLACED)
def test_mixed_devices_are_refused(x, case):
    with pytest.raises(Misplaced):
        MISPLACED[case](x)


WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: HOST.to(DEVICE),
    "unpinned upload": lambda x: HOST.to(DEVICE, non_blocking=True),
    "copy": lambda x: x.copy_(HOST),
    "values": lambda x: x.new_tensor([1]),
    "mask": lambda x: x[x > 1],
    "host index": lambda x: x[HOST],
    "list index": lambda x: x[[0, 1]],
    "scattered number": lambda x: x.__setitem__(x.clone(), 1),
    "nonzero": lambda x: x.nonzero(),
    "tensor as a number": lambda x: x.add(x, alpha=x[1]),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "newest event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("case", WAITS)
def test_a_wait_is_noted_with_its_line(gpu, x, case):
    WAITS[case](x)
    (wait,) = gpu.waits
    assert "test_stand_in.py" in wait


def test_queued_work_is_counted_and_is_no_wait(gpu, x):
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    gpu.launches = 0
    HOST.sum().item(), x.view(2, 2).T
    assert gpu.launches == 0
    loss = (weight * upload(HOST, DEVICE)[x]).sum()
    assert gpu.launches == 4
    loss.backward()
    assert gpu.launches > 4
    F.one_hot(x, 4)
    assert gpu.waits == []


@pytest.mark.parametrize("has_kernels", [True, False])
def test_an_op_without_its_kernel_waits(has_kernels):
    with stand_in_gpu(has_kernels) as gpu:
        assert prepare(torch.zeros(1, 3, 4, 4, dtype=torch.uint8, device=DEVICE)).is_cuda
    assert len(gpu.waits) == (not has_kernels)


@pytest.mark.parametrize("forgotten", ["wait_stream", "record_stream"])
def test_an_upload_on_a_side_stream_needs_both_safeguards(gpu, forgotten):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        sent = upload(HOST, DEVICE)
    calls = {
        "wait_stream": lambda: main.wait_stream(side),
        "record_stream": lambda: sent.record_stream(main),
    }
    late = calls.pop(forgotten)
    calls.popitem()[1]()
    with pytest.raises(Misplaced, match=forgotten):
        sent.sum()
    late()
    assert sent.sum() == 6


def test_a_graph_runs_nothing_when_recorded_and_keeps_its_numbers(x):
    graph, step = torch.cuda.CUDAGraph(), [1]
    with torch.cuda.graph(graph):
        total = x.add_(step[0]).sum()
    assert x.tolist() == [0, 1, 2, 3]
    step[0] = 100
    graph.replay()
    graph.replay()
    assert (x.tolist(), total.item()) == ([2, 3, 4, 5], 14)
    with pytest.raises(RuntimeError, match="synchronizing"), torch.cuda.graph(graph):
        total.item()

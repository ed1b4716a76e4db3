"""The registered ops: torch's own checks, and the guards in front of the native pointers."""

import pytest
import torch

import tdmer
from tdmer.ops import _sparse_codes as sparse
from tdmer.ops import encode_float_cp
from tdmer.ops._float_layout import random_starts
from tests.photos import photo_crops
from tests.policy_cases import random_case

SHAPE, RANK, INVERSE_STEP = (3, 8, 10), 3, 683


def sample_arguments(name, device):
    images = photo_crops(4, SHAPE).to(device)
    if name == "policy":
        return [images, random_case(SHAPE[1:], count=4)[1].to(device), [1.0] * 3, [0.0] * 3]
    if name == "parafac":
        tensors = images.transpose(1, 3).half()
        starts = random_starts(SHAPE[::-1], RANK, 2, 0, (1,), tensors.device, torch.float32)
        return [tensors, tensors > 50, starts, True, [1], [], 2, 0.0, 0.1]
    if name == "float_encode":
        return [images.half(), RANK, 2, 0.0, 1]
    if name == "sparse_encode":
        return [images, INVERSE_STEP]
    if name == "sparse_decode":
        data, sizes = sparse.encode_sparse(images, INVERSE_STEP)
        return [data, sizes.cumsum(0) - sizes, sizes.cumsum(0), SHAPE, INVERSE_STEP, True]
    codes, _ = torch.ops.tdmer.encode(images, RANK, 2)
    index = torch.tensor([5, 0, 3], device=device)
    draws = tdmer.Augment(pad=2, brightness=0.2).draw(3, SHAPE[1:], torch.Generator()).to(device)
    return {
        "cp_als": [images, RANK, 2],
        "encode": [images, RANK, 2],
        "quantize": [torch.ops.tdmer.cp_als(images, RANK, 2), SHAPE],
        "reconstruct": [codes, SHAPE, index % 4],
        "float_batch": [
            *(
                encode_float_cp(images.float(), RANK, 2)[0].flatten(),
                index.new_zeros(1, 6),
                4,
                RANK,
            ),
            *(index, images.float(), torch.arange(4, device=device), torch.bfloat16, True),
        ],
        "batch": [
            *(codes.flatten(), index.new_zeros(1, 6), 4, RANK, 0, False, index),
            *(images, torch.arange(4, device=device), draws.crops, draws.brightness),
            *([1.0] * 3, [0.0] * 3, (6, 7), torch.float32),
        ],
    }[name]


def sparse_batch_arguments(device):
    data, _, stops, *_ = sample_arguments("sparse_decode", device)
    ends = stops.int().view(torch.uint8)
    classes = stops.new_tensor([[0, 0, 0, 0, 0, len(ends)]])
    store = torch.cat([ends, data]), classes, 4, 0, INVERSE_STEP, False
    return [*store, *sample_arguments("batch", device)[len(store) :]]


@pytest.mark.parametrize(
    "name", ["cp_als", "encode", "quantize", "reconstruct", "batch", "sparse_decode", "policy"]
)
def test_opcheck(backend, name):
    torch.library.opcheck(getattr(torch.ops.tdmer, name), sample_arguments(name, backend.device))


@pytest.mark.parametrize("name", ["parafac", "float_encode", "float_batch"])
def test_opcheck_of_the_float_ops(backend, name):
    torch.library.opcheck(getattr(torch.ops.tdmer, name), sample_arguments(name, backend.device))


def test_opcheck_of_a_sparse_batch(backend):
    torch.library.opcheck(torch.ops.tdmer.batch, sparse_batch_arguments(backend.device))


def test_opcheck_of_sparse_encode(backend):
    """Slots are uninitialised past their lengths, so two calls' outputs cannot be compared."""
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    arguments = sample_arguments("sparse_encode", backend.device)
    torch.library.opcheck(torch.ops.tdmer.sparse_encode, arguments, test_utils=checks)


def test_no_gradient_flows_to_the_random_numbers():
    arguments = sample_arguments("batch", "cpu")
    arguments[10].requires_grad_()
    assert not torch.ops.tdmer.batch(*arguments)[0].requires_grad


@pytest.mark.parametrize(
    ("name", "place", "change", "message"),
    [
        ("encode", 0, lambda x: x.float(), "must be torch.uint8"),
        ("encode", 0, lambda x: x[0], "must have the shape"),
        ("encode", 0, lambda x: x[:, :, :0], "three positive sizes"),
        ("encode", 1, lambda _: 0, "rank must be"),
        ("parafac", 0, lambda x: x.byte(), "tensors must be one of"),
        ("parafac", 0, lambda x: x[0], "3 to 6 modes"),
        ("parafac", 0, lambda x: x.transpose(1, 3), "must be the longest"),
        ("parafac", 1, lambda x: x[1:], "mask must have the shape"),
        ("parafac", 2, lambda x: x.double(), "starts must be torch.float32"),
        ("parafac", 2, lambda x: x.expand(2, -1, -1, -1), "starts must have the shape"),
        ("parafac", 2, lambda x: x[:, :0], "restarts must be"),
        ("parafac", 4, lambda _: [3], "A mode must be"),
        ("parafac", 5, lambda _: [1], "would replace the fixed"),
        ("parafac", 6, lambda _: 0, "sweeps must be"),
        ("float_encode", 0, lambda x: x.sum(), "three positive sizes"),
        ("float_encode", 0, lambda x: x.double(), "tensors must be one of"),
        ("float_batch", 5, lambda x: x.double(), "new tensors must be one of"),
        ("float_batch", 6, lambda x: x[1:], "new labels must have the shape"),
        ("float_batch", 7, lambda _: torch.uint8, "dtype must be one of"),
        ("cp_als", 2, lambda _: 0, "sweeps must be"),
        ("quantize", 0, lambda x: x.double(), "must be torch.float32"),
        ("quantize", 1, lambda _: (3, 8, 11), "must have the shape"),
        ("reconstruct", 0, lambda x: x[:, :-1], "must have the shape"),
        ("reconstruct", 1, lambda _: (3, 800, 10), "rank must be"),
        ("reconstruct", 2, lambda x: x.int(), "must be torch.int64"),
        ("reconstruct", 2, lambda x: x.to("meta"), "is on meta"),
        ("batch", 1, lambda x: x[:, :4], "classes must have the shape"),
        ("batch", 2, lambda _: -1, "stored must be"),
        ("batch", 3, lambda _: -1, "rank must be"),
        ("batch", 4, lambda _: 2**14 + 1, "inverse_step must be"),
        ("batch", 4, lambda _: INVERSE_STEP, "name two codecs"),
        ("batch", 8, lambda x: x[:3], "new labels must have the shape"),
        ("batch", 9, lambda x: x[:2], "crops must have the shape"),
        ("batch", 10, lambda x: x.double(), "brightness must be torch.float32"),
        ("batch", 11, lambda x: x[:2], "one value for each"),
        ("batch", 13, lambda _: (0, 7), "three positive sizes"),
        ("batch", 14, lambda _: torch.float64, "dtype must be one of"),
        ("sparse_encode", 0, lambda x: x.float(), "must be torch.uint8"),
        ("sparse_encode", 0, lambda x: x[0], "must have the shape"),
        ("sparse_encode", 0, lambda x: x[:, :, :0], "three positive sizes"),
        ("sparse_encode", 1, lambda _: 0, "inverse_step must be"),
        ("sparse_encode", 1, lambda _: 2**14 + 1, "inverse_step must be"),
        ("sparse_decode", 0, lambda x: x.char(), "data must be torch.uint8"),
        ("sparse_decode", 1, lambda x: x.int(), "starts must be torch.int64"),
        ("sparse_decode", 1, lambda x: x.to("meta"), "is on meta"),
        ("sparse_decode", 2, lambda x: x[:-1], "stops must have the shape"),
        ("sparse_decode", 3, lambda _: (3, 0, 10), "three positive sizes"),
        ("sparse_decode", 4, lambda _: 0, "inverse_step must be"),
        ("policy", 0, lambda x: x.float(), "images must be torch.uint8"),
        ("policy", 0, lambda x: x[:, :2], "images must have the shape"),
        ("policy", 0, lambda x: x[:, :, :0], "three positive sizes"),
        ("policy", 1, lambda x: x.long(), "transforms must be torch.int32"),
        ("policy", 1, lambda x: x[:3], "transforms must have the shape"),
        ("policy", 1, lambda x: x[..., :3], "transforms must have the shape"),
        ("policy", 1, lambda x: x.to("meta"), "is on meta"),
        ("policy", 3, lambda x: x[:2], "one value for each"),
    ],
)
def test_direct_calls_are_checked(name, place, change, message):
    arguments = sample_arguments(name, "cpu")
    arguments[place] = change(arguments[place])
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(torch.ops.tdmer, name)(*arguments)


def test_strided_and_misaligned_arguments_give_the_same_batch():
    arguments = sample_arguments("batch", "cpu")
    expected = torch.ops.tdmer.batch(*arguments)
    for place in (0, 1, 8, 9, 10):
        arguments[place] = torch.stack([arguments[place]] * 2, dim=-1)[..., 0]
    shifted = bytearray(1) + arguments[6].numpy().tobytes()
    arguments[6] = torch.frombuffer(shifted, dtype=torch.int64, offset=1)
    assert all(map(torch.equal, torch.ops.tdmer.batch(*arguments), expected))


def test_strided_spans_decode_the_same():
    arguments = sample_arguments("sparse_decode", "cpu")
    expected = torch.ops.tdmer.sparse_decode(*arguments)
    arguments[:3] = [torch.stack([x, x + 1], dim=-1)[..., 0] for x in arguments[:3]]
    assert all(map(torch.equal, torch.ops.tdmer.sparse_decode(*arguments), expected))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_captured_batch_follows_its_inputs(backend, is_sparse):
    device = backend.device
    arguments = sparse_batch_arguments(device) if is_sparse else sample_arguments("batch", device)
    torch.ops.tdmer.batch(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = torch.ops.tdmer.batch(*arguments)
    arguments[6].copy_(torch.tensor([1, 7, 2]))
    graph.replay()
    assert all(map(torch.equal, captured, torch.ops.tdmer.batch(*arguments)))

"""The fused stages stand in for a network only where they compute what its modules would."""

import copy

import pytest
import torch
from torch import nn

from tdmer.models import CifarResNet, _fused_resnet, fixed_layers, fold_batch_norms, forward_in
from tdmer.models._resnet18 import ResNet18
from tdmer.ops import _backends, _convolution
from tests.conftest import find_backend

IMAGES = torch.randn(6, 3, 9, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def launches(monkeypatch):
    names, launch = [], _convolution.launch

    def noted(name, *rest):
        if name.startswith("chain_"):
            names.append(name)
        launch(name, *rest)

    monkeypatch.setattr(_convolution, "launch", noted)
    with _backends.use_backend(find_backend("baseline")):
        yield names


def resnet(kind=CifarResNet, design=2, **options):
    """No value is near a ReLU's corner, where rounding would decide its gradient."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = kind(design, **options)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.fill_(0.15)
            norm.bias.data.fill_(1)[::4] = -1
    return network


def assert_as_its_modules(network, images=IMAGES):
    def outcome(forward, network):
        out = forward(network, images)
        if out.requires_grad:
            out.square().sum().backward()
        return out, network.state_dict(), [x.grad for x in network.parameters()]

    expected = outcome(lambda network, x: network(x), copy.deepcopy(network))
    found = outcome(lambda *x: forward_in("fp32", *x), network)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("projection_shortcuts", [False, True])
def test_training_scoring_and_teaching_are_fused(launches, projection_shortcuts):
    network = resnet(projection_shortcuts=projection_shortcuts)
    assert_as_its_modules(network)
    assert launches == ["chain_forward"] * 3 + ["chain_backward"] * 3
    network.zero_grad()
    with torch.no_grad():
        assert_as_its_modules(network.eval())
    assert_as_its_modules(fold_batch_norms(network).requires_grad_(False))
    assert launches[6:] == ["chain_forward"] * 6


@pytest.mark.parametrize("stem", ["3x3", "3x3-pool"])
def test_the_two_narrow_stages_of_resnet18_are_fused(launches, stem):
    network = resnet(ResNet18, stem, last_relu=False)
    images = torch.randn(4, 3, 18, 20, generator=torch.Generator().manual_seed(0))
    assert_as_its_modules(network, images)
    assert launches == ["chain_forward"] * 2 + ["chain_backward"] * 2
    network.zero_grad()
    assert_as_its_modules(fold_batch_norms(network.eval()).requires_grad_(False), images)
    assert launches[4:] == ["chain_forward"] * 2
    network.stages[1][0].relu = nn.Tanh()
    assert_as_its_modules(network.requires_grad_(False), images)
    assert len(launches) == 6


def test_a_buffer_before_a_frozen_chain_keeps_its_gradient(launches):
    network = resnet(ResNet18, "7x7").eval().requires_grad_(False)
    first = network.stem[0]
    weight = first.weight.detach().requires_grad_()
    del first.weight
    first.register_buffer("weight", weight)
    assert forward_in("fp32", network, IMAGES).requires_grad


def test_a_frozen_first_stage_has_no_backward_pass(launches):
    network = resnet()
    nn.ModuleList([network.stem, network.stages[0]]).requires_grad_(False)
    assert_as_its_modules(network)
    assert launches.count("chain_backward") == 2


@pytest.mark.parametrize(
    "alter",
    [
        lambda block: block.eval(),
        lambda block: setattr(block, "activation", nn.Identity()),
        lambda block: setattr(block, "bn2", nn.GroupNorm(2, 32)),
        lambda block: setattr(block, "conv2", nn.Conv2d(32, 32, 3, padding=1)),
        lambda block: setattr(block, "conv2", nn.Conv2d(32, 32, 1, bias=False)),
        lambda block: setattr(block.conv2, "padding_mode", "circular"),
        lambda block: setattr(block.bn1, "momentum", None),
        lambda block: setattr(block.bn1, "eps", 0.1),
        lambda block: setattr(block, "forward", torch.tanh),
        lambda block: block.conv1.register_forward_hook(lambda _, __, out: -out),
        lambda block: nn.utils.parametrizations.weight_norm(block.conv1),
    ],
)
def test_an_altered_network_runs_its_own_modules(launches, alter):
    network = resnet()
    alter(network.stages[1][1])
    assert_as_its_modules(network)
    assert not launches


def test_a_hook_on_all_modules_is_called(launches):
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 0.9):
        assert_as_its_modules(resnet())
    assert not launches


def test_a_block_may_appear_twice(launches):
    network = resnet().eval().requires_grad_(False)
    network.stages[0].append(network.stages[0][0])
    assert_as_its_modules(network)
    assert launches


def test_saved_maps_may_come_back_in_another_layout(launches):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        assert_as_its_modules(resnet())
    assert "chain_backward" in launches


def test_gradients_in_eval_mode_one_image_and_doubles_are_left_to_torch(launches):
    assert_as_its_modules(resnet().eval())
    assert_as_its_modules(resnet(), IMAGES[:1])
    assert_as_its_modules(resnet().double(), IMAGES.double())
    assert not launches


def test_fixed_layers_are_inspected_once(launches, monkeypatch):
    network, inspected, steps = resnet(), [], _fused_resnet._steps
    monkeypatch.setattr(_fused_resnet, "_steps", lambda x: inspected.append(x) or steps(x))
    with fixed_layers():
        for _ in range(3):
            forward_in("fp32", network, IMAGES)
    assert (len(inspected), len(launches)) == (1, 9)
    forward_in("fp32", network, IMAGES)
    assert len(inspected) == 2


@pytest.mark.parametrize(
    "alter",
    [
        lambda block: block.eval(),
        lambda block: block.conv1.register_forward_hook(lambda _, __, out: -out),
        lambda block: setattr(block.conv2, "bias", nn.Parameter(torch.ones(32))),
    ],
)
def test_fixed_layers_may_still_change_their_mode_hooks_and_tensors(launches, alter):
    network = resnet()
    with fixed_layers():
        forward_in("fp32", network, IMAGES)
        alter(network.stages[1][1])
        assert_as_its_modules(network)
    assert len(launches) == 3

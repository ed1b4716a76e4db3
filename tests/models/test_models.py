import math

import pytest
import torch

from tdmer.models._cifar_resnet import Block
from tdmer.models._classifier import Classifier, Frozen, GrowingLinear
from tdmer.models._registry import find_backbone


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_resnet32_has_the_published_parameter_counts():
    network = find_backbone("resnet32")(3)
    parts = [count_parameters(part) for part in (network.stem, *network.stages)]
    assert parts == [464, 23_360, 88_192, 351_488]
    assert count_parameters(network) == 463_504


@pytest.mark.parametrize("depth", [8, 20, 56])
def test_depth_counts_the_convolutions_and_the_head(depth):
    modules = find_backbone(f"resnet{depth}")(3).modules()
    assert sum(isinstance(module, torch.nn.Conv2d) for module in modules) == depth - 1


@pytest.mark.parametrize("name", ["resnet18", "resnet2", "resnet", "vgg16", "resnet8x"])
def test_other_backbones_are_refused(name):
    with pytest.raises(ValueError, match=r"6n \+ 2"):
        find_backbone(name)


@pytest.mark.parametrize("shape", [(3, 32, 32), (3, 64, 64), (1, 17, 9)])
def test_features_are_the_mean_of_the_whole_last_map(shape):
    network = find_backbone("resnet8")(shape[0]).eval()
    images = torch.randn(2, *shape)
    torch.testing.assert_close(network(images), network.stages(network.stem(images)).mean((2, 3)))


def test_shortcut_keeps_even_pixels_and_appends_zero_channels():
    block = Block(2, 4, stride=2)
    torch.nn.init.zeros_(block.bn2.weight)
    x = torch.rand(3, 2, 5, 6)
    expected = torch.cat([x[:, :, ::2, ::2], torch.zeros(3, 2, 3, 3)], dim=1)
    assert torch.equal(block(x), expected)


def test_gradients_stay_channels_last():
    network = find_backbone("resnet8")(3).to(memory_format=torch.channels_last)
    maps = []
    gradients = []
    for stage in network.stages:
        stage.register_forward_hook(lambda _, __, output: maps.append(output))
    features = network(torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last))
    for feature_map in maps:
        feature_map.register_hook(gradients.append)
    features.square().sum().backward()
    assert [g.is_contiguous(memory_format=torch.channels_last) for g in gradients] == [True] * 3


def test_initial_weights_have_the_stated_spread():
    torch.manual_seed(0)
    widening = find_backbone("resnet8")(3).stages[2][0].conv1  # 32 to 64 channels
    assert widening.weight.std().item() == pytest.approx(math.sqrt(2 / (9 * 64)), rel=0.03)
    head = GrowingLinear(64)
    head.grow(100)
    assert head.weight.abs().max().item() == pytest.approx(math.sqrt(3 / 64), rel=0.01)


def test_a_growing_head_keeps_its_old_outputs():
    head = GrowingLinear(4)
    head.grow(2)
    head.bias.data += 1
    features = torch.randn(5, 4)
    before = head(features)
    head.grow(3)
    torch.testing.assert_close(head(features)[:, :2], before)
    assert head.bias.tolist() == [1, 1, 0, 0, 0]


def test_a_frozen_copy_ignores_train_mode_and_its_original():
    model = Classifier(find_backbone("resnet8")(3))
    model.head.grow(2)
    frozen = Frozen(model).train()
    before = {name: value.clone() for name, value in frozen.state_dict().items()}
    images = torch.randn(4, 3, 8, 8)
    assert not frozen(images).logits.requires_grad
    model(images)
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)

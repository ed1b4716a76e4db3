"""Backbones by name."""

import re
from collections.abc import Callable
from functools import partial

from torch import nn

from tdmer.models._cifar_resnet import CifarResNet

# Takes the number of colour channels. The module has a `feature_size` and returns that many
# features for each image.
BackboneFactory = Callable[[int], nn.Module]


def find_backbone(name: str) -> BackboneFactory:
    match = re.fullmatch(r"resnet([0-9]{1,4})", name)
    depth = int(match[1]) if match else 0
    if depth < 8 or depth % 6 != 2:
        raise ValueError(
            f"unknown backbone {name!r}; use a ResNet of depth 6n + 2, "
            "such as resnet8, resnet20 or resnet32"
        )
    return partial(CifarResNet, depth // 6)

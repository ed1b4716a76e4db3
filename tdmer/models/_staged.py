"""What both ResNet families share: a stem, stages of blocks and a global average pool."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

Stem = Literal["7x7", "3x3-pool", "3x3"]  # ResNet-18's choices


class GlobalAveragePool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return F.avg_pool2d(maps, maps.shape[2:]).flatten(1)  # unlike mean, keeps channels-last


class StagedBackbone(nn.Module):
    """Maps images of any size to `feature_size` features. Learners may take it apart."""

    def __init__(self, stem: nn.Module, stages: nn.Sequential, feature_size: int) -> None:
        super().__init__()
        self.stem = stem
        self.stages = stages  # each a Sequential of blocks
        self.pool = GlobalAveragePool()
        self.feature_size = feature_size

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(self.stages(self.stem(images)))


def convolution(in_channels: int, out_channels: int, side: int, stride: int = 1) -> nn.Conv2d:
    """Padded to keep the size at stride 1, without bias, and initialised as by He et al."""
    conv = nn.Conv2d(in_channels, out_channels, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def projection(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    """The learnt shortcut of a block that changes shape."""
    return nn.Sequential(
        convolution(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)
    )

"""The CIFAR ResNets of He et al. (2016), and the parts that ResNet-18 shares with them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# What both ResNet families share: a stem, stages of blocks and a global average pool.


Stem = Literal["7x7", "3x3-pool", "3x3"]  # ResNet-18's choices

# While it is set, this is offered each forward pass, and declines one by returning None.
faster_forward: ContextVar[Callable[[nn.Module, Tensor], Tensor | None] | None] = ContextVar(
    "faster_forward", default=None
)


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
        if not torch.jit.is_scripting():
            offer = None if torch.compiler.is_compiling() else faster_forward.get()
            maps = None if offer is None else offer(self, images)
            if maps is not None:
                return self.pool(maps)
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


# The CIFAR ResNets of He et al. (2016), of depth 6n + 2.


STAGE_WIDTHS = (16, 32, 64)


class PaddedShortcut(nn.Module):
    """Subsamples and appends channels of zeros, and so needs no parameters."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.added_channels = out_channels - in_channels

    def forward(self, x: Tensor) -> Tensor:
        # Pooling 1×1 windows equals slicing, whose gradient would not be channels-last.
        return F.pad(F.avg_pool2d(x, 1, self.stride), (0, 0, 0, 0, 0, self.added_channels))


class Block(nn.Module):
    """Two convolutions and a shortcut."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, projection_shortcut: bool = False
    ) -> None:
        super().__init__()
        self.conv1 = convolution(in_channels, out_channels, 3, stride)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = convolution(out_channels, out_channels, 3)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            make_shortcut = projection if projection_shortcut else PaddedShortcut
            self.shortcut = make_shortcut(in_channels, out_channels, stride)
        self.activation: nn.Module = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return self.activation(residual.add_(self.shortcut(x)))


class CifarResNet(StagedBackbone):
    def __init__(
        self,
        blocks_per_stage: int,
        channels: int = 3,
        *,
        projection_shortcuts: bool = False,
        last_relu: bool = True,
    ) -> None:
        width = STAGE_WIDTHS[0]
        stem = nn.Sequential(
            convolution(channels, width, 3), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        stages = nn.Sequential()
        for stage_width in STAGE_WIDTHS:
            blocks = [Block(width, stage_width, stage_width // width, projection_shortcuts)]
            blocks += [Block(stage_width, stage_width, 1) for _ in range(blocks_per_stage - 1)]
            stages.append(nn.Sequential(*blocks))
            width = stage_width
        if not last_relu:
            blocks[-1].activation = nn.Identity()
        super().__init__(stem, stages, width)

"""The CIFAR ResNets of He et al. (2016), of depth 6n + 2."""

import torch.nn.functional as F
from torch import Tensor, nn

STAGE_WIDTHS = (16, 32, 64)


def _conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Block(nn.Module):
    """Two convolutions and a shortcut that has no parameters."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv3x3(in_channels, out_channels, stride)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = _conv3x3(out_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.stride = stride
        self.added_channels = out_channels - in_channels

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.stride > 1:
            # Pooling 1×1 windows equals slicing, whose gradient would not be channels-last.
            x = F.pad(F.avg_pool2d(x, 1, self.stride), (0, 0, 0, 0, 0, self.added_channels))
        return residual.add_(x).relu_()


class CifarResNet(nn.Module):
    """Maps images of any size to `feature_size` features."""

    feature_size = STAGE_WIDTHS[-1]

    def __init__(self, blocks_per_stage: int, channels: int = 3) -> None:
        super().__init__()
        width = STAGE_WIDTHS[0]
        self.stem = nn.Sequential(
            _conv3x3(channels, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential()
        for stage_width in STAGE_WIDTHS:
            stage = nn.Sequential(Block(width, stage_width, stride=stage_width // width))
            stage.extend(Block(stage_width, stage_width, 1) for _ in range(blocks_per_stage - 1))
            self.stages.append(stage)
            width = stage_width

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stages(self.stem(images))
        return F.avg_pool2d(maps, maps.shape[2:]).flatten(1)  # unlike mean, keeps channels-last

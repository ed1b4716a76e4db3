"""A backbone under a head that grows as classes arrive."""

import copy
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Outputs(NamedTuple):
    features: Tensor  # (N, feature size)
    logits: Tensor  # (N, classes seen)


class GrowingLinear(nn.Module):
    """A linear layer that starts with no outputs."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, in_features))
        self.bias = nn.Parameter(torch.empty(0))

    @torch.no_grad()
    def grow(self, count: int) -> None:
        """Append `count` outputs, drawn from U(±√(3/d)) with zero bias; the others stay."""
        rows = torch.empty(count, self.weight.shape[1])
        nn.init.kaiming_uniform_(rows, nonlinearity="linear")
        self.weight = nn.Parameter(torch.cat([self.weight, rows.to(self.weight)]))
        self.bias = nn.Parameter(F.pad(self.bias, (0, count)))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = GrowingLinear(cast(int, backbone.feature_size))

    def forward(self, images: Tensor) -> Outputs:
        features = self.backbone(images)
        return Outputs(features, self.head(features))


class Frozen(nn.Module):
    """A copy of a module whose parameters and BatchNorm statistics never move."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)

    def forward(self, images: Tensor) -> object:
        return self.module(images)

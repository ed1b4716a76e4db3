"""PODNet's network: a ResNet that shows its feature maps, under several proxies a class."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdmer.models._cosine import CosineHead


class MapOutputs(NamedTuple):
    features: Tensor
    logits: Tensor
    maps: list[Tensor]


class ProxyClassifier(nn.Module):
    """A class's score is the softmax-weighted mean of its proxies' similarities.

    A similarity is minus the squared distance between feature and proxy, both at length `radius`.
    """

    def __init__(self, backbone: Any, proxies: int, radius: float, learn_scale: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = CosineHead(backbone.feature_size, proxies)
        self.radius = radius
        self.scale = nn.Parameter(torch.ones(1)) if learn_scale else None

    def forward(self, images: Tensor) -> MapOutputs:
        maps = self.feature_maps(images)
        features = self.backbone.pool(maps[-1])
        similarities = 2 * self.radius**2 * (self.head(features) - 1)
        scores = (similarities.softmax(dim=2) * similarities).sum(dim=2)
        return MapOutputs(features, scores if self.scale is None else self.scale * scores, maps)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The end of each stage and, of three stages, the last one's last block but one too."""
        *early_stages, last_stage = self.backbone.stages
        x = self.backbone.stem(images)
        maps = []
        for stage in early_stages:
            x = stage(x)
            maps.append(x)
        shown_blocks = 2 if len(self.backbone.stages) == 3 else 1
        for index, block in enumerate(last_stage):
            x = block(x)
            if index >= len(last_stage) - shown_blocks:
                maps.append(x)
        return maps


class FixedBackbone(nn.Module):
    """The classifier itself, not a copy, with its backbone held in eval mode."""

    def __init__(self, classifier: ProxyClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def train(self, mode: bool = True) -> "FixedBackbone":
        super().train(mode)
        self.classifier.backbone.eval()
        return self

    def forward(self, images: Tensor) -> MapOutputs:
        return self.classifier(images)

"""A classifier that gains a branch of features when it expands, and freezes the older ones."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdmer.models._classifier import Frozen, GrowingLinear


class ExpandedOutputs(NamedTuple):
    features: Tensor  # (N, branches × branch size), oldest branch first
    logits: Tensor  # (N, classes seen)
    auxiliary_logits: Tensor | None  # from the newest branch alone; None with a single branch


class ExpandingClassifier(nn.Module):
    """Branches side by side on an optional trunk, under one head.

    Gradients pass through the frozen branches into the trunk.
    """

    def __init__(self, branch: nn.Module, branch_size: int, trunk: nn.Module | None = None) -> None:
        super().__init__()
        self.trunk = nn.Identity() if trunk is None else trunk
        self.old_branches = nn.ModuleList()
        self.branch = branch
        self.branch_size = branch_size
        self.head = GrowingLinear(branch_size)
        self.auxiliary_head: GrowingLinear | None = None

    def expand(self, new_classes: int, auxiliary_outputs: int) -> None:
        """Freeze a copy of the newest branch, widen the head and draw a new auxiliary head."""
        self.old_branches.append(Frozen(self.branch))
        self.head.grow(new_classes, added_features=self.branch_size)
        self.auxiliary_head = GrowingLinear(self.branch_size).to(self.head.weight)
        self.auxiliary_head.grow(auxiliary_outputs)

    def plastic_parameters(self) -> Iterator[nn.Parameter]:
        """All but those of the frozen branches."""
        for part in self.children():
            if part is not self.old_branches:
                yield from part.parameters()

    def inference_parameter_count(self) -> int:
        """Without the auxiliary head, which only training needs."""
        parts = (self.trunk, self.old_branches, self.branch, self.head)
        return sum(parameter.numel() for part in parts for parameter in part.parameters())

    def forward(self, images: Tensor) -> ExpandedOutputs:
        shared = self.trunk(images)
        newest = self.branch(shared)
        features = torch.cat([*(branch(shared) for branch in self.old_branches), newest], dim=1)
        auxiliary = None if self.auxiliary_head is None else self.auxiliary_head(newest)
        return ExpandedOutputs(features, self.head(features), auxiliary)

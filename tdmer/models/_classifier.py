"""A backbone under a head that grows as classes arrive."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.models._folding import fold_batch_norms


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
    def grow(self, count: int, added_features: int = 0) -> None:
        """Append `count` outputs and `added_features` inputs.

        Existing weights stay. The others are drawn from U(±√(3/d)), and new biases are zero.
        """
        outputs, features = self.weight.shape
        bound = math.sqrt(3 / (features + added_features))

        def draw(rows: int, columns: int) -> Tensor:
            return torch.empty(rows, columns).uniform_(-bound, bound).to(self.weight)

        widened = torch.cat([self.weight, draw(outputs, added_features)], dim=1)
        self.weight = nn.Parameter(torch.cat([widened, draw(count, features + added_features)]))
        self.bias = nn.Parameter(F.pad(self.bias, (0, count)))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class QuickLinear(GrowingLinear):
    """Starts as a plain layer would, but under Adam learns `gain` times as fast."""

    def __init__(self, in_features: int, gain: float) -> None:
        super().__init__(in_features)
        self.gain = gain

    @torch.no_grad()
    def grow(self, count: int, added_features: int = 0) -> None:
        outputs, features = self.weight.shape
        super().grow(count, added_features)
        self.weight[:outputs, features:] /= self.gain
        self.weight[outputs:] /= self.gain

    def forward(self, features: Tensor) -> Tensor:
        return self.gain * super().forward(features)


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
        self._stand_in: Callable[[Tensor], Any] | None = None

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)

    def forward(self, images: Tensor) -> Any:
        return (self._stand_in or self.module)(images)


@contextmanager
def frozen_parts_folded(
    owner: nn.Module, forward: Callable[[nn.Module, Tensor], Any], dtype: torch.dtype | None = None
) -> Iterator[None]:
    """Meanwhile each Frozen in `owner` gives `forward` of a copy with its BatchNorms folded.

    For a `forward` under autocast, `dtype` is given to the layers that autocast would cast.
    """
    parts = [module for module in owner.modules() if isinstance(module, Frozen)]
    for part in parts:
        folded = fold_batch_norms(part.module)
        for layer in folded.modules():
            if dtype is not None and type(layer) in (nn.Conv2d, nn.Linear, GrowingLinear):
                layer.to(dtype)
        part._stand_in = partial(forward, folded)
    try:
        yield
    finally:
        for part in parts:
            part._stand_in = None


@contextmanager
def frozen_parts_unfolded(owner: nn.Module) -> Iterator[None]:
    """Meanwhile each Frozen in `owner` runs its own layers, even within `frozen_parts_folded`."""
    with ExitStack() as stack:
        for part in (module for module in owner.modules() if isinstance(module, Frozen)):
            stack.callback(setattr, part, "_stand_in", part._stand_in)
            part._stand_in = None
        yield

"""Classifiers whose head grows as classes arrive: linear, cosine, or over several branches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Outputs(NamedTuple):
    """A network's `features` of shape (N, D), and its `logits` for the classes seen."""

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


@torch.no_grad()
def align_weights(head: GrowingLinear, old_classes: int) -> None:
    """Scale the new classes' rows to the mean norm of the old ones, if any. Biases stay.

    This is weight aligning (Zhao et al., 2020), which removes a bias towards the new classes.
    """
    if old_classes:
        norms = head.weight.norm(dim=1)
        head.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()


class Classifier(nn.Module):
    """A `backbone` that gives features, and a linear `head`.

    The head has a `weight` and a `bias`, and `head.grow(count)` adds outputs.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = GrowingLinear(cast(int, backbone.feature_size))

    def forward(self, images: Tensor) -> Outputs:
        features = self.backbone(images)
        return Outputs(features, self.head(features))


# Frozen copies, whose BatchNorms can be folded into the convolutions before them.


# Their `bnN` takes the output of `convN`, and nothing else does. Elsewhere it may come first.
_RESNET_MODULES = (
    "tdmer.models._resnets",
    "tdmer.models._resnet18",
    "timm.models.resnet",
    "torchvision.models.resnet",
)


def fold_batch_norms(network: nn.Module) -> nn.Module:
    """A copy that computes what `network` does in eval mode. Unknown wiring is left as it is."""
    folded = copy.deepcopy(network).eval()
    for parent in list(folded.modules()):
        for first, second in _chained_children(parent):
            conv, norm = getattr(parent, first, None), getattr(parent, second, None)
            if (
                type(conv) is nn.Conv2d
                and type(norm) is nn.BatchNorm2d
                and norm.track_running_stats
            ):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return folded


def _chained_children(parent: nn.Module) -> Iterator[tuple[str, str]]:
    if type(parent) is nn.Sequential:
        yield from pairwise(list(parent._modules))
    elif type(parent).__module__ in _RESNET_MODULES:
        yield from ((f"conv{number}", f"bn{number}") for number in (1, 2, 3))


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


# A classifier that gains a branch of features when it expands, and freezes the older ones.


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


# Classifiers that score a class by the cosine between the features and its proxies.


class CosineHead(nn.Module):
    """Proxies of shape (classes, proxies, features), split so that the old ones can be frozen."""

    def __init__(self, in_features: int, proxies: int) -> None:
        super().__init__()
        self.old = nn.Parameter(torch.empty(0, proxies, in_features))
        self.new = nn.Parameter(torch.empty(0, proxies, in_features))

    @torch.no_grad()
    def grow(self, count: int) -> None:
        """All classes so far become old, and `count` new ones are drawn from U(±√(3/d))."""
        _, proxies, width = self.new.shape
        bound = (3 / width) ** 0.5
        drawn = torch.empty(count, proxies, width).uniform_(-bound, bound)
        self.old = nn.Parameter(torch.cat([self.old, self.new]))
        self.new = nn.Parameter(drawn.to(self.old))

    @torch.no_grad()
    def imprint(self, directions: Tensor) -> None:
        """Set the new proxies to `directions`, times the mean norm of the old ones."""
        self.new.copy_(directions.to(self.new) * self.old.norm(dim=2).mean())

    def forward(self, features: Tensor) -> Tensor:
        """Cosines of shape (N, classes, proxies)."""
        proxies = F.normalize(torch.cat([self.old, self.new]), dim=2)
        cosines = F.linear(F.normalize(features, dim=1), proxies.flatten(0, 1))
        return cosines.unflatten(1, proxies.shape[:2])


class CosineOutputs(NamedTuple):
    features: Tensor
    logits: Tensor
    cosines: Tensor  # the logits before their scale


class CosineClassifier(nn.Module):
    """LUCIR's network: one proxy a class, and a learnt scale."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = CosineHead(cast(int, backbone.feature_size), proxies=1)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, images: Tensor) -> CosineOutputs:
        features = self.backbone(images)
        cosines = self.head(features).squeeze(2)
        return CosineOutputs(features, self.scale * cosines, cosines)


class MapOutputs(NamedTuple):
    features: Tensor
    logits: Tensor
    maps: list[Tensor]


class ProxyClassifier(nn.Module):
    """PODNet's network: a ResNet that shows its feature maps, under several proxies a class.

    A class's score is the softmax-weighted mean of its proxies' similarities. A similarity is minus
    the squared distance between feature and proxy, both at length `radius`.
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


# Tells any network's head from its backbone, by what their parameters affect.


class Parts(NamedTuple):
    backbone: list[nn.Parameter]  # these affect the features
    head: list[nn.Parameter]  # these affect the logits alone


@torch.enable_grad()
def split_parameters(
    network: nn.Module, parameters: Iterable[nn.Parameter], images: Tensor
) -> Parts:
    """Sort `parameters` by one pass over `images`. The network should be in eval mode."""
    listed = list(parameters)
    idle = [parameter for parameter in listed if not parameter.requires_grad]
    for parameter in idle:
        parameter.requires_grad_(True)
    outputs = network(images)
    in_features, in_logits = (_reaches(x, listed) for x in (outputs.features, outputs.logits))
    for parameter in idle:
        parameter.requires_grad_(False)
    found = list(zip(listed, in_features, in_logits, strict=True))
    return Parts(
        backbone=[x for x, features, _ in found if features],
        head=[x for x, features, logits in found if logits and not features],
    )


def _reaches(output: Tensor, parameters: list[nn.Parameter]) -> list[bool]:
    if not output.requires_grad:
        return [False] * len(parameters)
    gradients = torch.autograd.grad(output.sum(), parameters, retain_graph=True, allow_unused=True)
    return [gradient is not None for gradient in gradients]

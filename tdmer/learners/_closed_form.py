"""Learners that fit a head in closed form to a frozen backbone, which sees each image once."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages, check_option
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import (
    Classifier,
    ClassMeans,
    Halves,
    IncrementalRidge,
    KernelRidge,
    Outputs,
    ProjectedRidge,
    RandomExpansion,
    cut_before_head,
    with_centre_patches,
)
from tdmer.ops import Batch

# ACIL (Zhuang et al., 2022) and its dual-stream form, DS-AL (Zhuang et al., 2024).


class ACIL(Learner):
    """Trains the backbone on the first task only; every task then extends a ridge regression.

    A fixed random matrix and a ReLU expand the features to `expansion` values: 8,192 by default,
    and 16,384 on ImageNet-1k. `acil_gamma` is the ridge. The regression keeps 8·`expansion`² bytes,
    and solving briefly needs as much again.

    For a given backbone, the regression does not depend on how the classes are split into tasks.
    With `--freeze`, the backbone is not trained even on the first task.
    """

    uses_memory = False
    scales_outputs = True
    fixed_options = ("expansion", "acil_gamma")
    first_schedule = SteppedSGD(epochs=160, milestones=(120, 140), weight_decay=5e-4)

    def __init__(
        self, setup: Setup, *, expansion: int | None = None, acil_gamma: float = 0.1
    ) -> None:
        if expansion is None:
            expansion = 16384 if setup.dataset == "imagenet1k" else 8192
        check_option("expansion", expansion, 1, 65_536)
        check_option("acil_gamma", acil_gamma, 1e-9, 1e300)
        super().__init__(setup)
        self._is_frozen = setup.frozen
        self.expand = RandomExpansion(self.model.backbone.feature_size, expansion)
        self.main = IncrementalRidge(expansion, acil_gamma)

    def forward(self, images: Tensor) -> Outputs:
        features = self.model.backbone(images)
        return Outputs(features, self.logits(self.expand(features)).float())

    def logits(self, expanded: Tensor) -> Tensor:
        return self.main(expanded.relu())

    def regressions(self) -> list[IncrementalRidge]:
        return [self.main]

    def parameter_count(self) -> int:
        backbone = sum(parameter.numel() for parameter in self.model.backbone.parameters())
        heads = sum(regression.weight.numel() for regression in self.regressions())
        return backbone + self.expand.weight.numel() + heads

    def statistics_bytes(self) -> int:
        return sum(regression.gram.nbytes for regression in self.regressions())

    def grow(self, task: Task) -> None:
        if task.index == 0:
            super().grow(task)  # this linear head serves only to train the backbone
        for regression in self.regressions():
            regression.grow(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        return [] if task.index or task.revisited or self._is_frozen else super().stages(task)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        raise NotImplementedError("tasks after the first are solved in closed form")

    def finish(self, task: Task, images: TaskImages) -> None:
        self.main.fit((expanded.relu_(), onehot) for expanded, onehot in self.rows(task, images))

    def rows(self, task: Task, images: TaskImages) -> Iterator[tuple[Tensor, Tensor]]:
        """The task's expanded features, before any activation, and its one-hot labels."""
        for pixels, labels in images():
            onehot = F.one_hot(labels, task.seen_classes).to(torch.float64)
            yield self.expand(self.model.backbone(pixels)), onehot


class DSAL(ACIL):
    """ACIL with a second regression, on tanh features, that fits what the first gets wrong.

    Its output has the weight 0.6, or 1.5 on ImageNet-1k.
    """

    def __init__(
        self, setup: Setup, *, expansion: int | None = None, acil_gamma: float = 0.1
    ) -> None:
        super().__init__(setup, expansion=expansion, acil_gamma=acil_gamma)
        self.compensation = IncrementalRidge(len(self.main.gram), acil_gamma)
        self.compensation_ratio = 1.5 if setup.dataset == "imagenet1k" else 0.6

    def logits(self, expanded: Tensor) -> Tensor:
        correction = self.compensation(expanded.tanh())
        return super().logits(expanded) + self.compensation_ratio * correction

    def regressions(self) -> list[IncrementalRidge]:
        return [self.main, self.compensation]

    def finish(self, task: Task, images: TaskImages) -> None:
        super().finish(task, images)
        self.compensation.fit(self.residual_rows(task, images))

    def residual_rows(self, task: Task, images: TaskImages) -> Iterator[tuple[Tensor, Tensor]]:
        for expanded, onehot in self.rows(task, images):
            residual = onehot - self.main(expanded.relu())
            residual[:, : task.old_classes] = 0
            yield expanded.tanh(), residual


# SimpleCIL, RanPAC and the probe, which differ in their head.


class OnFrozenFeatures(Learner):
    """A backbone that is not pretrained is first trained on the first task, as ACIL's is."""

    uses_memory = False
    scales_outputs = True
    first_schedule = ACIL.first_schedule
    replays_maps = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.head = self.build_head(self.model.backbone.feature_size)

    @abstractmethod
    def build_head(self, feature_size: int) -> Any:
        """A module with `grow(count)` and `fit(features, labels)`."""

    def forward(self, images: Tensor) -> Outputs:
        features = self.model.backbone(images)
        return Outputs(features, self.head(features))

    def halves(self) -> Halves:
        return cut_before_head(self.model.backbone, self.head)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.backbone.parameters())

    def statistics_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.head.buffers())

    def grow(self, task: Task) -> None:
        if task.index == 0:
            super().grow(task)  # this linear head serves only to train the backbone
        self.head.grow(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        return [] if task.on_maps or task.index else super().stages(task)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        raise NotImplementedError("tasks after the first are solved in closed form")

    def finish(self, task: Task, images: TaskImages) -> None:
        features_of = torch.nn.Flatten() if task.on_maps else self.model.backbone
        parts = [(features_of(inputs), labels) for inputs, labels in images()]
        self.head.fit(*map(torch.cat, zip(*parts, strict=True)))


class SimpleCIL(OnFrozenFeatures):
    """The nearest class mean, by cosine (Zhou et al., 2023).

    In results.json, `parameters` counts only the backbone, and `statistics_bytes` gives the head.
    The same holds for `RanPAC` and `Probe`.
    """

    def build_head(self, feature_size: int) -> ClassMeans:
        return ClassMeans(feature_size)


class RanPAC(OnFrozenFeatures):
    """Ridge regression on random features (McDonnell et al., 2023), without the adapters.

    There are `expansion` features, 10,000 by default. Unless `ridge` is given, each task chooses it
    from 10⁻⁸ to 10⁸, by fitting 80% of its training images and scoring the rest.
    """

    fixed_options = ("expansion",)

    def __init__(
        self, setup: Setup, *, expansion: int | None = None, ridge: float | None = None
    ) -> None:
        if ridge is not None and not 0 < ridge < math.inf:
            raise ValueError(f"ridge must be positive and finite, not {ridge}")
        check_option("expansion", expansion, 1, 65_536)
        self._width, self._ridge = expansion or 10_000, ridge
        super().__init__(setup)

    def build_head(self, feature_size: int) -> ProjectedRidge:
        return ProjectedRidge(feature_size, self._width, self._ridge)


class Probe(OnFrozenFeatures):
    """Stores each exemplar's features with it, and fits a kernel ridge head to those alone.

    With `centre_patches`, a vision transformer's features include its central patch tokens.

    The features come from the original image, so compression does not affect the head. The stored
    images let `tdmer learn` switch to another backbone.

    The kernel's centres are exemplars, taken evenly from the classes. There are at most 512 times
    as many as there are classes, and at most 4,096.
    """

    uses_memory = True
    fixed_options = ("centre_patches",)

    def __init__(self, setup: Setup, *, centre_patches: bool = False) -> None:
        self._centre_patches = centre_patches
        super().__init__(setup)

    def build_model(self, setup: Setup) -> Classifier:
        backbone = setup.make_backbone()
        return Classifier(with_centre_patches(backbone) if self._centre_patches else backbone)

    def build_head(self, feature_size: int) -> KernelRidge:
        return KernelRidge(feature_size)

    def exemplar_extras(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"features": outputs.features.half()}

    def finish(self, task: Task, images: TaskImages) -> None:
        """The head waits for the exemplars."""

    def fit_to_extras(self, task: Task, extras: Mapping[str, Tensor], labels: Tensor) -> None:
        self.head.fit(extras["features"], labels)

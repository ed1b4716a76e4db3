"""LUCIR and PODNet, which score a class by the cosine between the features and its proxies."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._schedule import CosineSGD, SteppedSGD
from tdmer.models import (
    CosineClassifier,
    CosineOutputs,
    FixedBackbone,
    Frozen,
    MapOutputs,
    Outputs,
    ProxyClassifier,
    StagedBackbone,
)
from tdmer.ops import Batch


class WithProxies(Learner):
    """Its model has a cosine head, whose old classes' proxies the main stage leaves alone."""

    uses_memory = True

    def forward(self, images: Tensor) -> Outputs:
        outputs = self.model(images)
        return Outputs(outputs.features, outputs.logits)

    def all_but_old_proxies(self) -> list[nn.Parameter]:
        return [p for p in self.model.parameters() if p is not self.model.head.old]


def class_features(backbone: nn.Module, task: Task, images: TaskImages) -> list[Tensor]:
    """The unit-length features of each new class's images, on the CPU."""
    batches = [(F.normalize(backbone(pixels)).cpu(), labels.cpu()) for pixels, labels in images()]
    features, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    return [features[labels == label] for label in task.labels]


# LUCIR (Hou et al., 2019).


MARGIN = 0.5
HARD_NEGATIVES = 2
IMAGENET_SCHEDULE = SteppedSGD(epochs=90, milestones=(30, 60), weight_decay=1e-4)


def margin_ranking(cosines: Tensor, labels: Tensor, old_classes: int) -> Tensor:
    """Keeps an old image's own class `MARGIN` ahead of the nearest new classes.

    New images get 0. Old ones are scaled so that the batch's mean is the mean over them alone.

    In a distributed run, that mean is taken within each process's share of the batch.
    """
    new_cosines = cosines[:, old_classes:]
    rivals = new_cosines.topk(min(HARD_NEGATIVES, new_cosines.shape[1]), dim=1).values
    hinges = (MARGIN - cosines.gather(1, labels[:, None]) + rivals).relu().mean(dim=1)
    is_old = labels < old_classes
    return hinges * is_old * len(labels) / is_old.sum().clamp(min=1)


class LUCIR(WithProxies):
    """A cosine classifier, distillation of the features' direction, and a ranking loss.

    The distillation's weight is 5·√(old classes / new classes), or twice that on ImageNet. Old
    classes' weights are frozen, and a new one starts from its class's mean features. On ImageNet it
    trains for 90 epochs. The built-in ResNets get projection shortcuts, and lose their last ReLU.
    """

    first_schedule = later_schedule = SteppedSGD(160, milestones=(80, 120), weight_decay=5e-4)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        on_imagenet = setup.dataset.startswith("imagenet")
        self.schedule = IMAGENET_SCHEDULE if on_imagenet else self.later_schedule
        self.distillation_weight = 10.0 if on_imagenet else 5.0

    def build_model(self, setup: Setup) -> CosineClassifier:
        return CosineClassifier(setup.make_backbone(projection_shortcuts=True, last_relu=False))

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher = Frozen(self.model.backbone)
        super().grow(task)

    def prepare(self, task: Task, images: TaskImages) -> None:
        if task.index:
            by_class = class_features(self.model.backbone, task, images)
            means = torch.stack([features.mean(dim=0) for features in by_class])
            self.model.head.imprint(F.normalize(means)[:, None])

    def stages(self, task: Task) -> list[Stage]:
        (stage,) = super().stages(task)
        return [replace(stage, parameters=self.all_but_old_proxies, schedule=self.schedule)]

    def loss(self, task: Task, outputs: CosineOutputs, batch: Batch) -> Tensor:
        classification = F.cross_entropy(outputs.logits, batch.labels, reduction="none")
        drift = 1 - F.cosine_similarity(outputs.features, self.teacher(batch.images))
        weight = self.distillation_weight * math.sqrt(task.old_classes / task.new_classes)
        ranking = margin_ranking(outputs.cosines, batch.labels, task.old_classes)
        return classification + weight * drift + ranking


# PODNet (Douillard et al., 2020), with the losses of the authors' code.


PROXIES = 10
K_MEANS_SWEEPS = 100  # at most
GRADIENT_LIMIT = 5.0
WEIGHT_DECAY = 5e-4
BALANCING_EPOCHS = 20


@dataclass(frozen=True)
class Recipe:
    flat_weight: float
    spatial_weight: float
    epochs: int
    rate: float
    balancing_rate: float


SOFTMAX_RECIPE = Recipe(1.0, 3.0, epochs=160, rate=0.1, balancing_rate=0.05)
NME_RECIPE = replace(SOFTMAX_RECIPE, spatial_weight=5.0)
IMAGENET_RECIPE = Recipe(10.0, 8.0, epochs=90, rate=0.05, balancing_rate=0.01)


def k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from a k-means++ start. With too few distinct points, centres repeat."""
    centres = points[torch.randint(len(points), (1,))]
    while len(centres) < count:
        odds = torch.cdist(points, centres).amin(dim=1).square() + 1e-12
        centres = torch.cat([centres, points[torch.multinomial(odds, 1)]])
    for _ in range(K_MEANS_SWEEPS):
        members = F.one_hot(torch.cdist(points, centres).argmin(dim=1), count).T.to(points)
        sizes = members.sum(dim=1, keepdim=True)
        moved = torch.where(sizes > 0, members @ points / sizes, centres)
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres


def proxy_nca(outputs: MapOutputs, batch: Batch) -> Tensor:
    """(s* − s_y) + log(1 + Σ_{c≠y} exp(s_c − s*)), where s* is the highest score."""
    shifted = outputs.logits - outputs.logits.amax(dim=1, keepdim=True)
    labels = batch.labels[:, None]
    return shifted.scatter(1, labels, 0.0).logsumexp(dim=1) - shifted.gather(1, labels).squeeze(1)


def pooled_distance(maps: Tensor, teacher_maps: Tensor) -> Tensor:
    """The distance between two maps' unit-length profiles of energy by row and by column."""

    def profile(x: Tensor) -> Tensor:
        energy = x.square()
        return F.normalize(torch.cat([energy.sum(dim=3), energy.sum(dim=2)], dim=2).flatten(1))

    return (profile(maps) - profile(teacher_maps)).norm(dim=1)


class PODNet(WithProxies):
    """Distils pooled feature maps, and classifies with several proxies a class.

    Each class has ten proxies, which start at the k-means centres of its features. The main stage
    takes 160 epochs, or 90 on ImageNet. From the second task on, 20 more epochs train only the
    proxies, on the memory. `podnet_nme` selects the authors' settings for scoring by the nearest
    mean.

    As in the authors' code, the margin cancels out of the classification loss. Gradient entries are
    clipped to ±5. On CIFAR, the pooled maps' loss has the authors' weight of 3, or 5 with
    `podnet_nme`, whereas PyCIL uses 5. The ImageNet-100 presets use batches of 64, as the authors
    do.
    """

    fixed_options = ("podnet_nme",)

    def __init__(self, setup: Setup, *, podnet_nme: bool = False) -> None:
        self.for_nme = podnet_nme
        super().__init__(setup)
        if setup.dataset.startswith("imagenet"):
            self.recipe = IMAGENET_RECIPE
        else:
            self.recipe = NME_RECIPE if podnet_nme else SOFTMAX_RECIPE

    def build_model(self, setup: Setup) -> ProxyClassifier:
        backbone = setup.make_backbone(projection_shortcuts=True, last_relu=False)
        if not isinstance(backbone, StagedBackbone):
            raise ValueError(
                "podnet distils the feature maps of a ResNet's stages, which this backbone does "
                "not show; use a built-in one, such as resnet32 or resnet18"
            )
        radius = 3.0 if self.for_nme else 1.0
        return ProxyClassifier(backbone, PROXIES, radius, learn_scale=not self.for_nme)

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher = Frozen(self.model)
        super().grow(task)

    def prepare(self, task: Task, images: TaskImages) -> None:
        if task.index:
            by_class = class_features(self.model.backbone, task, images)
            self.model.head.imprint(torch.stack([k_means(points, PROXIES) for points in by_class]))

    def stages(self, task: Task) -> list[Stage]:
        recipe = self.recipe
        options: dict[str, Any] = {"weight_decay": WEIGHT_DECAY, "gradient_limit": GRADIENT_LIMIT}
        schedule = CosineSGD(recipe.epochs, initial_rate=recipe.rate, **options)
        train = Stage("train", self.model, self.all_but_old_proxies, proxy_nca, schedule)
        if task.index == 0:
            return [train]
        constant = SteppedSGD(BALANCING_EPOCHS, initial_rate=recipe.balancing_rate, **options)
        balance = Stage(
            "balance",
            FixedBackbone(self.model),
            self.model.head.parameters,
            proxy_nca,  # the distillation does not depend on the proxies
            constant,
            pool="memory",
        )
        return [replace(train, loss=partial(self.loss, task)), balance]

    def loss(self, task: Task, outputs: MapOutputs, batch: Batch) -> Tensor:
        teacher = self.teacher(batch.images)
        flat = 1 - F.cosine_similarity(outputs.features, teacher.features)
        spatial = torch.stack(list(map(pooled_distance, outputs.maps, teacher.maps))).mean(dim=0)
        drift = self.recipe.flat_weight * flat + self.recipe.spatial_weight * spatial
        return proxy_nca(outputs, batch) + math.sqrt(task.seen_classes / task.new_classes) * drift

"""GDumb (Prabhu et al., 2020): a fresh network, trained on the memory alone."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._losses import cutmix, soft_targets
from tdmer.learners._schedule import ClippingSGD, Schedule, fused, scale_epochs
from tdmer.models import Frozen, GrowingLinear, Outputs

WARM_UP_RATE, PEAK_RATE, LOWEST_RATE = 0.005, 0.05, 0.0005
GRADIENT_NORM = 10.0


@dataclass(frozen=True)
class WarmRestarts:
    """One epoch of warm-up, then cosine cycles that double in length and end with the schedule."""

    epochs: int = 256

    def scaled(self, factor: float) -> Schedule:
        return replace(self, epochs=scale_epochs(self.epochs, factor))

    def learning_rate(self, epoch: int) -> float:
        if epoch == 0:
            return WARM_UP_RATE
        end = self.epochs
        while (start := end // 2) > epoch:
            end = start
        share = (1 + math.cos(math.pi * (epoch - start) / (end - start))) / 2
        return LOWEST_RATE + share * (PEAK_RATE - LOWEST_RATE)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        options = {"lr": WARM_UP_RATE, "momentum": 0.9, "weight_decay": 1e-6}
        return fused(ClippingSGD, parameters, limit=GRADIENT_NORM, by_norm=True, **options)


class GDumb(Learner):
    """Never trains on a task's images. It stores a random sample of them, and starts again.

    Each task takes 256 epochs of SGD with warm restarts, and half of the batches get CutMix.

    It has no trained network when it chooses exemplars, so it refuses `cim-cam` and `cim-learnt`.
    It also refuses `--freeze` without `--pretrained`.
    """

    uses_memory = True
    herds_exemplars = False
    default_batch_size = 16
    usual_settings = (("raw_fraction", 0.2),)  # or the network would never see a clean image

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.untrained = Frozen(self.model.backbone)

    @torch.no_grad()
    def finish(self, task: Task, images: TaskImages) -> None:
        self.model.backbone.load_state_dict(self.untrained.module.state_dict())
        head = GrowingLinear(self.model.head.weight.shape[1])
        head.grow(task.seen_classes)
        self.model.head.load_state_dict(head.state_dict())

    def stages(self, task: Task) -> list[Stage]:
        parameters, schedule = self.model.parameters, WarmRestarts()
        return [Stage("train", self.model, parameters, _entropy, schedule, "memory", mix=cutmix)]

    def loss(self, task: Task, outputs: Outputs, batch: Any) -> Tensor:
        return _entropy(outputs, batch)

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if config["freeze"] and not config["pretrained"]:
            return "gdumb starts each task from random weights, which freeze would keep; drop it"
        return super().objection(config)


def _entropy(outputs: Outputs, batch: Any) -> Tensor:
    logits = outputs.logits
    targets = soft_targets(batch, logits.shape[1], logits.dtype)
    return F.cross_entropy(logits, targets, reduction="none")

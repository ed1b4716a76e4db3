"""CIM's bilevel training of its masks (Luo et al., 2023). It is mixed into any learner."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from tdmer.learners._base import EpochEnd, Learner, Setup, Stage, Task
from tdmer.models import (
    LIKE_RELU,
    WithRationals,
    count_relus,
    frozen_parts_unfolded,
    soft_activation_maps,
    split_parameters,
)
from tdmer.ops import Batch

BATCH_SIZE = 16
PEAK_RATE, WEIGHT_DECAY = 0.01, 5e-4
INNER_RATE_SHARE = 0.1  # of the stage's learning rate
ENTROPY_WEIGHT, AREA_WEIGHT = 0.2, 0.1


class LearntMasks(Learner):
    """Learns the activations of the network that finds boxes. Training and scoring keep ReLU.

    A stored exemplar's box never changes. The coefficients take 40 bytes for each ReLU, outside the
    budget. `--side` changes the stored background, but the masks always train on one of half the
    resolution, which is also what the authors store.
    """

    rationals: Tensor  # (ReLUs, 10)
    rational_moments: Tensor  # Adam's two, each like `rationals`
    rational_steps: Tensor

    def __init__(self, setup: Setup, **options: Any) -> None:
        super().__init__(setup, **options)
        self._image_shape = setup.image_shape
        self.register_buffer("rationals", torch.empty(0, len(LIKE_RELU)))
        self.register_buffer("rational_moments", torch.empty(2, 0, len(LIKE_RELU)))
        self.register_buffer("rational_steps", torch.zeros(()))

    def grow(self, task: Task) -> None:
        """The ReLUs that a network gains get fresh rows, after the others."""
        super().grow(task)
        old = self.rationals
        count = count_relus(self.to(old.device).eval(), old.new_zeros(1, *self._image_shape))
        self.rationals = torch.cat([old, old.new_tensor(LIKE_RELU).expand(count, -1)])[:count]
        self.rational_moments = old.new_zeros(2, *self.rationals.shape)
        self.rational_steps.zero_()

    def box_network(self) -> nn.Module:
        return WithRationals(self, self.rationals)

    def stages(self, task: Task) -> list[Stage]:
        """The masks follow the first stage's network, and so not FOSTER's student."""
        stages = super().stages(task)
        return [
            replace(stage, after_epoch=partial(self._train_masks, task, stage))
            if stage.pool == "mixed" and stage.network is stages[0].network
            else stage
            for stage in stages
        ]

    def _train_masks(self, task: Task, stage: Stage, end: EpochEnd) -> None:
        if stage.after_epoch is not None:
            stage.after_epoch(end)
        rate = PEAK_RATE * (1 + math.cos(math.pi * end.epoch / end.epochs)) / 2
        updates = max(1, task.new_classes // 2)
        batches = end.sampler.pool(BATCH_SIZE, 2 * updates * BATCH_SIZE)
        for first, second in zip(batches, batches, strict=True):
            rationals = self.rationals.clone().requires_grad_()
            with torch.enable_grad(), frozen_parts_unfolded(self):
                terms = self._outer_terms(rationals, stage, first, second, end.rate)
                (gradient,) = torch.autograd.grad(sum(terms[1:], terms[0]), rationals)
            limit = math.sqrt(2) if task.index else 1.0
            self._adam_step(gradient * limit / gradient.norm().clamp(min=limit), rate)

    def _outer_terms(
        self, rationals: Tensor, stage: Stage, first: Batch, second: Batch, rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The CE after a trial step on masked images, the rational network's CE, and the area."""
        network, images = stage.network, first.images
        logits, masks = soft_activation_maps(WithRationals(self, rationals), images, first.labels)
        halved = F.interpolate(images, [(side + 1) // 2 for side in images.shape[2:]])
        coarse = F.interpolate(halved, images.shape[2:])
        masked = first._replace(images=masks * images + (1 - masks) * coarse)
        mixed = masked if stage.mix is None else stage.mix(masked)

        names = {parameter: name for name, parameter in network.named_parameters()}
        weights = split_parameters(network, stage.parameters(), images[:1]).backbone
        inner_loss = stage.loss(network(mixed.images), mixed).mean()
        gradients = torch.autograd.grad(inner_loss, weights, create_graph=True)
        stepped = {
            names[weight]: weight - INNER_RATE_SHARE * rate * gradient
            for weight, gradient in zip(weights, gradients, strict=True)
        }
        later_logits = functional_call(network, stepped, second.images).logits
        return (
            F.cross_entropy(later_logits, second.labels),
            ENTROPY_WEIGHT * F.cross_entropy(logits, first.labels),
            AREA_WEIGHT * masks.square().mean(),
        )

    def _adam_step(self, gradient: Tensor, rate: float) -> None:
        """Adam, with its state in buffers so that a checkpoint holds it."""
        gradient = gradient.nan_to_num(0) + WEIGHT_DECAY * self.rationals
        steps, (mean, square) = self.rational_steps.add_(1), self.rational_moments
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient.square(), 0.001)
        spread = (square / (1 - 0.999**steps)).sqrt() + 1e-8
        self.rationals.sub_(rate * mean / (1 - 0.9**steps) / spread)

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if config["freeze"]:
            return "cim-learnt learns from trial steps of the backbone; drop freeze, or use cim-cam"
        if not any(isinstance(module, nn.ReLU) for module in self.modules()):
            return f"cim-learnt replaces ReLUs, but {config['backbone']} has none; use cim-cam"
        return super().objection(config)

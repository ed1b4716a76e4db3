"""Mnemonics (Liu et al., 2020), as its authors released it. It is mixed into any learner."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, optim

from tdmer.learners._base import Learner, RawExemplars, Sampler, Setup, Task
from tdmer.ops import KIND_RAW, Batch

BATCH_SIZE = 128
USUAL_CHANGE = 1.0  # of a pixel, in grey levels, if no rate is given


class Mnemonics(Learner):
    """Tunes the pixels of the new raw exemplars, so that their mean features classify well.

    Coded exemplars are never tuned, because a codec would erase such small changes, so a
    `--raw-fraction` of 0 is refused. The measurement `mean_pixel_change` is in grey levels.
    """

    usual_settings = (("raw_fraction", 0.2),)
    mean_pixel_change: Tensor

    def __init__(
        self,
        setup: Setup,
        *,
        mnemonics_rate: float | None = None,
        mnemonics_epochs: int = 1,
        **options: Any,
    ) -> None:
        if not (0 <= (mnemonics_rate or 0) < math.inf and mnemonics_epochs >= 1):
            raise ValueError("mnemonics_rate must be at least 0, and mnemonics_epochs at least 1")
        super().__init__(setup, **options)
        self._pixel_rate, self._pixel_epochs = mnemonics_rate, mnemonics_epochs
        self.register_buffer("mean_pixel_change", torch.zeros(()))

    def revise_exemplars(self, task: Task, raw: RawExemplars, sampler: Sampler) -> Tensor:
        if not len(raw.pixels):
            self.mean_pixel_change.zero_()
            return raw.pixels
        images = raw.pixels * raw.scale + raw.bias
        start = images.clone()
        constants = self._sums_of_other_exemplars(task, sampler)
        rate, decay = (1.0, 0.0) if self._pixel_rate is None else (self._pixel_rate, 5e-4)
        optimizer = optim.SGD([images], rate, momentum=0.9, weight_decay=decay)
        for _ in range(self._pixel_epochs):
            for queries in sampler.pool(BATCH_SIZE):
                images.grad = self._pixel_gradient(images, raw.labels, constants, queries)
                optimizer.step()
        change = (images - start) / raw.scale
        if self._pixel_rate is None:  # the gradient's size depends on the network and the data
            change *= USUAL_CHANGE / change.abs().mean().clamp_min(1e-12)
        pixels = (raw.pixels + change).round().clamp(0, 255)
        self.mean_pixel_change.copy_((pixels - raw.pixels).abs().mean())
        return pixels.byte()

    def task_measurements(self) -> dict[str, float]:
        return super().task_measurements() | {"mean_pixel_change": float(self.mean_pixel_change)}

    def _sums_of_other_exemplars(self, task: Task, sampler: Sampler) -> Tensor:
        """Each class's sum of features, over the exemplars that are old or compressed."""
        sums = []
        for batch in sampler.exemplars(BATCH_SIZE):
            is_constant = (batch.labels < task.old_classes) | (batch.kinds != KIND_RAW)
            features = self(batch.images).features * is_constant[:, None]
            sums.append(_sum_by_class(features, batch.labels, task.seen_classes))
        return torch.stack(sums).sum(0)

    def _pixel_gradient(
        self, images: Tensor, labels: Tensor, constants: Tensor, queries: Batch
    ) -> Tensor:
        """Of the queries' CE. It goes back through a few images at a time, to save memory."""
        parts = images.split(BATCH_SIZE)
        features = torch.cat([self(part).features for part in parts]).requires_grad_()
        directions = F.normalize(self(queries.images).features)
        with torch.enable_grad():
            prototypes = F.normalize(constants + _sum_by_class(features, labels, len(constants)))
            loss = F.cross_entropy(directions @ prototypes.T, queries.labels)
            (by_feature,) = torch.autograd.grad(loss, features)
            gradients: list[Tensor] = []
            for part, weights in zip(parts, by_feature.split(BATCH_SIZE), strict=True):
                leaf = part.detach().requires_grad_()
                gradients += torch.autograd.grad(self(leaf).features, leaf, weights)
        return torch.cat(gradients)

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if config["codec"] != "raw" and config["raw_fraction"] == 0:
            return "mnemonics tunes raw exemplars, but raw_fraction is 0; give --raw-fraction 0.2"
        if not self.herds_exemplars:
            return (
                f"mnemonics needs a trained network, which {config['learner']} lacks when it "
                "chooses exemplars"
            )
        return super().objection(config)


def _sum_by_class(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    return F.one_hot(labels, classes).T.to(features) @ features

"""Schedules whose optimisers go beyond plain SGD: clipping, AdamW and sharpness-aware steps."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn, optim

from tdmer.learners._schedule import Schedule, SteppedSGD, fused, scale_epochs


def _parameters(optimizer: optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ClippingSGD(optim.SGD):
    """SGD that first clips the gradient to `limit`: each entry, or with `by_norm` its length."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        limit: float,
        by_norm: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(parameters, **options)
        self.limit, self.by_norm = limit, by_norm

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure()
        if self.by_norm:
            gradients = [x.grad for x in _parameters(self) if x.grad is not None]
            length = nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, self.limit / length.clamp(min=self.limit))
        else:
            nn.utils.clip_grad_value_(_parameters(self), self.limit)
        super().step()
        return loss


class SharpnessAwareAdamW(optim.AdamW):
    """Adaptive SAM (Kwon et al., 2021): steps from w with the gradient at w + ρ·w²g/‖wg‖."""

    def __init__(self, parameters: Iterable[nn.Parameter], radius: float, **options: Any) -> None:
        super().__init__(parameters, **options)
        self.radius = radius

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure()
        weights = _parameters(self)
        starts = [weight.clone() for weight in weights]
        ascents = [weight * weight.grad for weight in weights]  # type: ignore[operator]
        factor = self.radius / (nn.utils.get_total_norm(ascents) + 1e-12)
        for weight, ascent in zip(weights, ascents, strict=True):
            weight.addcmul_(weight, ascent.mul_(factor))
        with torch.enable_grad():
            closure()
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        super().step()
        return loss


@dataclass(frozen=True)
class Clipped:
    """An SGD schedule whose gradient entries are clipped to ±`limit`."""

    schedule: SteppedSGD
    limit: float

    @property
    def epochs(self) -> int:
        return self.schedule.epochs

    def scaled(self, factor: float) -> Schedule:
        return replace(self, schedule=self.schedule.scaled(factor))

    def learning_rate(self, epoch: int) -> float:
        return self.schedule.learning_rate(epoch)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        return fused(ClippingSGD, parameters, limit=self.limit, **self.schedule.options())


@dataclass(frozen=True)
class CosineAdamW:
    """The rate follows half a cosine from peak to final; a linear warm-up replaces its start."""

    epochs: int
    peak_rate: float
    final_rate: float
    weight_decay: float
    warmup_epochs: int = 0
    warmup_rate: float = 1e-6
    sharpness_radius: float = 0.0  # adaptive SAM's ρ; 0 is plain AdamW

    def scaled(self, factor: float) -> Schedule:
        # The warm-up may vanish: a short run cannot spare an epoch at almost no rate.
        warmup_epochs = round(self.warmup_epochs * factor)
        return replace(self, epochs=scale_epochs(self.epochs, factor), warmup_epochs=warmup_epochs)

    def learning_rate(self, epoch: int) -> float:
        if epoch < self.warmup_epochs:
            start, share = self.warmup_rate, epoch / self.warmup_epochs
        else:
            start, share = self.final_rate, (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return start + share * (self.peak_rate - start)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        options: dict[str, Any] = {"lr": self.peak_rate, "weight_decay": self.weight_decay}
        if self.sharpness_radius:
            return fused(SharpnessAwareAdamW, parameters, radius=self.sharpness_radius, **options)
        return fused(optim.AdamW, parameters, **options)

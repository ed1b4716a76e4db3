"""Optimisers and learning-rate schedules."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn, optim


class Schedule(Protocol):
    """How long and with what a stage trains. It has no state: the rate depends on the epoch.

    It has a number of `epochs`, a `learning_rate(epoch)` and an `optimizer(parameters)`.
    `scaled(factor)` returns a longer or shorter copy.
    """

    @property
    def epochs(self) -> int: ...

    def scaled(self, factor: float) -> "Schedule": ...

    def learning_rate(self, epoch: int) -> float: ...

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        """The loop calls its `step` with a closure that computes the gradients afresh."""


def fused(
    make: Callable[..., optim.Optimizer], parameters: Iterable[nn.Parameter], **options: Any
) -> optim.Optimizer:
    """An optimiser that updates all parameters in one pass, on the devices that have such."""
    listed = list(parameters)
    return make(listed, fused=all(x.is_cpu or x.is_cuda for x in listed), **options)


def scale_epochs(epochs: int, factor: float) -> int:
    return max(1, round(epochs * factor))


@dataclass(frozen=True)
class SteppedSGD:
    """SGD with momentum, whose rate drops tenfold once each milestone's epochs are done.

    With a `gradient_limit`, each entry of the gradient is first clipped to that magnitude.
    """

    epochs: int
    weight_decay: float
    milestones: tuple[int, ...] = ()
    initial_rate: float = 0.1
    momentum: float = 0.9
    gradient_limit: float | None = field(default=None, kw_only=True)

    def scaled(self, factor: float) -> "SteppedSGD":
        milestones = tuple(scale_epochs(milestone, factor) for milestone in self.milestones)
        return replace(self, epochs=scale_epochs(self.epochs, factor), milestones=milestones)

    def learning_rate(self, epoch: int) -> float:
        return self.initial_rate * 0.1 ** sum(epoch >= milestone for milestone in self.milestones)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        if self.gradient_limit is not None:
            return fused(ClippingSGD, parameters, limit=self.gradient_limit, **self.options())
        return fused(optim.SGD, parameters, **self.options())

    def options(self) -> dict[str, float]:
        return {
            "lr": self.initial_rate,
            "momentum": self.momentum,
            "weight_decay": self.weight_decay,
        }


@dataclass(frozen=True)
class CosineSGD(SteppedSGD):
    """The rate follows half a cosine, and would reach 0 in the epoch after the last."""

    def learning_rate(self, epoch: int) -> float:
        return self.initial_rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2


# Beyond plain SGD: clipping, AdamW and sharpness-aware steps.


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


# Any schedule, with another learning rate, weight decay, optimiser or length.


class Choice(NamedTuple):
    """An optimiser that can replace a learner's own."""

    kind: type[optim.Optimizer]
    usual_rate: float
    options: dict[str, Any]
    variant: type[optim.Optimizer]  # a learner that uses this keeps it


OPTIMIZERS = {
    "sgd": Choice(optim.SGD, 0.1, {"momentum": 0.9, "weight_decay": 5e-4}, ClippingSGD),
    "adamw": Choice(optim.AdamW, 1e-3, {"weight_decay": 0.01}, SharpnessAwareAdamW),
}


def uses_optimizer(schedule: Schedule, name: str) -> bool:
    """Other subclasses do not count: Muon derives from AdamW, but is another optimiser."""
    own = schedule.optimizer([nn.Parameter(torch.zeros(1, 1))])
    return type(own) in (OPTIMIZERS[name].kind, OPTIMIZERS[name].variant)


@dataclass(frozen=True)
class Overridden:
    """Multiplies a schedule's learning rates. Each other field replaces its own, unless None."""

    schedule: Schedule
    rate_factor: float = 1.0
    weight_decay: float | None = None
    optimizer_name: str | None = None
    fixed_rate: float | None = None
    fixed_epochs: int | None = None

    @property
    def epochs(self) -> int:
        return self.schedule.epochs if self.fixed_epochs is None else self.fixed_epochs

    def scaled(self, factor: float) -> Schedule:
        return replace(self, schedule=self.schedule.scaled(factor))

    def learning_rate(self, epoch: int) -> float:
        if self.fixed_rate is not None:
            return self.fixed_rate
        return self.rate_factor * self.schedule.learning_rate(epoch)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        if self.optimizer_name is None:
            optimizer = self.schedule.optimizer(parameters)
        else:
            kind, rate, options, _ = OPTIMIZERS[self.optimizer_name]
            optimizer = fused(kind, parameters, lr=rate, **options)
        if self.weight_decay is not None:
            groups = optimizer.param_groups  # of which some may be spared on purpose
            for group in [x for x in groups if x.get("weight_decay")] or groups:
                group["weight_decay"] = self.weight_decay
        return optimizer

"""Any schedule, with another learning rate, weight decay or optimiser."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn, optim

from tdmer.learners._optimizers import ClippingSGD, SharpnessAwareAdamW
from tdmer.learners._schedule import Schedule, fused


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
    """Multiplies a schedule's learning rates. None keeps its weight decay or its optimiser."""

    schedule: Schedule
    rate_factor: float
    weight_decay: float | None
    optimizer_name: str | None

    @property
    def epochs(self) -> int:
        return self.schedule.epochs

    def scaled(self, factor: float) -> Schedule:
        return replace(self, schedule=self.schedule.scaled(factor))

    def learning_rate(self, epoch: int) -> float:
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

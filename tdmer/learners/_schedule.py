"""Optimisers and learning-rate schedules."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from torch import nn, optim


class Schedule(Protocol):
    """How long and with what a stage trains. It has no state: the rate depends on the epoch."""

    @property
    def epochs(self) -> int: ...

    def scaled(self, factor: float) -> "Schedule": ...

    def learning_rate(self, epoch: int) -> float: ...

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer: ...


@dataclass(frozen=True)
class SteppedSGD:
    """SGD with momentum, whose rate drops tenfold once each milestone's epochs are done."""

    epochs: int
    milestones: tuple[int, ...]
    weight_decay: float
    initial_rate: float = 0.1
    momentum: float = 0.9

    def scaled(self, factor: float) -> "SteppedSGD":
        def scale(epochs: int) -> int:
            return max(1, round(epochs * factor))

        milestones = tuple(scale(milestone) for milestone in self.milestones)
        return replace(self, epochs=scale(self.epochs), milestones=milestones)

    def learning_rate(self, epoch: int) -> float:
        return self.initial_rate * 0.1 ** sum(epoch >= milestone for milestone in self.milestones)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        return optim.SGD(
            parameters, self.initial_rate, momentum=self.momentum, weight_decay=self.weight_decay
        )

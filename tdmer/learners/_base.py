"""What a learner is told, and what it declares to the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._schedule import Schedule, SteppedSGD
from tdmer.models._classifier import Classifier, Outputs

FIRST_TASK_SCHEDULE = SteppedSGD(epochs=200, milestones=(60, 120, 170), weight_decay=5e-4)


@dataclass(frozen=True)
class Task:
    """One step of the sequence. Labels count from 0 in the order in which classes arrive."""

    index: int
    old_classes: int
    class_sizes: tuple[int, ...]  # training images of each new class
    exemplars: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # label: (raw, coded)

    @property
    def new_classes(self) -> int:
        return len(self.class_sizes)

    @property
    def seen_classes(self) -> int:
        return self.old_classes + self.new_classes

    @property
    def labels(self) -> range:
        """The labels of the new classes."""
        return range(self.old_classes, self.seen_classes)


class Batch(Protocol):
    @property
    def images(self) -> Tensor: ...

    @property
    def labels(self) -> Tensor: ...

    @property
    def kinds(self) -> Tensor:
        """0 for a new image, 1 for a raw exemplar, 2 for a coded one."""


@dataclass(frozen=True)
class Stage:
    """One spell of training with one optimiser.

    The loop calls `network` on a batch and gives the outputs to `loss`, which returns one value
    per image; the loop weights and averages them. `parameters` is called as the stage starts.

    The "mixed" pool is the task's images with the old classes' exemplars. The "memory" pool is
    the exemplars alone, the new classes' included, so those stages run last.
    """

    name: str
    network: nn.Module
    parameters: Callable[[], Iterable[nn.Parameter]]
    loss: Callable[[Any, Batch], Tensor]
    schedule: Schedule
    pool: Literal["mixed", "memory"] = "mixed"


class Learner(nn.Module, ABC):
    """A model and the way it learns. By default each task is one stage over all parameters.

    All state lives in the module, and only `grow` changes its shape. Calling `grow` for tasks
    0 to t on a fresh learner therefore gives one that can load the state dict of task t.
    """

    uses_memory: ClassVar[bool]
    first_schedule: ClassVar[Schedule] = FIRST_TASK_SCHEDULE
    later_schedule: ClassVar[Schedule]

    def __init__(self, make_backbone: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = Classifier(make_backbone())

    def forward(self, images: Tensor) -> Outputs:
        """The features and logits by which the learner is scored and exemplars are herded."""
        return self.model(images)

    def grow(self, task: Task) -> None:
        """Make room for the task's classes."""
        self.model.head.grow(task.new_classes)

    def stages(self, task: Task) -> list[Stage]:
        """The task's stages. Changes nothing: it is also called in advance, to plan the run."""
        schedule = self.later_schedule if task.index else self.first_schedule

        def loss(outputs: Outputs, batch: Batch) -> Tensor:
            if task.index == 0:
                return F.cross_entropy(outputs.logits, batch.labels, reduction="none")
            return self.loss(task, outputs, batch)

        return [Stage("train", self.model, self.model.parameters, loss, schedule)]

    @abstractmethod
    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        """Each image's loss, from the second task on."""

    def finish(self, task: Task) -> None:
        """Called after the stages on the mixed pool, before exemplars are chosen."""

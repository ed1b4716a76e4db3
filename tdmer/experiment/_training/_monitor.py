"""How a run reports its progress."""

from tdmer.experiment._store import Position, TaskResult
from tdmer.learners import Stage, Task


class Monitor:
    """Receives a run's events and ignores them. A subclass overrides the events that it shows."""

    def run_resumed(self, finished_tasks: int, position: Position | None) -> None:
        """A checkpoint has been loaded; `position` is None if it was saved between tasks."""

    def work_planned(self, images: int) -> None:
        """The work left equals about this many training images. Called before each task."""

    def epoch_started(self, task: Task, stage: Stage, epoch: int, epochs: int) -> None:
        """`epoch` counts from 0."""

    def step_finished(self, images: int) -> None:
        """A step on this many images has been queued on the device."""

    def passes_finished(self, images: int) -> None:
        """Herding or scoring has done as much work as this many training images."""

    def epoch_finished(self, loss: float) -> None:
        """`loss` is the mean over the epoch's images."""

    def task_finished(self, task: Task, result: TaskResult) -> None:
        """The task has been learnt and scored."""

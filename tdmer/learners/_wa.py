"""WA (Zhao et al., 2020): iCaRL with weight aligning."""

from tdmer.learners._aligning import align_weights
from tdmer.learners._base import Task, TaskImages
from tdmer.learners._icarl import ICaRL


class WA(ICaRL):
    """Trains exactly as iCaRL does, then rescales the new classes' rows of the head."""

    def finish(self, task: Task, images: TaskImages) -> None:
        align_weights(self.model.head, task.old_classes)

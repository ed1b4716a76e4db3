"""ER-ACE: experience replay with an asymmetric cross-entropy (Caccia et al., 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Setup, Task
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Outputs
from tdmer.ops import Batch


class ERACE(Learner):
    """A new image competes only with its batch's new images, and with classes still to come.

    The head has an output for every class of the run from the start.
    """

    uses_memory = True
    default_batch_size = 64
    first_schedule = later_schedule = SteppedSGD(
        epochs=50, milestones=(35, 45), weight_decay=0, initial_rate=0.03, momentum=0
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._planned_classes, self._seen_classes = setup.classes, 0

    def grow(self, task: Task) -> None:
        self._seen_classes = task.seen_classes
        outputs = max(self._planned_classes, task.seen_classes)
        self.model.head.grow(outputs - len(self.model.head.bias))

    def forward(self, images: Tensor) -> Outputs:
        features, logits = self.model(images)
        return Outputs(features, logits[:, : self._seen_classes])

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        """The batch's mean is the masked mean over new images plus the mean over replayed ones.

        A reservoir would hold the new classes too, and only replay sets them against the old ones.
        So the first new images are also replayed, as many for a class as an old class has here.
        """
        logits, is_new = outputs.logits, batch.kinds == 0
        classes = torch.arange(logits.shape[1], device=logits.device)
        is_present = ((batch.labels[:, None] == classes) & is_new[:, None]).any(0)
        masked = logits.masked_fill(
            ~is_present & (classes < task.seen_classes) & is_new[:, None], -torch.inf
        )
        places, exemplars = is_new.cumsum(0) - 1, (~is_new).sum()
        is_replayed = ~is_new | (places * task.old_classes < exemplars * task.new_classes)
        return _mean_over(is_new, masked, batch) + _mean_over(is_replayed, logits, batch)


def _mean_over(rows: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """Each image's CE, weighted so that the batch's mean is the mean over the marked rows."""
    weights = rows * (len(rows) / rows.sum().clamp(min=1))
    return F.cross_entropy(logits, batch.labels, reduction="none") * weights

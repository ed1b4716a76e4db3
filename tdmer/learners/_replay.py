"""Plain replay: new images and exemplars in one pool."""

import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Task
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Outputs
from tdmer.ops import Batch


class Replay(Learner):
    """Cross-entropy over all classes seen."""

    uses_memory = True
    later_schedule = SteppedSGD(epochs=70, milestones=(30, 50), weight_decay=2e-4)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return F.cross_entropy(outputs.logits, batch.labels, reduction="none")

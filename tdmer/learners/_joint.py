"""Joint training: the upper bound, which keeps every image."""

import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import FIRST_TASK_SCHEDULE, Learner, Task
from tdmer.models import Outputs
from tdmer.ops import Batch


class Joint(Learner):
    """Cross-entropy on all training images of all classes seen, from the previous weights."""

    uses_memory = False
    keeps_all_data = True
    later_schedule = FIRST_TASK_SCHEDULE

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return F.cross_entropy(outputs.logits, batch.labels, reduction="none")

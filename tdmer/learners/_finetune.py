"""Fine-tuning: the lower bound, which does nothing against forgetting."""

from torch import Tensor

from tdmer.learners._base import Learner, Task
from tdmer.learners._losses import new_class_entropy
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Outputs
from tdmer.ops import Batch


class Finetune(Learner):
    """Cross-entropy over the new classes' logits alone."""

    uses_memory = False
    _fewest_new_classes = 2
    later_schedule = SteppedSGD(epochs=80, milestones=(40, 70), weight_decay=2e-4)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return new_class_entropy(outputs.logits, batch.labels, task.old_classes)

"""Learning without Forgetting (Li and Hoiem, 2017)."""

from torch import Tensor

from tdmer.learners._base import Learner, Task
from tdmer.learners._losses import distillation, new_class_entropy
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Frozen, Outputs
from tdmer.ops import Batch

DISTILLATION_WEIGHT = 3.0


class LwF(Learner):
    """Fine-tuning, plus distillation of the previous model's logits on the new images."""

    uses_memory = False
    _fewest_new_classes = 2
    first_schedule = SteppedSGD(epochs=200, milestones=(60, 120, 160), weight_decay=5e-4)
    later_schedule = SteppedSGD(epochs=250, milestones=(60, 120, 180, 220), weight_decay=2e-4)

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher = Frozen(self.model)
        super().grow(task)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        old = task.old_classes
        classification = new_class_entropy(outputs.logits, batch.labels, old)
        distilled = distillation(outputs.logits[:, :old], self.teacher(batch.images).logits)
        return classification + DISTILLATION_WEIGHT * distilled

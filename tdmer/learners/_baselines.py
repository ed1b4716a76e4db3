"""The baselines: fine-tuning, joint training, plain replay, LwF, iCaRL and WA."""

import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import FIRST_TASK_SCHEDULE, Learner, Task, TaskImages
from tdmer.learners._losses import distillation, new_class_entropy
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Frozen, Outputs, align_weights
from tdmer.ops import Batch

# Fine-tuning: the lower bound, which does nothing against forgetting.


class Finetune(Learner):
    """Cross-entropy over the new classes' logits alone.

    In an online run all classes count as new, so the loss covers all outputs.
    """

    uses_memory = False
    fewest_new_classes = 2
    later_schedule = SteppedSGD(epochs=80, milestones=(40, 70), weight_decay=2e-4)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return new_class_entropy(outputs.logits, batch.labels, task.old_classes)


# Joint training: the upper bound, which keeps every image.


class Joint(Learner):
    """Cross-entropy on all training images of all classes seen, from the previous weights."""

    uses_memory = False
    keeps_all_data = True
    later_schedule = FIRST_TASK_SCHEDULE

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return F.cross_entropy(outputs.logits, batch.labels, reduction="none")


# Plain replay: new images and exemplars in one pool.


class Replay(Learner):
    """Cross-entropy over all classes seen."""

    uses_memory = True
    later_schedule = SteppedSGD(epochs=70, milestones=(30, 50), weight_decay=2e-4)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        return F.cross_entropy(outputs.logits, batch.labels, reduction="none")


# Learning without Forgetting (Li and Hoiem, 2017).


DISTILLATION_WEIGHT = 3.0


class LwF(Learner):
    """Fine-tuning, plus distillation of the previous model's logits on the new images.

    The loss is cross-entropy over the new classes, plus 3 times `distillation` over the old ones.
    """

    uses_memory = False
    fewest_new_classes = 2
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


# iCaRL (Rebuffi et al., 2017), in the softmax form that PyCIL and the TDMER paper use.


class ICaRL(Learner):
    """Replay, plus distillation of the previous model's logits on every image.

    The loss is cross-entropy plus `distillation` over the old classes.
    """

    uses_memory = True
    later_schedule = SteppedSGD(epochs=170, milestones=(80, 120), weight_decay=2e-4)

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher = Frozen(self.model)
        super().grow(task)

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        classification = F.cross_entropy(outputs.logits, batch.labels, reduction="none")
        old_logits = outputs.logits[:, : task.old_classes]
        return classification + distillation(old_logits, self.teacher(batch.images).logits)


# WA (Zhao et al., 2020): iCaRL with weight aligning.


class WA(ICaRL):
    """Trains exactly as iCaRL does, then rescales the new classes' rows of the head.

    The new rows get the old rows' mean norm, before herding and scoring. Biases are unchanged.
    """

    def finish(self, task: Task, images: TaskImages) -> None:
        align_weights(self.model.head, task.old_classes)

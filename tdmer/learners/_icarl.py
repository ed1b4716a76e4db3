"""iCaRL (Rebuffi et al., 2017), in the softmax form that PyCIL and the TDMER paper use."""

import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Task
from tdmer.learners._losses import distillation
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Frozen, Outputs
from tdmer.ops import Batch


class ICaRL(Learner):
    """Replay, plus distillation of the previous model's logits on every image."""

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

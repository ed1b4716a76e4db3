"""DER++ and ER-ACE: experience replay under a head that has all its outputs from the start."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.learners._base import Learner, Setup, Stage, Task
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import Outputs
from tdmer.ops import Batch


class WithAllOutputs(Learner):
    """Its head has an output for every class of the run. Only those of the classes seen score."""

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


# DER++: Dark Experience Replay (Buzzega et al., 2020). It is unrelated to the learner `der`.


class DERPlusPlus(WithAllOutputs):
    """Replays each exemplar's label, and also the logits that it had when it was stored.

    `alpha` weighs the squared error of those logits, and `beta` the exemplars' cross-entropy. The
    head has an output for every class of the run from the start.

    Each of the loss's three terms is a mean over its own images. Stored logits never change.

    Training uses all outputs, and scoring only those of the classes seen. Classes that `--from`
    adds get outputs, but the stored logits keep their length. Unlike in the paper, the first task
    has no replay. An online run stores the logits that an image has after its step.
    """

    def __init__(self, setup: Setup, *, alpha: float = 0.1, beta: float = 0.5) -> None:
        if min(alpha, beta) < 0:
            raise ValueError("alpha and beta must be at least 0")
        super().__init__(setup)
        self._alpha, self._beta = alpha, beta

    def exemplar_extras(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"logits": self.model.head(outputs.features)[:, : self._planned_classes].half()}

    def stages(self, task: Task) -> list[Stage]:
        schedule = self.later_schedule if task.index else self.first_schedule
        return [
            Stage("train", self.model, self.model.parameters, partial(self.loss, task), schedule)
        ]

    def online_stage(self, task: Task) -> Stage:
        return super().online_stage(task)

    def loss(self, task: Task, outputs: Outputs, batch: Any) -> Tensor:
        """The mean over the batch is the mean over its new images plus that over its exemplars."""
        entropy = F.cross_entropy(outputs.logits, batch.labels, reduction="none")
        error = (outputs.logits[:, : self._planned_classes] - batch.logits).square().mean(1)
        replayed = (batch.kinds != 0).to(entropy.dtype)
        new, old = (len(x) * x / x.sum().clamp(min=1) for x in (1 - replayed, replayed))
        return new * entropy + old * (self._alpha * error + self._beta * entropy)


# ER-ACE: experience replay with an asymmetric cross-entropy (Caccia et al., 2022).


class ERACE(WithAllOutputs):
    """A new image competes only with its batch's new images, and with classes still to come.

    The head has an output for every class of the run from the start.

    The loss is that masked cross-entropy of the new images, plus the cross-entropy of the replayed
    images, each as a mean over its own images.
    """

    def loss(self, task: Task, outputs: Outputs, batch: Batch) -> Tensor:
        """The batch's mean is the masked mean over new images plus the mean over replayed ones.

        A reservoir would hold the new classes too, and only replay sets them against the old ones.
        So the first new images are also replayed, as many for a class as an old class has here.
        """
        logits, is_new = outputs.logits, batch.kinds == 0
        is_seen = torch.arange(logits.shape[1], device=logits.device) < task.seen_classes
        places, exemplars = is_new.cumsum(0) - 1, (~is_new).sum()
        is_replayed = ~is_new | (places * task.old_classes < exemplars * task.new_classes)
        return _among_present(is_seen, logits, batch) + _mean_over(is_replayed, logits, batch)

    def online_stage(self, task: Task) -> Stage:
        return Stage("stream", self.model, self.model.parameters, _online_loss, self.later_schedule)


def _online_loss(outputs: Outputs, batch: Any) -> Tensor:
    replayed = _mean_over(batch.kinds != 0, outputs.logits, batch)
    return _among_present(batch.class_shares > 0, outputs.logits, batch) + replayed


def _among_present(is_seen: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """The new images' loss, without the seen classes that none of them belongs to."""
    is_new, classes = batch.kinds == 0, torch.arange(logits.shape[1], device=logits.device)
    is_present = ((batch.labels[:, None] == classes) & is_new[:, None]).any(0)
    masked = logits.masked_fill(~is_present & is_seen & is_new[:, None], -torch.inf)
    return _mean_over(is_new, masked, batch)


def _mean_over(rows: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """Each image's CE, weighted so that the batch's mean is the mean over the marked rows."""
    weights = rows * (len(rows) / rows.sum().clamp(min=1))
    return F.cross_entropy(logits, batch.labels, reduction="none") * weights

"""FOSTER (Wang et al., 2022), in the form that PyCIL and the TDMER paper use."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._losses import distillation
from tdmer.learners._schedule import CosineSGD
from tdmer.models import ExpandedOutputs, ExpandingClassifier, Frozen, Outputs
from tdmer.ops import Batch

BOOSTING_BETA = 0.96
COMPRESSION_BETA = 0.97
COMPRESSION_SCHEDULE = CosineSGD(epochs=130, weight_decay=0.0)


def class_weights(counts: Sequence[int], beta: float) -> Tensor:
    """The inverse of each class's effective number of images (Cui et al., 2019), with mean 1.

    A class without images counts as having one, since its weight would be infinite.
    """
    weights = 1 / (1 - beta ** torch.tensor(counts, dtype=torch.float64).clamp(min=1))
    return weights / weights.mean()


class FOSTER(Learner):
    """Boosts the model with a second backbone, then distils the pair back into one.

    `model` is the one-backbone student, from which the next task starts. Scoring and herding use
    the boosted pair. With `nominal_counts`, the class weights count the exemplars that a raw
    memory would hold instead of the real ones.

    A class with n images has a weight w ∝ (1 − β) / (1 − βⁿ). Boosting takes 170 epochs with β =
    0.96, on the cross-entropy of logits / w, an auxiliary cross-entropy and `distillation`. The
    student takes 130 epochs with β = 0.97, on weighted `distillation` alone.

    As in PyCIL, scoring does not divide the logits by w. The student's accuracy, which PyCIL only
    logs, is reported as `student`.
    """

    uses_memory = True
    first_schedule = CosineSGD(epochs=200, weight_decay=5e-4)
    later_schedule = CosineSGD(epochs=170, weight_decay=5e-4)
    boosting_weights: Tensor
    compression_weights: Tensor

    def __init__(self, setup: Setup, *, nominal_counts: bool = False) -> None:
        super().__init__(setup)
        self.nominal_counts = nominal_counts
        self.boosted: ExpandingClassifier | None = None  # from the second task on

    def _scored_network(self) -> nn.Module:
        return self.model if self.boosted is None else self.boosted

    def forward(self, images: Tensor) -> Outputs:
        outputs = self._scored_network()(images)
        return Outputs(outputs.features, outputs.logits)

    def other_networks(self) -> dict[str, nn.Module]:
        return {"student": self.model}

    def parameter_count(self) -> int:
        if self.boosted is None:
            return super().parameter_count()
        return self.boosted.inference_parameter_count()

    def grow(self, task: Task) -> None:
        if task.index:
            backbone, head = self.model.backbone, self.model.head
            self.old_head = Frozen(head)
            self.boosted = ExpandingClassifier(copy.deepcopy(backbone), backbone.feature_size)
            self.boosted.head = copy.deepcopy(head)
            self.boosted.expand(task.new_classes, auxiliary_outputs=task.seen_classes)
            self.register_buffer("boosting_weights", head.weight.new_ones(task.seen_classes))
            self.register_buffer("compression_weights", head.weight.new_ones(task.seen_classes))
        super().grow(task)

    def prepare(self, task: Task, images: TaskImages) -> None:
        if task.index:
            old_counts = [
                task.revisited.get(label, 0)
                + (
                    task.nominal_exemplars
                    if self.nominal_counts
                    else sum(task.exemplars.get(label, ()))
                )
                for label in range(task.old_classes)
            ]
            counts = [*old_counts, *task.class_sizes]
            self.boosting_weights.copy_(class_weights(counts, BOOSTING_BETA))
            self.compression_weights.copy_(class_weights(counts, COMPRESSION_BETA))

    def stages(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return super().stages(task)
        boosted, student = self._scored_network(), self.model
        boosted_parameters = (
            student.parameters if self.boosted is None else self.boosted.plastic_parameters
        )
        boosting_loss = partial(self.loss, task)
        return [
            Stage("boost", boosted, boosted_parameters, boosting_loss, self.later_schedule),
            Stage(
                "compress", student, student.parameters, self.compression_loss, COMPRESSION_SCHEDULE
            ),
        ]

    def loss(self, task: Task, outputs: ExpandedOutputs, batch: Batch) -> Tensor:
        """Of the boosting stage."""
        assert outputs.auxiliary_logits is not None
        adjusted = outputs.logits / self.boosting_weights
        old_features, _ = outputs.features.detach().chunk(2, dim=1)
        return (
            F.cross_entropy(adjusted, batch.labels, reduction="none")
            + F.cross_entropy(outputs.auxiliary_logits, batch.labels, reduction="none")
            + distillation(outputs.logits[:, : task.old_classes], self.old_head(old_features))
        )

    def compression_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        with torch.no_grad():
            teacher_logits = self(batch.images).logits
        return distillation(outputs.logits, teacher_logits, class_weights=self.compression_weights)

"""DER (Yan et al., 2021), without masks or pruning, as in PyCIL and the TDMER paper, and MEMO."""

from dataclasses import replace
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._base import Learner, Setup, Stage, Task, TaskImages
from tdmer.learners._losses import auxiliary_entropy
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import (
    ExpandedOutputs,
    ExpandingClassifier,
    Outputs,
    StagedBackbone,
    align_weights,
)
from tdmer.ops import Batch

# DER (Yan et al., 2021), without masks or pruning, as PyCIL and the TDMER paper use it.


class DER(Learner):
    """One more backbone for each task, which an auxiliary head pushes to learn the new classes.

    Older backbones are frozen, with their BatchNorm statistics. The head reads all backbones, and
    gets weight aligning. The auxiliary head has an output for each new class and one for all old
    ones; it is neither scored nor counted.
    """

    uses_memory = True
    later_schedule = SteppedSGD(epochs=170, milestones=(80, 120, 150), weight_decay=2e-4)
    model: ExpandingClassifier

    def build_model(self, setup: Setup) -> ExpandingClassifier:
        backbone = setup.make_backbone()
        return ExpandingClassifier(backbone, cast(int, backbone.feature_size))

    def forward(self, images: Tensor) -> Outputs:
        outputs = self.model(images)
        return Outputs(outputs.features, outputs.logits)

    def parameter_count(self) -> int:
        return self.model.inference_parameter_count()

    def grow(self, task: Task) -> None:
        if task.index:
            self.model.expand(task.new_classes, auxiliary_outputs=task.new_classes + 1)
        else:
            super().grow(task)

    def stages(self, task: Task) -> list[Stage]:
        (stage,) = super().stages(task)
        return [replace(stage, parameters=self.model.plastic_parameters)]

    def loss(self, task: Task, outputs: ExpandedOutputs, batch: Batch) -> Tensor:
        assert outputs.auxiliary_logits is not None
        auxiliary = auxiliary_entropy(outputs.auxiliary_logits, batch.labels, task.old_classes)
        return F.cross_entropy(outputs.logits, batch.labels, reduction="none") + auxiliary

    def finish(self, task: Task, images: TaskImages) -> None:
        align_weights(self.model.head, task.old_classes)


# MEMO (Zhou et al., 2023).


class MEMO(DER):
    """DER that duplicates only the last stage. The layers below are shared and keep training."""

    def build_model(self, setup: Setup) -> ExpandingClassifier:
        backbone = setup.make_backbone()
        if not isinstance(backbone, StagedBackbone):
            raise ValueError(
                "memo needs a backbone with stages, to duplicate the last; "
                "use resnet18 or a CIFAR ResNet such as resnet32"
            )
        *shared_stages, last_stage = backbone.stages
        return ExpandingClassifier(
            branch=nn.Sequential(last_stage, backbone.pool),
            branch_size=backbone.feature_size,
            trunk=nn.Sequential(backbone.stem, *shared_stages),
        )

"""MEMO (Zhou et al., 2023)."""

from torch import nn

from tdmer.learners._base import Setup
from tdmer.learners._der import DER
from tdmer.models import ExpandingClassifier, StagedBackbone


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

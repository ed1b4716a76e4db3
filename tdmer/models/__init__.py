"""Backbones and heads, and how their passes are computed.

The names below are for the other packages of tdmer. They may change in any release.
"""

from torch.utils._pytree import _register_namedtuple

from tdmer.models._activation_boxes import (
    LIKE_RELU,
    WithRationals,
    activation_boxes,
    count_relus,
    has_activation_maps,
    soft_activation_maps,
)
from tdmer.models._arithmetic import RESNET32_IMAGE, metered, undone
from tdmer.models._averaging import WeightAverage, divergence
from tdmer.models._classifier import (
    Classifier,
    CosineClassifier,
    CosineOutputs,
    ExpandedOutputs,
    ExpandingClassifier,
    FixedBackbone,
    Frozen,
    GrowingLinear,
    MapOutputs,
    Outputs,
    ProxyClassifier,
    QuickLinear,
    align_weights,
    fold_batch_norms,
    frozen_parts_folded,
    frozen_parts_unfolded,
    split_parameters,
)
from tdmer.models._closed_form import (
    ClassMeans,
    IncrementalRidge,
    KernelRidge,
    NearestMean,
    ProjectedRidge,
    RandomExpansion,
    RidgeHead,
)
from tdmer.models._forward import (
    LossScale,
    OwnBatchNorm,
    batch_size_for,
    forward_in,
    frozen_parts_in,
    infer,
)
from tdmer.models._freezing import (
    Halves,
    SteadyNorms,
    check_chain,
    cut_before_head,
    cut_in_two,
    freeze,
    train_unfrozen,
    unfrozen,
)
from tdmer.models._fused_resnet import fixed_layers
from tdmer.models._registry import (
    TIMM_PREFIX,
    backbone_code,
    find_backbone,
    is_cifar_resnet,
    name_for,
    register_backbone,
)
from tdmer.models._resnets import Block, CifarResNet, StagedBackbone, Stem
from tdmer.models._timm import (
    timm_input_size,
    timm_normalisation,
    timm_weights,
    with_centre_patches,
)
from tdmer.models._transformers import (
    BilateralAutoencoder,
    MaskedTransformer,
    TokenOutputs,
    TokenTransformer,
    high_pass,
)

# Without a name, `torch.export.save` refuses a network that returns one of these.
for _kind in (Outputs, CosineOutputs, ExpandedOutputs, MapOutputs, TokenOutputs):
    _register_namedtuple(_kind, serialized_type_name=f"tdmer.{_kind.__name__}")

"""What learners do to a head: find it in any network, and align its weights."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdmer.models import GrowingLinear

# Tells any network's head from its backbone, by what their parameters affect.


class Parts(NamedTuple):
    backbone: list[nn.Parameter]  # these affect the features
    head: list[nn.Parameter]  # these affect the logits alone


@torch.enable_grad()
def split_parameters(
    network: nn.Module, parameters: Iterable[nn.Parameter], images: Tensor
) -> Parts:
    """Sort `parameters` by one pass over `images`. The network should be in eval mode."""
    listed = list(parameters)
    idle = [parameter for parameter in listed if not parameter.requires_grad]
    for parameter in idle:
        parameter.requires_grad_(True)
    outputs = network(images)
    in_features, in_logits = (_reaches(x, listed) for x in (outputs.features, outputs.logits))
    for parameter in idle:
        parameter.requires_grad_(False)
    found = list(zip(listed, in_features, in_logits, strict=True))
    return Parts(
        backbone=[x for x, features, _ in found if features],
        head=[x for x, features, logits in found if logits and not features],
    )


def _reaches(output: Tensor, parameters: list[nn.Parameter]) -> list[bool]:
    if not output.requires_grad:
        return [False] * len(parameters)
    gradients = torch.autograd.grad(output.sum(), parameters, retain_graph=True, allow_unused=True)
    return [gradient is not None for gradient in gradients]


# Weight aligning (Zhao et al., 2020), which removes a head's bias towards the new classes.


@torch.no_grad()
def align_weights(head: GrowingLinear, old_classes: int) -> None:
    """Scale the new classes' rows to the mean norm of the old ones, if any. Biases stay."""
    if old_classes:
        norms = head.weight.norm(dim=1)
        head.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()

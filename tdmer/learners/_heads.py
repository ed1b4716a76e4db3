"""Tells any network's head from its backbone, by what their parameters affect."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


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

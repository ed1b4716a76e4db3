"""Weight aligning (Zhao et al., 2020), which removes a head's bias towards the new classes."""

import torch

from tdmer.models import GrowingLinear


@torch.no_grad()
def align_weights(head: GrowingLinear, old_classes: int) -> None:
    """Scale the new classes' rows to the mean norm of the old ones, if any. Biases stay."""
    if old_classes:
        norms = head.weight.norm(dim=1)
        head.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()

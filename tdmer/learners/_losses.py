"""Loss terms that learners share. Each returns one value per image."""

import torch.nn.functional as F
from torch import Tensor


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float = 2.0) -> Tensor:
    """Cross-entropy between the softened distributions, without Hinton's factor of T²."""
    targets = F.softmax(teacher_logits / temperature, dim=1)
    return F.cross_entropy(logits / temperature, targets, reduction="none")

"""Copies to a GPU that do not stall it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would wait for all the GPU's queued work, without that wait.

    A tensor that is pinned already is read later, so it must not be changed afterwards.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

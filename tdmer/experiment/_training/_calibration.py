"""What a classifier's outputs mean, measured on images that it has not trained on."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.experiment._processes import ProcessGroup

_SCALES = [2 ** (step / 4) for step in range(-12, 41)]
_QUANTILES = 201


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0  # the softmax of the outputs times this is a probability
    quantiles: tuple[float, ...] = ()  # evenly spaced, of a test image's largest scaled output

    def familiarity(self, logits: Tensor) -> Tensor:
        """The share of the test images whose largest output was below each row's."""
        shares = np.linspace(0, 1, len(self.quantiles))
        found = np.interp(logits.amax(1).numpy(), self.quantiles, shares, left=0, right=1)
        return torch.from_numpy(found).float()


class Calibrator:
    """Gathers one classifier's outputs for the test images, in batches."""

    def __init__(self, needs_scale: bool, device: torch.device) -> None:
        self._scales = _SCALES if needs_scale else [1.0]
        # For each scale, the summed loss of the true label, and that of a label drawn at random.
        self._losses = torch.zeros(len(self._scales), 2, dtype=torch.float64, device=device)
        self._largest = [torch.empty(0, device=device)]

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        self._largest.append(outputs.amax(1).float())
        if len(self._scales) == 1:
            return
        is_possible = outputs.isfinite()  # a class without exemplars scores minus infinity
        for row, scale in zip(self._losses, self._scales, strict=True):
            losses = -F.log_softmax(scale * outputs, 1).where(is_possible, 0)
            row[0] += losses.gather(1, labels[:, None]).sum()
            row[1] += losses.mean(1).sum()

    def result(self, processes: ProcessGroup) -> Calibration:
        """Labels are smoothed by one image's worth, or a few right answers would mean certainty."""
        largest = processes.gather(torch.cat(self._largest)).cpu().nan_to_num().numpy()
        true, random = processes.sum(self._losses).cpu().T
        scale = self._scales[int((len(largest) * true + random).argmin())]
        quantiles = np.quantile(scale * largest.astype(float), np.linspace(0, 1, _QUANTILES))
        return Calibration(scale, tuple(quantiles.tolist()))

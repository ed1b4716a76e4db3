"""A head that is solved in closed form: ridge regression on a random expansion of the features."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STRIP_ROWS = 512


class RandomExpansion(nn.Module):
    """A fixed linear map without bias, drawn from U(±1/√d). Its outputs are float64."""

    weight: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = in_features**-0.5
        weight = torch.empty(out_features, in_features, dtype=torch.float64)
        self.register_buffer("weight", weight.uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.double(), self.weight)


class IncrementalRidge(nn.Module):
    """The ridge regression W = (XᵀX + γI)⁻¹XᵀY over all rows so far, none of which is kept."""

    gram: Tensor  # XᵀX + γI; only the lower triangle is kept up to date
    weight: Tensor  # (in_features, outputs)

    def __init__(self, in_features: int, gamma: float) -> None:
        super().__init__()
        self.register_buffer("gram", torch.eye(in_features, dtype=torch.float64).mul_(gamma))
        self.register_buffer("weight", torch.zeros(in_features, 0, dtype=torch.float64))

    def grow(self, count: int) -> None:
        """Append `count` outputs, whose target was 0 for all rows so far."""
        self.weight = F.pad(self.weight, (0, count))

    @torch.no_grad()
    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Take in further inputs X and targets Y: W ← W + gram⁻¹Xᵀ(Y − XW), with the new gram."""
        correlation = torch.zeros_like(self.weight)
        for inputs, targets in batches:
            correlation.addmm_(inputs.T, targets - self(inputs))
            for start in range(0, len(self.gram), _STRIP_ROWS):
                stop = start + _STRIP_ROWS
                self.gram[start:stop, :stop].addmm_(inputs[:, start:stop].T, inputs[:, :stop])
        factor = torch.linalg.cholesky(self.gram)
        # Unlike cholesky_solve, these do not copy the factor.
        halfway = torch.linalg.solve_triangular(factor, correlation, upper=False)
        self.weight += torch.linalg.solve_triangular(factor.T, halfway, upper=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight

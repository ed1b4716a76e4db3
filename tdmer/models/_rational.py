"""A network with a learnt rational function in place of each ReLU (Molina et al., 2020)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdmer.models._classifier import frozen_parts_unfolded

# a₀ to a₅, then b₁ to b₄. They imitate ReLU on [−3, 3] only.
LIKE_RELU = (
    *(0.029964, 0.616898, 2.375348, 3.065990, 1.524683, 0.252807),
    *(-1.191550, 4.408049, 0.911036, 0.348850),
)
_RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


def rational(x: Tensor, coefficients: Tensor) -> Tensor:
    """(a₀ + a₁x + … + a₅x⁵) / (1 + |b₁x| + … + |b₄x⁴|)."""
    return _polynomial(x, coefficients[:6]) / (
        1 + x.abs() * _polynomial(x.abs(), coefficients[6:].abs())
    )


def _polynomial(x: Tensor, coefficients: Tensor) -> Tensor:
    *lower, value = coefficients
    for coefficient in reversed(lower):
        value = value * x + coefficient
    return value


class _ReplacedReLUs(TorchFunctionMode):
    """Gives `replacement` the input of each ReLU, and how many ReLUs came before it."""

    def __init__(self, replacement: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._replacement, self.calls = replacement, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _RELUS:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return self._replacement(args[0], self.calls - 1)


class WithRationals(nn.Module):
    """The network itself, not a copy. Row k of `coefficients` stands in for the k-th ReLU."""

    def __init__(self, network: nn.Module, coefficients: Tensor) -> None:
        super().__init__()
        self.network, self._coefficients = network, coefficients

    def forward(self, images: Tensor) -> Any:
        replaced = _ReplacedReLUs(lambda x, number: rational(x, self._coefficients[number]))
        with frozen_parts_unfolded(self.network), replaced:
            return self.network(images)


@torch.no_grad()
def count_relus(network: nn.Module, images: Tensor) -> int:
    """How many ReLUs a forward pass applies. One module may be called several times."""
    with _ReplacedReLUs(lambda x, _: x) as counter:
        network(images)
    return counter.calls

"""Muon (Jordan et al., 2024) with weights of a fixed length, and a schedule for it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn, optim

from tdmer.learners._schedule import Schedule, scale_epochs

_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # of Muon's Newton-Schulz iteration
_ITERATIONS = 4
_MOMENTUM = 0.9


class Muon(optim.AdamW):
    """Steps each convolution along its orthogonalised momentum, and gives the rest to Adam.

    A convolution keeps the length that it had at the start, so `lr` is the length of its step
    relative to its own, and it needs no weight decay.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        listed = list(parameters)
        filters, others = [x for x in listed if x.dim() == 4], [x for x in listed if x.dim() != 4]
        groups = [{"params": others}, {"params": filters}]
        is_fused = all(x.is_cpu or x.is_cuda for x in listed)
        super().__init__(groups, lr, betas=(_MOMENTUM, 0.99), weight_decay=0, fused=is_fused)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure()
        alike = defaultdict(list)
        for weight in self.param_groups[1]["params"]:
            if weight.grad is not None:
                alike[weight.shape].append(weight)
        for weights in alike.values():
            self._turn(weights, self.param_groups[1]["lr"])
        super().step()
        return loss

    def _turn(self, weights: list[Tensor], rate: float | Tensor) -> None:
        """Uses up the gradients, so that Adam passes these weights over."""
        directions = []
        for weight in weights:
            state, gradient, weight.grad = self.state[weight], cast(Tensor, weight.grad), None
            if not state:
                # Adam expects a step in every state that it loads.
                state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
            state["momentum"].mul_(_MOMENTUM).add_(gradient)
            directions.append(gradient.add(state["momentum"], alpha=_MOMENTUM).flatten(1))
        for weight, step in zip(weights, orthogonalise(torch.stack(directions)), strict=True):
            length = weight.norm()
            if isinstance(rate, Tensor):  # in a CUDA graph
                weight.addcmul_(step.view(weight.shape), length * rate, value=-1)
            else:
                weight.addcmul_(step.view(weight.shape), length, value=-rate)
            weight.mul_(length / weight.norm().clamp_min(1e-12))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings each matrix's singular values close to each other, and its length to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _POLYNOMIAL
    x = _unit(matrices)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return _unit(x)


def _unit(matrices: Tensor) -> Tensor:
    return matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)


@dataclass(frozen=True)
class LinearMuon:
    """The rate rises to its peak in the first twentieth of `all_epochs`, and then falls to 0.

    A stage runs the part of them from the share `start` to the share `stop`.
    """

    all_epochs: int
    peak_rate: float
    start: float = 0.0
    stop: float = 1.0

    @property
    def epochs(self) -> int:
        return self._epoch_at(self.stop) - self._epoch_at(self.start)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, all_epochs=scale_epochs(self.all_epochs, factor))

    def learning_rate(self, epoch: float) -> float:
        done = (self._epoch_at(self.start) + epoch) / self.all_epochs
        return self.peak_rate * min(0.2 + 16 * done, (1 - done) / 0.95)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        return Muon(parameters, self.peak_rate)

    def _epoch_at(self, share: float) -> int:
        """Rounded down, so that the last part has an epoch however few there are."""
        return int(share * self.all_epochs + 1e-9)

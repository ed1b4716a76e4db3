"""Muon (Jordan et al., 2024) with weights of a fixed length, and a schedule for it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, cast

import torch
from torch import Tensor, nn, optim

from tdmer.learners._schedule import Schedule, scale_epochs

_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # of Muon's Newton-Schulz iteration
_ITERATIONS = 4
_MOMENTUM = 0.9
# On a GPU, matrices up to this size share one batch, since launches cost more than the padding.
_SMALL_ROWS, _SMALL_COLUMNS = 64, 576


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
        self._batch_of = cache(_MatrixBatch)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure()
        alike = defaultdict(list)
        for weight in self.param_groups[1]["params"]:
            if weight.grad is not None:
                rows, columns = shape = _matrix_shape(weight)
                is_small = rows <= _SMALL_ROWS and columns <= _SMALL_COLUMNS and not weight.is_cpu
                alike[None if is_small else shape].append(weight)
        for weights in alike.values():
            self._turn(weights, self.param_groups[1]["lr"])
        super().step()
        return loss

    def _turn(self, weights: list[Tensor], rate: float | Tensor) -> None:
        """Uses up the gradients, so that Adam passes these weights over."""
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        for weight in weights:
            weight.grad = None
            if not (state := self.state[weight]):
                # Adam expects a step in every state that it loads.
                state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_add_(gradients, momenta, alpha=_MOMENTUM)

        batch = self._batch_of(tuple(map(_matrix_shape, weights)), weights[0].device)
        matrices, directions = batch.join(weights + gradients)
        lengths = matrices.norm(dim=(1, 2), keepdim=True)
        matrices.addcmul_(orthogonalise(directions), lengths * rate, value=-1)
        batch.split_into(weights, _unit(matrices).mul_(lengths))


def _matrix_shape(filters: Tensor) -> tuple[int, int]:
    return len(filters), filters.shape[1:].numel()


class _MatrixBatch:
    """Lays out convolutions as a batch of matrices, padded with zeros to the largest."""

    def __init__(self, shapes: tuple[tuple[int, int], ...], device: torch.device) -> None:
        self._shape = torch.Size((len(shapes), *map(max, zip(*shapes, strict=True))))
        self._places = None  # of the convolutions' entries, if there is padding
        if len({*shapes}) > 1:
            grid = torch.arange(self._shape.numel(), device=device).view(self._shape)
            places = [x[:r, :c].flatten() for x, (r, c) in zip(grid, shapes, strict=True)]
            self._places = torch.cat(places)

    def join(self, filters: list[Tensor]) -> Tensor:
        """A batch for each run of the shapes, in the channels-last order of stored weights."""
        entries = torch.cat([x.permute(0, 2, 3, 1).flatten() for x in filters])
        if self._places is not None:
            runs = entries.view(-1, len(self._places))
            padded = entries.new_zeros(len(runs), self._shape.numel())
            entries = padded.index_copy_(1, self._places, runs)
        return entries.view(-1, *self._shape)

    def split_into(self, filters: list[Tensor], matrices: Tensor) -> None:
        entries = matrices.flatten() if self._places is None else matrices.take(self._places)
        targets = [x.permute(0, 2, 3, 1) for x in filters]
        parts = zip(entries.split([x.numel() for x in filters]), targets, strict=True)
        torch._foreach_copy_(targets, [part.view(target.shape) for part, target in parts])


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings each matrix's singular values close to each other, and its length to 1.

    An iteration is X ← (a + bG + cG²)·X, where G = X·Xᵀ. On a CPU it runs on the small G, and the
    wide X is multiplied only once. On a GPU, the further launches would cost more than that saves.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _POLYNOMIAL
    x = _unit(matrices)
    if not x.is_cpu:
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return _unit(x)
    gram, factors = x @ x.mT, list[Tensor]()
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return _unit(reduce(torch.bmm, reversed(factors)) @ x)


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

"""Heads that are solved in closed form from a network's features: class means and ridges."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS_AT_ONCE = 2048
HELD_OUT = 5  # one image in this many judges the candidates for a ridge
_STRIP_ROWS = 512


class ClosedForm(nn.Module):
    """A layer that no training step changes."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)


def solve_ridge(system: Tensor, right: Tensor) -> Tensor:
    """(XᵀX + penalty)⁻¹ · right. Only the lower triangle of that `system` is read."""
    if not system.diagonal().isfinite().all():
        raise FloatingPointError("the network's features are no longer finite")
    factor, failure = torch.linalg.cholesky_ex(system)
    if failure:  # rounding has outweighed the penalty
        return torch.linalg.pinv(system.tril() + system.tril(-1).T) @ right
    # Unlike cholesky_solve, these do not copy the factor.
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def class_weights(labels: Tensor) -> Tensor:
    """Each image's weight, if every class weighs the same and the mean is 1."""
    sizes = torch.bincount(labels)
    return len(labels) / (sizes.count_nonzero() * sizes[labels].double())


class NearestMean(ClosedForm):
    """iCaRL's classifier: how close each class's mean of unit features is."""

    prototypes: Tensor
    absent: Tensor  # the classes without exemplars, which never win

    @classmethod
    def fitted(cls, features: Tensor, labels: Tensor, classes: int) -> "NearestMean":
        means = ClassMeans(features.shape[1])  # on the CPU, which adds in a fixed order
        means.grow(classes)
        means.fit(F.normalize(features).cpu(), labels.cpu())
        absent = torch.bincount(labels, minlength=classes).to(features.device) == 0
        return cls(prototypes=F.normalize(means.sums).to(features), absent=absent)

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.prototypes.T).masked_fill(self.absent, -torch.inf)


class RidgeHead(ClosedForm):
    """Regresses one-hot labels on random ReLU features, with every class weighted equally."""

    mean: Tensor
    projection: Tensor
    absent: Tensor  # the classes without exemplars, which never win
    weights: Tensor

    EXPANSION = 2048  # or twice the features, where that is more
    MAX_EXPANSION = 8192  # the Gram matrix then takes 512 MiB
    ROWS_AT_ONCE = 4096
    PENALTY = 0.1

    @classmethod
    def fitted(
        cls, features: Tensor, labels: Tensor, classes: int, penalty: float = PENALTY
    ) -> "RidgeHead":
        size, mean = features.shape[1], features.mean(0)
        width = min(max(cls.EXPANSION, 2 * size), cls.MAX_EXPANSION)
        normal = torch.randn(size, width, generator=torch.Generator().manual_seed(0), device="cpu")
        length = (features - mean).norm(dim=1).mean().clamp_min(1e-12)
        # A variance of 2 / width keeps a row's length through the ReLU.
        projection = normal.to(features) * math.sqrt(2 / width) / length
        absent = torch.bincount(labels, minlength=classes) == 0
        head = cls(mean=mean, projection=projection, absent=absent)
        roots = class_weights(labels).sqrt()[:, None]

        def weighted(rows: slice) -> tuple[Tensor, Tensor]:
            scale = roots[rows]
            return head.expand(features[rows]) * scale, F.one_hot(labels[rows], classes) * scale

        def solve(gram: Tensor, right: Tensor) -> Tensor:
            gram.diagonal().add_(penalty)
            return solve_ridge(gram, right)

        if len(labels) < width:  # the dual system is smaller, and gives the same weights
            inputs, targets = weighted(slice(None))
            weights = inputs.T @ solve(inputs @ inputs.T, targets)
        else:
            gram, moments = roots.new_zeros(width, width), roots.new_zeros(width, classes)
            for first in range(0, len(labels), cls.ROWS_AT_ONCE):
                inputs, targets = weighted(slice(first, first + cls.ROWS_AT_ONCE))
                gram.addmm_(inputs.T, inputs)
                moments.addmm_(inputs.T, targets)
            weights = solve(gram, moments)
        head.register_buffer("weights", weights.to(features))
        return head

    def forward(self, features: Tensor) -> Tensor:
        return (self.expand(features) @ self.weights).masked_fill(self.absent, -torch.inf)

    def expand(self, features: Tensor) -> Tensor:
        return ((features - self.mean) @ self.projection).relu_()


class RandomExpansion(ClosedForm):
    """A fixed linear map without bias, drawn from U(±1/√d). Its outputs are float64."""

    weight: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        bound = in_features**-0.5
        weight = torch.empty(out_features, in_features, dtype=torch.float64)
        super().__init__(weight=weight.uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.double(), self.weight)


class IncrementalRidge(ClosedForm):
    """The ridge regression W = (XᵀX + γI)⁻¹XᵀY over all rows so far, none of which is kept."""

    gram: Tensor  # XᵀX + γI; only the lower triangle is kept up to date
    weight: Tensor  # (in_features, outputs)

    def __init__(self, in_features: int, gamma: float) -> None:
        gram = torch.eye(in_features, dtype=torch.float64).mul_(gamma)
        super().__init__(gram=gram, weight=gram.new_zeros(in_features, 0))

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
        self.weight += solve_ridge(self.gram, correlation)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight


class ClassMeans(ClosedForm):
    """The cosine between the features and each class's mean."""

    sums: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__(sums=torch.zeros(0, in_features, dtype=torch.float64))

    def grow(self, count: int) -> None:
        self.sums = F.pad(self.sums, (0, 0, 0, count))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Take in further images."""
        self.sums.index_add_(0, labels, features.double())

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features) @ F.normalize(self.sums).T.float()


class ProjectedRidge(ClosedForm):
    """Ridge regression on random ReLU features, from sums over all images so far."""

    projection: Tensor
    gram: Tensor
    moments: Tensor
    weight: Tensor
    ridge: Tensor  # the λ of the last fit

    CANDIDATES = tuple(10.0**power for power in range(-8, 9))

    def __init__(self, in_features: int, width: int, ridge: float | None) -> None:
        super().__init__(
            projection=torch.randn(in_features, width),
            gram=torch.zeros(width, width, dtype=torch.float64),
            moments=torch.zeros(width, 0, dtype=torch.float64),
            weight=torch.zeros(width, 0),
            ridge=torch.zeros((), dtype=torch.float64),
        )
        self._fixed_ridge = ridge

    def grow(self, count: int) -> None:
        self.moments, self.weight = (F.pad(x, (0, count)) for x in (self.moments, self.weight))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Take in further images, and choose λ on these alone."""
        targets = F.one_hot(labels, self.weight.shape[1]).double()
        self._accumulate(self.gram, self.moments, features, targets)
        self.ridge.fill_(self._fixed_ridge or self._best_ridge(features, targets))
        system = self.gram.clone()
        system.diagonal().add_(self.ridge)
        # Rounding often outweighs the smallest λ, and `solve_ridge` is then far slower than LU.
        self.weight.copy_(torch.linalg.solve(system, self.moments))

    def forward(self, features: Tensor) -> Tensor:
        return self._expand(features) @ self.weight

    def _expand(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu()

    def _accumulate(self, gram: Tensor, moments: Tensor, features: Tensor, targets: Tensor) -> None:
        for rows, wanted in zip(*(x.split(ROWS_AT_ONCE) for x in (features, targets)), strict=True):
            inputs = self._expand(rows).double()
            gram.addmm_(inputs.T, inputs)
            moments.addmm_(inputs.T, wanted)

    def _best_ridge(self, features: Tensor, targets: Tensor) -> float:
        """One decomposition, of the smaller Gram matrix, serves all candidates."""
        order = torch.randperm(len(features)).to(features.device)
        held, fitted = order.tensor_split([max(1, len(order) // HELD_OUT)])
        if len(fitted) == 0:
            return float(self.ridge) or 1.0
        if len(fitted) < len(self.gram):
            inputs = self._expand(features[fitted]).double()
            values, vectors = _eigenpairs(inputs @ inputs.T)
            basis, right = inputs.T @ vectors, vectors.T @ targets[fitted]
        else:
            gram, moments = torch.zeros_like(self.gram), torch.zeros_like(self.moments)
            self._accumulate(gram, moments, features[fitted], targets[fitted])
            values, basis = _eigenpairs(gram)
            right = basis.T @ moments
        parts = features[held].split(ROWS_AT_ONCE)
        left = torch.cat([self._expand(rows).double() @ basis for rows in parts])

        def error(ridge: float) -> float:
            return float((left / (values.clamp_min(0) + ridge) @ right - targets[held]).norm())

        return min(self.CANDIDATES, key=error)


def _eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """`eigh` may not converge on a low rank. A Gram matrix's singular pairs are the same."""
    try:
        return torch.linalg.eigh(gram)
    except torch.linalg.LinAlgError:
        vectors, values, _ = torch.linalg.svd(gram)
        return values, vectors


class KernelRidge(ClosedForm):
    """Ridge regression with a Gaussian kernel, in which every class weighs the same.

    Features are first whitened against their spread within the classes, and scaled to unit length.
    The kernel's centres are training images, taken evenly from the classes (Nyström's method).
    Far from all centres the outputs fall towards zero, which marks an unfamiliar image.
    """

    mean: Tensor
    whitening: Tensor
    centres: Tensor  # unused rows have zero weights
    weight: Tensor
    ridge: Tensor  # the λ of the last fit

    CANDIDATES = (0.01, 0.1, 1.0, 10.0)
    SHARPNESS = 1.5
    CENTRES_A_CLASS, MOST_CENTRES = 512, 4096
    _JITTER = 1e-4  # duplicate photos would make the system singular

    def __init__(self, in_features: int, whitens: bool = True) -> None:
        super().__init__()
        self._whitens = whitens
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("whitening", torch.eye(in_features))
        self.register_buffer("centres", torch.zeros(0, in_features))
        self.register_buffer("weight", torch.zeros(0, 0))
        self.register_buffer("ridge", torch.zeros(()))

    def grow(self, count: int) -> None:
        rows, classes = self.weight.shape
        added = min(self.MOST_CENTRES, self.CENTRES_A_CLASS * (classes + count)) - rows
        self.centres = F.pad(self.centres, (0, 0, 0, added))
        self.weight = F.pad(self.weight, (0, count, 0, added))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Start afresh from these images, so that nothing of any others remains."""
        features, classes = features.float(), self.weight.shape[1]
        sizes, shares = torch.bincount(labels, minlength=classes), class_weights(labels)
        self._fit_whitening(features, labels, sizes, shares.float())
        points, ranks = self._embed(features).double(), _ranks_within_classes(labels, sizes)
        centres = points[ranks.argsort(stable=True)[: len(self.centres)]]
        penalty = self._kernel(centres, centres)
        penalty.diagonal().add_(self._JITTER)
        gram, moments = torch.zeros_like(penalty), penalty.new_zeros(len(centres), classes)

        def accumulate(rows: Tensor) -> None:
            for part in rows.nonzero()[:, 0].split(ROWS_AT_ONCE):
                root = shares[part, None].sqrt()
                inputs = self._kernel(points[part], centres) * root
                gram.addmm_(inputs.T, inputs)
                moments.addmm_(inputs.T, F.one_hot(labels[part], classes) * root)

        def solve(ridge: float) -> Tensor:
            return solve_ridge(gram.add(penalty, alpha=ridge), moments)

        is_held = ranks % HELD_OUT == HELD_OUT - 1
        accumulate(~is_held)
        held = is_held.nonzero()[:, 0]
        held = held[ranks[held].argsort(stable=True)[: self.MOST_CENTRES]]
        inputs = self._kernel(points[held], centres)
        targets = F.one_hot(labels[held], classes) if len(held) else 0

        def error(ridge: float) -> float:
            return float(shares[held] @ (inputs @ solve(ridge) - targets).square().sum(1))

        ridge = min(self.CANDIDATES, key=error)
        accumulate(is_held)
        self.ridge.fill_(ridge)
        self.centres.zero_()[: len(centres)] = centres
        self.weight.zero_()[: len(centres)] = solve(ridge)

    def forward(self, features: Tensor) -> Tensor:
        return self._kernel(self._embed(features), self.centres) @ self.weight

    def left_out_scores(self, features: Tensor, labels: Tensor) -> Tensor:
        """For the images of the last `fit`: each one's outputs, had its label been left out."""
        points, roots = (
            self._embed(features.float()).double(),
            class_weights(labels).sqrt()[:, None],
        )
        centres = self.centres[: len(labels)].double()
        system = self._kernel(centres, centres)
        system.diagonal().add_(self._JITTER)
        system *= self.ridge
        parts = torch.arange(len(labels)).split(ROWS_AT_ONCE)
        moments = system.new_zeros(len(centres), self.weight.shape[1])
        targets = F.one_hot(labels, self.weight.shape[1])
        for rows in parts:
            inputs = self._kernel(points[rows], centres) * roots[rows]
            system.addmm_(inputs.T, inputs)
            moments.addmm_(inputs.T, targets[rows] * roots[rows])
        factor, scores = torch.linalg.cholesky(system), []
        weight = torch.cholesky_solve(moments, factor)
        for rows in parts:
            inputs = self._kernel(points[rows], centres)
            solved = torch.linalg.solve_triangular(factor, (inputs * roots[rows]).T, upper=False)
            pull = solved.square().sum(0)[:, None]  # of an image's label on its own outputs
            scores.append((inputs @ weight - pull * targets[rows]) / (1 - pull))
        return torch.cat(scores).float()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """A stored head may lack its unused rows."""
        for name in (prefix + "centres", prefix + "weight"):
            if name in state_dict and (missing := len(self.centres) - len(state_dict[name])) > 0:
                state_dict[name] = F.pad(state_dict[name], (0, 0, 0, missing))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _embed(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) @ self.whitening)

    def _kernel(self, points: Tensor, centres: Tensor) -> Tensor:
        return (self.SHARPNESS * (points @ centres.T - 1)).exp()

    def _fit_whitening(
        self, features: Tensor, labels: Tensor, sizes: Tensor, shares: Tensor
    ) -> None:
        """The covariance is shrunk halfway to a sphere, so that a few images are enough."""
        means = features.new_zeros(len(sizes), len(self.mean)).index_add_(0, labels, features)
        means /= sizes.clamp_min(1)[:, None]
        self.mean.copy_(means[sizes > 0].mean(0))
        if not self._whitens:
            return
        spread = (features - means[labels]).double()
        covariance = (spread.T * shares) @ spread
        shrunk = covariance / covariance.diagonal().mean().clamp_min(1e-12)
        shrunk.diagonal().add_(1)
        # Any root gives the same angles. Unlike `eigh`, this one cannot fail on a low rank.
        self.whitening.copy_(torch.linalg.cholesky(shrunk).inverse().T)


def _ranks_within_classes(labels: Tensor, sizes: Tensor) -> Tensor:
    """How many earlier images have the same label."""
    return labels.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[labels]

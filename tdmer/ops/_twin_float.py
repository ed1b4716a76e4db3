"""The ops on float tensors in plain torch: the definition of their kernels."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tdmer.ops._float_layout import (
    CHECK_INTERVAL,
    FIRST_RIDGE,
    RAW_TYPE,
    FloatBatchInputs,
    ParafacInputs,
    ParafacOutputs,
    mode_order,
    raw_float_bytes,
    ridge_decay,
)
from tdmer.ops._layout import (
    DIAGONAL_GAIN,
    KIND_CODED,
    KIND_INVALID,
    KIND_NEW,
    KIND_RAW,
    LEVELS,
    NEGLIGIBLE,
    WEIGHT_BYTES,
    ZERO_POINT,
    Batch,
    ImageShape,
    Recipe,
    code_bytes,
    image_shape,
)
from tdmer.ops._twin_batch import read_records

# `parafac`. A tensor is unfolded to x, of shape (L, M), along its first mode, which is called the
# lead. A factor holds one component a row, at unit norm, and `weights` holds the components' sizes.
# Every array has a first axis for the fits. csrc/parafac_*.h have the same constants.
_VANISHED = 1e-24  # a row's squared norm
_LAST_RIDGE, _SURPRISE = 1e-6, 0.01
_FIRST_PASSES, _PASSES = 20, 5  # of coordinate descent, in the first sweep and in later ones
_LEAD_ITERATIONS, _SHORT_ITERATIONS = 2, 6  # towards singular vectors
_RESOLVED = 100  # the least eigenvalue that squares give well, in roundings
_GUESS_SWEEPS, _FAINT_MISFIT, _REPLACEMENTS = 5, 1e-6, 2
_LOW_RANK_MISFIT, _WEAK_USE, _WORTH_ANOTHER = 0.1, 10, 0.98


def parafac(inputs: ParafacInputs, out: ParafacOutputs, precision: torch.dtype) -> None:
    """Fit each tensor from each of its starts. One that is not finite has the error NaN."""
    count, restarts = out.weights.shape[:2]
    x = inputs.tensors.flatten(2).to(precision)
    mask = None if inputs.mask is None else inputs.mask.flatten(2)
    x = (x if mask is None else x.where(mask, 0)).contiguous()
    peak = x.abs().amax((1, 2), keepdim=True)
    scale = torch.where(peak.isfinite() & (peak > 0), peak, 1)
    x = torch.where(peak.isfinite(), x / scale, 0)

    for restart in range(restarts):
        fit = _Fit(inputs, x, mask, inputs.starts[:, restart].to(precision).expand(count, -1, -1))
        if inputs.from_svd and restart == 0:
            fit.run_from_singular_vectors()
        else:
            fit.attempt(fit.sweeps + inputs.sweeps, FIRST_RIDGE if restart else inputs.ridge)
        out.factors[:, restart] = torch.cat(fit.factors, dim=2)
        out.weights[:, restart] = fit.weights
        errors = fit.least.sqrt().where(peak.flatten().isfinite(), torch.nan)
        report = errors, scale.flatten(), fit.sweeps, fit.converged.to(precision)
        out.reports[:, restart] = torch.stack(report, dim=1)


def khatri_rao(*factors: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2), factors)


class _Fit:
    def __init__(self, inputs: ParafacInputs, x: Tensor, mask: Tensor | None, start: Tensor):
        self.inputs, self.x = inputs, x
        self.sides = list(inputs.tensors.shape[1:])
        self.mask = None if mask is None else mask.to(x.dtype).contiguous()
        self.observed = 1.0 if self.mask is None else self.mask.mean((1, 2))
        total = x.square().sum((1, 2))
        self.total = total.where(total > 0, 1)
        self.start, self.rank = start.split(self.sides, dim=2), start.shape[1]
        self.factors, self.weights = list(self.start), x.new_zeros(start.shape[:2])
        self.best = [self.weights[..., None], *self.factors]
        self.least, self.sweeps = torch.full_like(total, torch.inf), torch.zeros_like(total)
        self.converged = torch.zeros_like(total, dtype=torch.bool)
        self.pairs = torch.tril_indices(self.rank, self.rank, device=x.device)
        self.rounding = 1e-13 if inputs.starts.dtype == torch.float64 else 1.2e-7
        self.least_ridge = self.rounding * (8 + 2 * self.rank)

    def run_from_singular_vectors(self) -> None:
        limit, ridge, filled = self.inputs.sweeps, self.inputs.ridge, self.x
        if self.mask is not None and (guess_sweeps := min(limit // 3, _GUESS_SWEEPS)):
            # A short first attempt guesses the hidden values, whose zeros distort the vectors. If
            # it leaves very little, a second one refines the guess for the faint components.
            guesses = torch.ones_like(self.converged)
            while guesses.any():
                self._take_singular_vectors(filled)
                self.attempt(guess_sweeps * guesses.to(filled.dtype), ridge)
                filled = self.x.where(self.mask > 0, self._predict(khatri_rao(*self.factors[1:])))
                guesses = (self.least < _FAINT_MISFIT) & (self.sweeps == guess_sweeps)
        self._take_singular_vectors(filled)
        guessed = self.least
        self.attempt(limit - self.sweeps, ridge)
        # A guess that is still the best point has yet to converge.
        if (resumed := (limit - self.sweeps) * (self.least == guessed)).any():
            self.attempt(resumed, ridge)

        # In a nearly low-rank fit, a component that explains little may have doubled another, or
        # fitted noise. It gets a random start, and the better fit is kept.
        may_gain, components = (
            torch.ones_like(self.converged),
            self.pairs.new_tensor(range(self.rank)),
        )
        for replaced in range(_REPLACEMENTS):
            (use, weakest), before = self._uses().min(1), self.least
            may_gain &= (use < _WEAK_USE * before) & (before < _LOW_RANK_MISFIT)
            may_gain &= self.sweeps < limit
            if not may_gain.any():
                break
            is_weakest = components == weakest[:, None]
            self.weights = self.weights.where(~is_weakest, 0)
            self.factors = [
                start.roll(-replaced, 1).where(is_weakest[..., None], factor)
                for start, factor in zip(self.start, self.factors, strict=True)
            ]
            self.attempt((limit - self.sweeps) * may_gain, ridge)
            may_gain &= self.least < _WORTH_ANOTHER * before

    def attempt(self, limits: Tensor, share: float) -> None:
        """Sweep from the current factors, and leave the best point of all attempts so far.

        A misfit is a squared relative error. The ridge is a falling `share` of it.
        """
        tolerance, decay = self.inputs.tolerance, ridge_decay(self.inputs.sweeps)
        least = last = checked = torch.full_like(limits, torch.inf)
        streak, running, previous = torch.zeros_like(limits), limits > 0, list(self.factors)
        for sweep in itertools.count():
            passes = _PASSES if sweep else _FIRST_PASSES
            expected = least.clamp(0, 1)
            misfit, ridge = self._update_lead(share * expected, passes)
            # What too large a ridge takes from a large component would replace the small ones.
            while sweep == 0:
                again = (misfit < _SURPRISE * expected) & (ridge > 2 * self.least_ridge)
                if not again.any():
                    break
                expected = misfit.where(again, expected)
                lead, weights = self.factors[0], self.weights
                lower, ridge = self._update_lead(share * expected, passes)
                self.factors[0] = self.factors[0].where(again[:, None, None], lead)
                self.weights = self.weights.where(again[:, None], weights)
                misfit = lower.where(again, misfit)
            share = max(share * decay, _LAST_RIDGE)
            loss = misfit + ridge * self.weights.square().sum(1) / self.total

            least, is_best = least.fmin(misfit), running & (misfit < self.least)
            point = zip([self.weights[..., None], *self.factors], self.best, strict=True)
            self.best = [new.where(is_best[:, None, None], old) for new, old in point]
            self.least, self.converged = (
                misfit.where(is_best, self.least),
                self.converged & ~is_best,
            )
            if sweep % CHECK_INTERVAL == 0 and tolerance:
                has_settled, checked = running & ~(checked - least > tolerance * least), least
                self.converged, running = self.converged | has_settled, running & ~has_settled
            running = running & (sweep < limits)
            if not running.any():
                break

            self._update_short_modes(ridge, passes)
            streak, last = torch.where((loss < last) & (sweep > 0), streak + 1, 0), loss
            fitted = list(self.factors)
            self._extrapolate(previous, (streak / (streak + 2))[:, None, None])
            previous, self.sweeps = fitted, self.sweeps + running
        self.weights, self.factors = self.best[0][..., 0], self.best[1:]

    def _take_singular_vectors(self, x: Tensor) -> None:
        """Give each mode but the lead the leading singular vectors of its unfolding.

        Components beyond the unfolding's rank keep their random start.
        """
        self.factors, self.weights = list(self.start), torch.zeros_like(self.weights)
        shortened = khatri_rao(*self.factors[1:])  # becomes x with a lead of `rank` directions
        for _ in range(_LEAD_ITERATIONS):
            shortened = self._orthonormal(shortened @ x.mT)[0] @ x
        found, least = self._iterate(x if self._kernels_use_moments() else shortened, squares=True)
        # Squaring x is quick, but loses what is faint beside its largest part, such as an offset.
        if (is_faint := least < _RESOLVED * self.rounding * self.total).any():
            pairs = zip(self._iterate(shortened, squares=False)[0], found, strict=True)
            found = [exact.where(is_faint[:, None, None], quick) for exact, quick in pairs]
        for mode, vectors in enumerate(found, 1):
            vectors = vectors.abs() if mode in self.inputs.non_negative else vectors
            self.factors[mode] = _unit(vectors, self.factors[mode])

    def _iterate(self, slices: Tensor, squares: bool) -> tuple[list[Tensor], Tensor]:
        """Each short mode's vectors, and with `squares` about the least of their eigenvalues."""
        found, least = [], torch.full_like(self.total, torch.inf)
        for mode, vectors in enumerate(self.start[1:], 1):
            unfolded = slices.unflatten(2, self.sides[1:]).movedim(1 + mode, 1).flatten(2)
            steps = [unfolded @ unfolded.mT] if squares else [unfolded, unfolded.mT]
            for step in steps * _SHORT_ITERATIONS:
                vectors, norm = self._orthonormal(vectors @ step)
            found.append(vectors)
            least = least.minimum(norm)
        return found, least

    def _uses(self) -> Tensor:
        """How far the misfit would rise without each component, if the others were reweighted."""
        system = functools.reduce(torch.mul, (factor @ factor.mT for factor in self.factors))
        system.diagonal(dim1=1, dim2=2).add_(self.least_ridge)
        inverse = torch.linalg.inv_ex(system).inverse.diagonal(dim1=1, dim2=2)
        return self.weights.square() / inverse * (self.observed / self.total)[:, None]

    def _kernels_use_moments(self) -> bool:
        is_plain = self.mask is None and 0 not in (*self.inputs.non_negative, *self.inputs.fixed)
        return is_plain and self.x.shape[2] <= self.x.shape[1]

    def _rows(self, first: int, end: int) -> list[Tensor]:
        """These modes' factors. With a mask, the product of each pair of rows follows the rows."""
        factors, (r, s) = self.factors[first:end], self.pairs
        if self.mask is None:
            return factors
        return [torch.cat([factor, factor[:, r] * factor[:, s]], dim=1) for factor in factors]

    def _times(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """The components' rows times x, followed by the pairs' rows times the mask."""
        parts = [(rows[:, : self.rank], self.x), (rows[:, self.rank :], self.mask)]
        return torch.cat([a @ (b.mT if transposed else b) for a, b in parts if b is not None], 1)

    def _predict(self, short: Tensor) -> Tensor:
        return (self.factors[0] * self.weights[..., None]).mT @ short

    def _update_lead(self, ridge: Tensor, passes: int) -> tuple[Tensor, Tensor]:
        """Returns the misfit, and the ridge as the systems take it."""
        ridge = ridge * self.observed + self.least_ridge
        short = khatri_rao(*self._rows(1, len(self.sides)))
        self._update(0, self._times(short, transposed=True), ridge, passes)
        residual = self.x - self._predict(short[:, : self.rank])
        residual = residual if self.mask is None else residual * self.mask
        return residual.square().sum((1, 2)) / self.total, ridge

    def _update_short_modes(self, ridge: Tensor, passes: int) -> None:
        """The product with the lead loses one mode at each step."""
        order = len(self.sides)
        projected = self._times(self._rows(0, 1)[0])
        for mode in range(1, order - 1):
            projected = projected.unflatten(2, (self.sides[mode], -1))
            later = khatri_rao(*self._rows(mode + 1, order))
            self._update(mode, (projected * later[:, :, None]).sum(3), ridge, passes)
            projected = (projected * self._rows(mode, mode + 1)[0][..., None]).sum(2)
        self._update(order - 1, projected, ridge, passes)

    def _update(self, mode: int, target: Tensor, ridge: Tensor, passes: int) -> None:
        """Refit one mode. Without a mask all its columns share one system."""
        if mode in self.inputs.fixed:
            return
        if self.mask is None:
            others = (x @ x.mT for other, x in enumerate(self.factors) if other != mode)
            system = functools.reduce(torch.mul, others)[:, None]
        else:
            (r, s), entries = self.pairs, target[:, self.rank :].mT
            system = target.new_empty(*entries.shape[:2], self.rank, self.rank)
            system[..., r, s] = system[..., s, r] = entries
        system.diagonal(dim1=2, dim2=3).add_(ridge[:, None, None])
        target = target[:, : self.rank]

        if mode in self.inputs.non_negative:
            solved = self.factors[mode] * self.weights[..., None]
            for r in list(range(self.rank)) * passes:
                slope = target[:, r] - (system[:, :, r] * solved.mT).sum(2)
                solved[:, r] = (solved[:, r] + slope / system[:, :, r, r]).clamp_min(0)
        elif self.mask is None:
            solved = torch.cholesky_solve(target, torch.linalg.cholesky_ex(system[:, 0]).L)
        else:
            lower = torch.linalg.cholesky_ex(system).L
            solved = torch.cholesky_solve(target.mT[..., None], lower)[..., 0].mT
        self.factors[mode] = _unit(solved, self.factors[mode])
        squares = solved.square().sum(2)
        self.weights = squares.sqrt().where(_can_normalise(squares), 0)

    def _extrapolate(self, previous: Sequence[Tensor], momentum: Tensor) -> None:
        for mode, factor in enumerate(self.factors):
            if mode and mode not in self.inputs.fixed:
                ahead = factor + momentum * (factor - previous[mode])
                ahead = ahead.clamp_min(0) if mode in self.inputs.non_negative else ahead
                self.factors[mode] = _unit(ahead, factor)

    def _orthonormal(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Gram-Schmidt, twice over. A row that the earlier ones span becomes zero.

        Also returns the least norm that was left of a row, among as many as can be orthogonal.
        """
        done, least = torch.zeros_like(rows), torch.full_like(self.total, torch.inf)
        for r in range(min(rows.shape[1:])):
            row = rows[:, r : r + 1]
            floor = self.rounding**2 * row.square().sum(2, keepdim=True)
            for _ in range(2):
                row = row - row @ done.mT @ done
            squares = row.square().sum(2, keepdim=True)
            is_new = (squares > floor) & _can_normalise(squares)
            done[:, r : r + 1] = torch.where(is_new, row / squares.sqrt(), 0)
            least = least.minimum(squares.flatten())
        return done, least.sqrt()


def _can_normalise(squares: Tensor, floor: float = _VANISHED) -> Tensor:
    return (squares > floor) & squares.isfinite()


def _unit(rows: Tensor, fallback: Tensor, floor: float = _VANISHED) -> Tensor:
    squares = rows.square().sum(2, keepdim=True)
    return torch.where(_can_normalise(squares, floor), rows / squares.sqrt(), fallback)


# The codes. A tensor is unfolded to x, of shape (N, L, P·Q), where L is its long mode. Factors hold
# one component a row: a is (N, R, L), and b (N, R, P) and c (N, R, Q) have unit rows. The best a
# for given b and c is `mixer @ x.mT`, so the sweeps need only products with `x.mT @ x`.
_LARGEST_WEIGHT = torch.finfo(torch.bfloat16).max


def float_encode(
    tensors: Tensor, recipe: Recipe, tolerance: float, codes: Tensor, precision: torch.dtype
) -> Tensor:
    """Fill `codes`, and return the relative errors.

    A tensor that is not finite is fitted as zeros, and its error is NaN.
    """
    order = mode_order(image_shape(tensors))
    x = tensors.permute(0, *(1 + mode for mode in order))
    sides = list(x.shape[2:])
    x = x.to(precision, memory_format=torch.contiguous_format).flatten(2)
    peak = x.abs().amax((1, 2), keepdim=True)
    scale = torch.where(peak.isfinite() & (peak > 0), peak, 1)
    x = torch.where(peak.isfinite(), x / scale, 0)
    total = x.square().sum((1, 2)).clamp_min(1)  # only zeros have less

    b, c = recipe.start.to(precision).expand(len(x), -1, -1).split(sides, dim=2)
    b, c, ridge = _fit_short_modes(x, total, b, c, recipe.schedule, tolerance)
    b, c = _snap(b), _snap(c)
    a = _solve(_gram(b) * _gram(c), khatri_rao(b, c), DIAGONAL_GAIN + ridge) @ x.mT
    a = _pack([a, b, c], scale, order, codes)
    errors = ((x - a.mT @ khatri_rao(b, c)).square().sum((1, 2)) / total).sqrt()
    return torch.where(peak.flatten().isfinite(), errors, torch.nan)


def reconstruct(codes: Tensor, shape: ImageShape, precision: torch.dtype) -> Tensor:
    rows = codes.unflatten(1, (-1, WEIGHT_BYTES + sum(shape)))
    weights = rows[:, :, :WEIGHT_BYTES].flatten().clone().view(torch.bfloat16)
    columns = (rows[:, :, WEIGHT_BYTES:].to(precision) - ZERO_POINT) / LEVELS
    first, second, third = columns.split(list(shape), dim=2)
    first = first * weights.view(*rows.shape[:2], 1).to(precision)
    return (first.mT @ khatri_rao(second, third)).unflatten(2, shape[1:])


def _fit_short_modes(
    x: Tensor, total: Tensor, b: Tensor, c: Tensor, schedule: Tensor, tolerance: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The b and c of least loss, and the ridge that the loss was measured with."""
    moments = x.mT @ x if x.shape[2] <= x.shape[1] else None
    ridges, momenta = schedule.to(x.dtype).T
    best, previous = [b, c], [b, c]
    least = last = checked = torch.full_like(total, torch.inf)
    best_ridge, streak = torch.zeros_like(total), torch.zeros_like(total, dtype=torch.int64)
    running = torch.ones_like(total, dtype=torch.bool)
    for number, relative_ridge in enumerate(ridges, 1):
        ridge = relative_ridge * least.clamp(0, 1)
        pairs = khatri_rao(b, c)
        mixer = _solve(_gram(b) * _gram(c), pairs, DIAGONAL_GAIN + ridge)
        projected = mixer @ x.mT @ x if moments is None else mixer @ moments  # a @ x
        loss = 1 - (projected * pairs).sum((1, 2)) / total  # squared error plus ridge penalty

        is_best = running & (loss < least)
        best = [torch.where(is_best[:, None, None], *two) for two in zip((b, c), best, strict=True)]
        least, best_ridge = loss.where(is_best, least), ridge.where(is_best, best_ridge)
        if number % CHECK_INTERVAL == 0 and tolerance:
            running, checked = running & (checked - least > tolerance * least.abs()), least
            if not running.any():
                break
        if number == len(ridges):
            break

        fitted = _refit(projected, projected @ mixer.mT, b, c, total, DIAGONAL_GAIN + ridge)
        streak = torch.where((loss < last) & (number > 1), streak + 1, 0)
        momentum = momenta[streak][:, None, None]
        b, c = (
            _unit(new + momentum * (new - old), new, NEGLIGIBLE)
            for new, old in zip(fitted, previous, strict=True)
        )
        previous, last = fitted, loss
    return best[0], best[1], best_ridge


def _refit(
    projected: Tensor, long_gram: Tensor, b: Tensor, c: Tensor, total: Tensor, ridge: Tensor
) -> list[Tensor]:
    """Fit b and then c to an a with unit rows. A component whose a has vanished stays as it is."""
    squares = long_gram.diagonal(dim1=1, dim2=2)[:, :, None]
    total = total[:, None, None]
    gains = torch.where(squares > NEGLIGIBLE * total, squares.rsqrt(), 0)
    long_gram = long_gram * gains * gains.mT
    slices = (projected * gains * total.rsqrt()).unflatten(2, (b.shape[2], c.shape[2]))
    b = _unit(
        _solve(long_gram * _gram(c), (slices * c[:, :, None, :]).sum(3), ridge), b, NEGLIGIBLE
    )
    c = _unit(
        _solve(long_gram * _gram(b), (slices * b[:, :, :, None]).sum(2), ridge), c, NEGLIGIBLE
    )
    return [b, c]


def _gram(factor: Tensor) -> Tensor:
    return factor @ factor.mT


def _solve(gram: Tensor, target: Tensor, ridge: Tensor) -> Tensor:
    gram.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
    return torch.cholesky_solve(target, torch.linalg.cholesky_ex(gram).L)


def _peaks(factor: Tensor) -> Tensor:
    return factor.abs().amax(2, keepdim=True)


def _snap(factor: Tensor) -> Tensor:
    step = _peaks(factor) / LEVELS
    return (factor / step).round() * step


def _pack(factors: list[Tensor], scale: Tensor, order: list[int], codes: Tensor) -> Tensor:
    """Write the codes, and return a as they hold it. Rounding a absorbs the weight's rounding."""
    a, b, c = factors
    short_peaks = _peaks(b) * _peaks(c)
    exact = (_peaks(a) * short_peaks * scale).clamp_max(_LARGEST_WEIGHT).float()
    weights = ((exact.view(torch.int32) + 0xFFFF) >> 16).short()  # rounded up to bfloat16
    step = weights.view(torch.bfloat16).to(a.dtype) / scale / short_peaks / LEVELS
    levels = torch.where(step > 0, a / step, 0).round().clamp(-LEVELS, LEVELS)
    short_levels = [(factor / _peaks(factor) * LEVELS).round() for factor in (b, c)]
    columns = (_in_mode_order([levels, *short_levels], order) + ZERO_POINT).to(torch.uint8)
    weight_bytes = weights.flatten().view(torch.uint8).view(*a.shape[:2], WEIGHT_BYTES)
    codes.copy_(torch.cat([weight_bytes, columns], dim=2).flatten(1))
    return levels * step


def _in_mode_order(factors: list[Tensor], order: list[int]) -> Tensor:
    return torch.cat([factors[order.index(mode)] for mode in range(3)], dim=2)


def float_batch(inputs: FloatBatchInputs, out: Batch, precision: torch.dtype) -> None:
    store, positions, dtype = inputs.store, inputs.positions, out.images.dtype
    out.images.zero_()
    out.labels.fill_(-1)
    out.kinds.fill_(KIND_INVALID)

    is_new = (positions >= store.stored) & (positions - store.stored < len(inputs.new_tensors))
    rows = positions[is_new] - store.stored
    out.images[is_new] = inputs.new_tensors[rows].to(dtype)
    out.labels[is_new] = inputs.new_labels[rows]
    out.kinds[is_new] = KIND_NEW
    if len(store.classes) == 0:
        return

    row = torch.searchsorted(store.classes[:, 1].contiguous(), positions, right=True) - 1
    label, first, raw_count, raw_offset, _, coded_offset = store.classes[row].unbind(1)
    is_stored = (positions >= 0) & (positions < store.stored) & (row >= 0)
    is_stored &= (first >= 0) & (raw_count >= 0)
    place, code_size = positions - first, code_bytes(store.shape, store.decoder.rank)
    for kind, wanted, offset, number, size in (
        (KIND_RAW, place < raw_count, raw_offset, place, raw_float_bytes(store.shape)),
        (KIND_CODED, place >= raw_count, coded_offset, place - raw_count, code_size),
    ):
        if not 0 < size <= len(store.arena):
            continue
        found, data = read_records(store, is_stored & wanted, offset, number, size)
        if kind == KIND_RAW:
            tensors = data.flatten().view(RAW_TYPE).view(-1, *store.shape)
        else:
            tensors = reconstruct(data, store.shape, precision)
        out.images[found] = tensors.to(dtype)
        out.labels[found] = label[found]
        out.kinds[found] = kind

"""`parafac` and `scan_ranks`: from what users pass in to the op, and from there to results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tdmer.ops import _library
from tdmer.ops._checks import check_integer, check_number, check_rank, from_numpy
from tdmer.ops._cp import CPFactors
from tdmer.ops._float_codes import as_floats, check_dense, check_finite, fit_options, name_tensors
from tdmer.ops._float_layout import (
    FIRST_RIDGE,
    GIVEN_START_RIDGE,
    MAX_ORDER,
    MAX_RESTARTS,
    MIN_ORDER,
    ParafacOutputs,
    check_sides,
    mode_order,
    random_starts,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HELD_OUT_RESTARTS = 4  # at most, since a mask makes each fit several times as slow
_MARGIN, _ROUNDING = 1.01, 1e-4  # within which two held-out errors count as equal
_USE_A_MASK = "If those values are missing, pass a mask that is True where a value was observed."


def parafac(
    tensors: Any,
    rank: int,
    sweeps: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    *,
    mask: Any = None,
    non_negative: bool | Iterable[int] = False,
    init: Any = "svd",
    restarts: int = 1,
    fixed_modes: Iterable[int] = (),
) -> CPFactors:
    """Fit a CP decomposition to each float tensor of a batch by alternating least squares (ALS).

    A mode is one axis of a tensor. Modes are numbered from 0, and the batch's axis is not counted.
    Values may be of any scale. On one backend, a tensor's fit depends on neither the rest of the
    batch, nor the strides, nor the thread count. No gradient flows through it. On a GPU, the call
    waits for the fits to finish.

    Args:
        tensors: A tensor, NumPy array or masked array of shape (N, I, J, K, ...), which holds N
            tensors of three to six modes. float64 is fitted in float64, and other floats in
            float32, which may lose components below about 1/10,000 of the largest.
        rank: The number of components per tensor, from 1 to 1024.
        sweeps: The limit on ALS sweeps, from 1 to 10,000. A sweep updates each factor once. The
            default, None, means 500.
        tolerance: From 0 to 1. A fit has converged, and stops, once five sweeps together lower its
            squared error by less than this fraction. The default, None, means 0.0001. With 0, every
            sweep runs.
        seed: The seed of the random starts, which all tensors share, from 0 to 2³² − 1.
        mask: True or 1 where a value was observed, in a shape that broadcasts to that of `tensors`.
            Other values may be anything, even NaN, and count in neither the fit nor its error. A
            slice with no observed value gets a row of zeros in its factor.
        non_negative: True for factors without negative entries, or the modes that must have none.
        init: Where the fit starts. "svd" takes the leading singular vectors of each mode, and
            "random" takes random vectors. It may also be an earlier result, a pair (weights,
            factors) as in TensorLy, or a list of factors. Each factor has the shape (side, rank),
            or (N, side, rank) to give each tensor its own. Only the columns' directions are used.
        restarts: How often each tensor is fitted, from 1 to 10,000. The first fit starts from
            `init` and the others at random. Each tensor keeps its fit of least error.
        fixed_modes: The modes whose factors stay as `init` gives them. The components then keep
            their order too.

    Returns:
        `CPFactors` of NumPy arrays for a NumPy array, and otherwise of tensors on the input's
        device. As in TensorLy the weights are all 1. A component's columns have equal norms, and
        the largest component comes first. Each column's entry of largest magnitude is positive,
        except in the first mode that is neither fixed nor non-negative.

    Raises:
        ValueError: A tensor has no observed value, or one that is NaN or infinite. The message
            gives the tensor's index.
    """
    batch = Observed.of(tensors, mask)
    fits = fit_restarts(
        batch, rank, (sweeps, tolerance, seed), non_negative, init, restarts, fixed_modes
    )
    return fits.best()._as_numpy() if isinstance(tensors, np.ndarray) else fits.best()


@dataclass(frozen=True)
class Observed:
    """A batch of float tensors, and where their values count."""

    values: Tensor
    mask: Tensor | None  # bool, in the shape of `values`

    @classmethod
    def of(cls, tensors: Any, mask: Any) -> "Observed":
        masks = [] if mask is None else [mask]
        if isinstance(tensors, np.ma.MaskedArray):
            masks += [] if tensors.mask is np.ma.nomask else [~tensors.mask]
            tensors = tensors.data
        elif isinstance(tensors, torch.masked.MaskedTensor):
            masks, tensors = [*masks, tensors.get_mask()], tensors.get_data()
        values = as_floats(tensors)
        check_sides(values.shape)
        if not masks:
            return cls(values, None)
        first, *other = (_as_mask(one, values) for one in masks)
        observed = first & other[0] if other else first
        if empty := (~observed.any(tuple(range(1, values.dim())))).nonzero().flatten().tolist():
            raise ValueError(
                f"{name_tensors(empty, 'has', 'have')} no observed value. "
                "A mask is True where a value was observed."
            )
        return cls(values, observed)


@dataclass(frozen=True)
class Restarts:
    """Every fit of every tensor. Modes have the user's numbers."""

    rows: Tensor  # (N, restarts, R, sum of the sides), as in ParafacOutputs
    weights: Tensor  # (N, restarts, R)
    reports: Tensor  # (N, restarts, 4), as in ParafacOutputs
    sides: dict[int, int]  # by mode, in the order of `rows`
    non_negative: list[int]
    fixed: dict[int, Tensor]  # the given factors, (1 or N, side, R)

    @property
    def errors(self) -> Tensor:
        return self.reports[:, :, 0]

    def by_mode(self, rows: Tensor) -> dict[int, Tensor]:
        parts = rows.split_with_sizes(list(self.sides.values()), -1)
        return dict(sorted(zip(self.sides, parts, strict=True)))

    def best(self) -> CPFactors:
        """Small fits spend much of their time here, so it makes few calls of torch."""
        count, restarts, _ = self.weights.shape
        chosen: Any = slice(None), 0
        if restarts > 1:
            chosen = torch.arange(count, device=self.rows.device), self.errors.argmin(1)
        rows, weights = self.rows[chosen], self.weights[chosen]
        errors, scales, sweeps, converged = self.reports[chosen].unbind(1)
        if not self.fixed:
            weights, order = weights.sort(descending=True, stable=True)
            rows = rows.gather(1, order.unsqueeze(2).expand_as(rows))
        free = {mode: x for mode, x in self.by_mode(rows).items() if mode not in self.fixed}

        # Each size is split into roots before it is multiplied, so that no scale overflows.
        root = 1 / len(free)
        share = (weights.pow(root) * scales.pow(root).unsqueeze(1)).unsqueeze(2)
        for factor in self.fixed.values():
            peaks, norms = _measure_rows(factor.mT)
            share = share / peaks**root / norms**root
        gains = dict.fromkeys(free, share)
        signed = [mode for mode in free if mode not in self.non_negative]
        for mode in signed[1:]:
            balance = free[mode].amax(2, keepdim=True) + free[mode].amin(2, keepdim=True)
            gains[mode] = share.copysign(balance)
            gains[signed[0]] = share.copysign(gains[signed[0]] * balance)

        factors = [
            (free[mode] * gains[mode]).mT
            if mode in free
            else self.fixed[mode].expand(count, -1, -1).clone()
            for mode in range(len(self.sides))
        ]
        return CPFactors(torch.ones_like(weights), factors, errors, sweeps.long(), converged.bool())


def fit_restarts(
    batch: Observed,
    rank: Any,
    options: tuple[Any, Any, Any],
    non_negative: Any,
    init: Any,
    restarts: Any,
    fixed_modes: Any = (),
) -> Restarts:
    """The arguments are those of `parafac`, with sweeps, tolerance and seed as `options`."""
    values, rank = batch.values, check_rank(rank)
    sides, (sweeps, tolerance, seed) = tuple(values.shape[1:]), fit_options(*options)
    restarts = check_integer(restarts, "restarts", 1, MAX_RESTARTS)
    if isinstance(non_negative, bool | np.bool_):
        non_negative = range(len(sides) if non_negative else 0)
    fixed = _check_modes(fixed_modes, "fixed_modes", len(sides))
    positive = [x for x in _check_modes(non_negative, "non_negative", len(sides)) if x not in fixed]
    given = _given_factors(init, values, rank, fixed)

    order = mode_order(sides)
    ordered = tuple(sides[mode] for mode in order)
    ordered_positive, ordered_fixed = (tuple(map(order.index, x)) for x in (positive, fixed))
    dtype = torch.promote_types(values.dtype, torch.float32)
    starts = random_starts(ordered, rank, restarts, seed, ordered_positive, values.device, dtype)
    if given:
        starts = starts.repeat(len(values), 1, 1, 1)
        for mode, start in zip(order, starts.split(ordered, dim=3), strict=True):
            rows = given[mode].mT.abs() if mode in positive else given[mode].mT
            peaks, norms = _measure_rows(rows)
            start = start if mode in fixed else start[:, :1]
            start.copy_((rows / peaks / norms)[:, None].where(peaks[:, None] > 0, start))

    axes = [0, *(1 + mode for mode in order)]
    out = ParafacOutputs(
        *_library.parafac(
            values.permute(axes),
            None if batch.mask is None else batch.mask.permute(axes),
            starts,
            not given and init == "svd",
            ordered_positive,
            ordered_fixed,
            sweeps,
            tolerance,
            GIVEN_START_RIDGE if given else FIRST_RIDGE,
        )
    )
    check_finite(out.reports[:, 0, 0], remedy=_USE_A_MASK)
    by_mode = dict(zip(order, ordered, strict=True))
    return Restarts(*out, by_mode, positive, {x: given[x] for x in fixed})


def _as_tensor(values: Any, like: Tensor) -> Tensor:
    tensor = values if isinstance(values, Tensor) else from_numpy(np.array(values, ndmin=1))
    return tensor.detach().to(like.device)


def _as_mask(mask: Any, values: Tensor) -> Tensor:
    if isinstance(mask, np.ma.MaskedArray):  # as a comparison with a masked array gives
        mask = mask.filled(0)
    mask = _as_tensor(mask, values).to_dense()
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("mask must hold only True and False, or 1 and 0. It cannot weight values.")
    try:
        return mask.bool().expand_as(values)
    except RuntimeError:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not fit tensors of shape "
            f"{tuple(values.shape)}. Give it their shape, with or without the first axis."
        ) from None


def _check_modes(modes: Any, name: str, order: int) -> list[int]:
    if not isinstance(modes, Iterable) or isinstance(modes, str):
        raise TypeError(f"{name} must be a list of modes, such as [0, 2], not {modes!r}.")
    return sorted({check_integer(x, f"A mode in {name}", -order, order - 1) % order for x in modes})


def _given_factors(init: Any, values: Tensor, rank: int, fixed: list[int]) -> list[Tensor]:
    """The factors in `init` as (1 or N, side, R), or none if it names a method."""
    count, *sides = values.shape
    if len(fixed) == len(sides):
        raise ValueError("fixed_modes names every mode, which leaves nothing to fit.")
    if isinstance(init, str) and init in ("svd", "random"):
        if fixed:
            raise ValueError("fixed_modes needs the factors to keep. Pass them as init.")
        return []
    factors = getattr(init, "factors", init)
    if isinstance(factors, str) or not isinstance(factors, Sequence):
        shown = repr(init) if isinstance(init, str) else type(init).__name__
        raise ValueError(f"init must be 'svd', 'random', a fit or a list of factors, not {shown}.")
    if len(factors) == 2 and isinstance(factors[1], Sequence):  # (weights, factors)
        factors = factors[1]

    given = [_as_tensor(factor, values) for factor in factors]
    shapes = [tuple(factor.shape) for factor in given]
    if len(given) != len(sides) or any(
        shape[-2:] != (side, rank) or shape[:-2] not in ((), (1,), (count,))
        for shape, side in zip(shapes, sides, strict=True)
    ):
        raise ValueError(
            f"init needs factors of the shapes {[(side, rank) for side in sides]}, each with or "
            f"without a first axis of {count}, not {shapes}."
        )
    dtype = torch.promote_types(values.dtype, torch.float32)
    for mode, factor in enumerate(given):
        if factor.is_complex() or not factor.to(dtype).isfinite().all():
            raise ValueError(f"init's factor of mode {mode} must be real and finite.")
        given[mode] = factor.to(dtype).reshape(-1, *factor.shape[-2:])
        if mode in fixed and not given[mode].any(1).all():
            raise ValueError(f"The fixed factor of mode {mode} has a column of zeros. Remove it.")
    return given


def _measure_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's norm as two factors, whose product might overflow."""
    peaks = rows.abs().amax(-1, keepdim=True)
    return peaks, (rows / peaks).norm(dim=-1, keepdim=True)


@dataclass(frozen=True, eq=False, repr=False)
class RankScan:
    """What `scan_ranks` found. Each field is a dictionary by rank. Print it to see a table.

    Args:
        fits: The best fit to all observed values, as `(weights, [A, B, C, ...])`.
        errors: That fit's relative error.
        held_out_errors: The relative error on the held-out values of a fit that did not see them.
        agreements: From 0 to 1, the median over the other restarts of how well their components
            match the best fit's. A component's match is the product of its columns' cosines. With
            one restart it is NaN.
        converged: Whether the best fit converged within the limit on sweeps.
    """

    fits: Mapping[int, tuple[Any, list[Any]]]
    errors: Mapping[int, float]
    held_out_errors: Mapping[int, float]
    agreements: Mapping[int, float]
    converged: Mapping[int, bool]

    @property
    def ranks(self) -> list[int]:
        """The ranks that were fitted, in rising order."""
        return list(self.fits)

    @property
    def suggested(self) -> int:
        """The lowest rank whose held-out error exceeds the least by at most 1% and 0.0001."""
        enough = _MARGIN * min(self.held_out_errors.values()) + _ROUNDING
        return next(rank for rank, error in self.held_out_errors.items() if error <= enough)

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Draw the errors and the agreement against the rank.

        Args:
            path: A file to save the figure to. Without one, `matplotlib.pyplot.show()` shows it.
        """
        from matplotlib import pyplot, ticker

        figure, (upper, lower) = pyplot.subplots(
            2, sharex=True, height_ratios=(2, 1), layout="constrained"
        )
        upper.plot(self.ranks, list(self.errors.values()), "o-", label="Fitted values")
        upper.plot(self.ranks, list(self.held_out_errors.values()), "s-", label="Held-out values")
        lower.plot(self.ranks, list(self.agreements.values()), "o-")
        for axes in (upper, lower):
            axes.axvline(self.suggested, color="grey", linestyle=":", label="Suggested rank")
        # A rank that overfits badly must not flatten the rest.
        top = 1.1 * min(1, max(*self.errors.values(), *self.held_out_errors.values()))
        upper.set(ylabel="Relative error", ylim=(0, top or 1))
        upper.legend()
        lower.set(xlabel="Rank", ylabel="Agreement", ylim=(0, 1.05))
        lower.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure

    def __repr__(self) -> str:
        lines = ["Rank    Error  Held-out error  Agreement  Converged"]
        lines += [
            f"{rank:4}  {self.errors[rank]:7.4f}  {self.held_out_errors[rank]:14.4f}  "
            f"{self.agreements[rank]:9.2f}  {'yes' if self.converged[rank] else 'no':>9}"
            for rank in self.ranks
        ]
        lines.append(f"Suggested rank: {self.suggested}.")
        if self.suggested == self.ranks[-1]:
            lines[-1] += " It is the highest that was tried, so a higher one may predict better."
        return "\n".join(lines)


def scan_ranks(
    tensor: Any,
    ranks: Iterable[int],
    restarts: int = 10,
    mask: Any = None,
    non_negative: bool | Iterable[int] = False,
    *,
    held_out: float = 0.1,
    sweeps: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> RankScan:
    """Fit one tensor at each of several ranks, and suggest the rank that predicts it best.

    Each rank is fitted to all observed values. It is also fitted, with up to four restarts, without
    a random share of them, and scored on that share.

    Args:
        tensor: A tensor, NumPy array or masked array of three to six modes, with no batch axis.
        ranks: The ranks to try, such as `range(1, 9)`.
        restarts: The number of fits at each rank.
        mask: As for `parafac`.
        non_negative: As for `parafac`.
        held_out: The share of the observed values to score on, from 0.01 to 0.5.
        sweeps: As for `parafac`.
        tolerance: As for `parafac`.
        seed: The seed of the random starts and of the held-out values.
        progress: Whether to show a progress bar on standard error, in a terminal or a notebook.
    """
    from rich.console import Console
    from rich.progress import track

    if not isinstance(tensor, Tensor | np.ndarray):
        raise TypeError(f"tensor must be a tensor or a NumPy array, not {type(tensor).__name__}.")
    if not MIN_ORDER <= tensor.ndim <= MAX_ORDER:
        raise ValueError(
            f"scan_ranks takes one tensor of {MIN_ORDER} to {MAX_ORDER} modes, with no batch axis, "
            f"not the shape {tuple(tensor.shape)}."
        )
    if not isinstance(ranks, Iterable) or not (ranks := sorted({check_rank(x) for x in ranks})):
        raise ValueError("ranks must list at least one rank, as range(1, 9) does.")
    non_negative = list(non_negative) if isinstance(non_negative, Iterable) else non_negative
    check_dense(tensor)  # before it is indexed
    whole, options = Observed.of(tensor[None], mask), fit_options(sweeps, tolerance, seed)
    training, hidden = _hold_out(whole, check_number(held_out, "held_out", 0.01, 0.5), seed)

    fits, errors, held_out_errors, agreements, converged = {}, {}, {}, {}, {}
    console = Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    for rank in track(ranks, "Ranks", console=console, transient=True) if is_shown else ranks:
        every = fit_restarts(whole, rank, options, non_negative, "svd", restarts)
        best = every.best()
        fits[rank] = (best._as_numpy() if isinstance(tensor, np.ndarray) else best)[0]
        errors[rank], converged[rank] = best.errors.item(), best.converged.item()
        agreements[rank] = _agreement(every)
        few = min(restarts, _HELD_OUT_RESTARTS)
        guess = fit_restarts(training, rank, options, non_negative, "svd", few).best().to_tensor()
        held_out_errors[rank] = _relative_error(guess.take(hidden), whole.values.take(hidden))
    return RankScan(fits, errors, held_out_errors, agreements, converged)


def _hold_out(whole: Observed, share: float, seed: int) -> tuple[Observed, Tensor]:
    """The tensor without a share of its observed values, and the flat positions of those."""
    values = whole.values
    mask = values.new_ones(values.shape, dtype=torch.bool)
    mask = mask if whole.mask is None else mask.copy_(whole.mask)
    places = mask.flatten().nonzero().flatten()
    if len(places) < 2:
        raise ValueError("The tensor has one observed value, which leaves none to hold out.")
    drawn = torch.randperm(len(places), generator=torch.Generator().manual_seed(int(seed)))
    hidden = places[drawn[: max(1, round(share * len(places)))].to(places.device)]
    mask.view(-1)[hidden] = False
    return Observed(values, mask), hidden


def _relative_error(guess: Tensor, truth: Tensor) -> float:
    guess, truth = guess.cpu().double(), truth.cpu().double()
    peak = truth.abs().max().item() or 1
    return ((guess - truth) / peak).norm().item() / ((truth / peak).norm().item() or 1)


def _agreement(fits: Restarts) -> float:
    """Components are paired greedily, the best match first."""
    best, (_, restarts, rank) = int(fits.errors.argmin()), fits.weights.shape
    if restarts == 1:
        return float("nan")
    cosines = torch.stack([rows[0] @ rows[0, best].mT for rows in fits.by_mode(fits.rows).values()])
    matches = np.delete(cosines.prod(0).abs().cpu().double().numpy(), best, axis=0)
    others, total = np.arange(restarts - 1), np.zeros(restarts - 1)
    for _ in range(rank):
        row, column = np.divmod(matches.reshape(len(others), -1).argmax(1), rank)
        total += matches[others, row, column]
        matches[others, row] = matches[others, :, column] = -1
    return min(1.0, float(np.median(total)) / rank)

"""Finds the fastest way for TensorLy's `parafac` to reach a PSNR."""

import itertools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorly
import torch
from tensorly.decomposition import parafac
from torch import Tensor

from bench.rig import Rig, Work
from tests.oracle import tensorly_pixels
from tests.photos import psnr

_SWEEPS = (70, 150)  # the first usually suffices
_NEVER_CONVERGED = -1  # a `tol` that computes the error, which line search and callbacks need


class Setting(NamedTuple):
    backend: str
    dtype: str
    init: str
    linesearch: bool


class Rival(NamedTuple):
    name: str
    work: Work
    psnr: float


class _Outcome(NamedTuple):
    """The best sorts first."""

    shortfall: float  # dB
    seconds: float  # an image
    sweeps: int
    psnr: float


def fastest_parafac(rig: Rig, images: Tensor, rank: int, level: float) -> Rival:
    """The usual winner runs on all images. Others challenge it on a few, and their best on all."""
    libraries = [("numpy", "float32"), ("numpy", "float64"), ("pytorch", "float32")]
    choices = itertools.product((True, False), ("svd", "random"), libraries[2 * rig.on_gpu :])
    first, *others = (Setting(*library, init, search) for search, init, library in choices)

    def trace(setting: Setting, count: int, limit: float, most: int = _SWEEPS[-1]) -> np.ndarray:
        return _trace(rig, setting, images[:count], rank, 2 if rig.quick else most, limit)

    for most in _SWEEPS:
        curves = trace(first, len(images), math.inf, most)
        outcomes = {first: _outcome(curves, level)}
        if outcomes[first].shortfall == 0:
            break
    few = max(1, len(images) // 4)
    limit, few_level = curves[:few, outcomes[first].sweeps - 1].mean(0)
    challenger = None
    for setting in others:
        trial = _outcome(trace(setting, few, limit), few_level)
        if trial.shortfall == 0 and trial.seconds < limit:
            challenger, limit = setting, trial.seconds
    if challenger:
        curves = trace(challenger, len(images), 1.5 * outcomes[first].seconds)
        outcomes[challenger] = _outcome(curves, level)

    best = min(outcomes, key=outcomes.__getitem__)
    sweeps, inputs = outcomes[best].sweeps, _inputs(rig, best, images)
    search = ", line search" * best.linesearch
    return Rival(
        f"TensorLy, {best.backend} {best.dtype}, {best.init}{search}, {sweeps} sweeps",
        lambda: [_fit(best, image, rank, sweeps) for image in inputs],
        outcomes[best].psnr,
    )


def usual_parafac(rig: Rig, images: Tensor, rank: int, sweeps: int) -> Work:
    """The usual winner without the search, so that it does the same work in every run."""
    setting = Setting("numpy", "float32", "svd", linesearch=True)
    inputs = _inputs(rig, setting, images)
    return lambda: [_fit(setting, image, rank, 2 if rig.quick else sweeps) for image in inputs]


def _outcome(curves: np.ndarray, level: float) -> _Outcome:
    """At the first sweep whose mean PSNR reaches `level`, or else at the best."""
    seconds, psnrs = curves.mean(0).T
    place = int(np.minimum(psnrs, level).argmax())
    reached = float(psnrs[place])
    return _Outcome(max(0, level - reached), float(seconds[place]), place + 1, reached)


def _trace(
    rig: Rig, setting: Setting, images: Tensor, rank: int, sweeps: int, limit: float
) -> np.ndarray:
    """(images, sweeps, 2): seconds so far and PSNR. The first image stops at `limit` seconds."""
    inputs = _inputs(rig, setting, images)
    _fit(setting._replace(init="random"), inputs[0], rank, 1)  # warms up
    curves = []
    for image, tensor in zip(images, inputs, strict=True):
        history = _history(setting, tensor, rank, sweeps, limit)
        sweeps, limit = len(history), math.inf
        curves.append([(at, psnr(image[None], _pixels(factors)[None])) for at, factors in history])
    return np.array([curve[:sweeps] for curve in curves])


def _history(
    setting: Setting, image: Any, rank: int, sweeps: int, limit: float
) -> list[tuple[float, list[Any]]]:
    history = []

    def record(fit: Any, error: Any) -> bool:
        float(error)  # waits for a GPU
        history.append((time.perf_counter() - start, list(fit.factors)))  # sweeps make new arrays
        return history[-1][0] > limit

    start = time.perf_counter()
    _fit(setting, image, rank, sweeps, record)
    return history[1:]  # the first call comes before any sweep


def _fit(
    setting: Setting, image: Any, rank: int, sweeps: int, callback: Callable | None = None
) -> Any:
    with tensorly.backend_context(setting.backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to compute SVD with n_eigenvecs")
        return parafac(
            image,
            rank,
            n_iter_max=sweeps,
            init=setting.init,
            linesearch=setting.linesearch,
            tol=_NEVER_CONVERGED if setting.linesearch or callback else 0,
            random_state=0,
            callback=callback,
        )


def _inputs(rig: Rig, setting: Setting, images: Tensor) -> list[Any]:
    floats = images.to(rig.device, getattr(torch, setting.dtype))
    return list(floats.numpy() if setting.backend == "numpy" else floats)


def _pixels(factors: list[Any]) -> Tensor:
    arrays = [torch.as_tensor(factor).cpu().double().numpy() for factor in factors]
    return tensorly_pixels(None, arrays)

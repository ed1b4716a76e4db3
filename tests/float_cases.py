"""Float tensors for the tests and benchmarks of `parafac`, and a store that holds some."""

import itertools

import numpy as np
import torch
from torch.nn import functional

from tdmer import ops
from tdmer.ops._twin_float import khatri_rao
from tests.photos import photo_crops


def planted(count, shape, rank, noise=0.0, seed=0):
    """Signed tensors of exactly this rank, plus noise of this relative size."""
    generator = torch.Generator().manual_seed(seed)
    factors = [torch.randn(count, side, rank, generator=generator) for side in shape]
    modes = "ijklmo"[: len(shape)]
    tensors = torch.einsum(",".join(f"n{x}r" for x in modes) + f"->n{modes}", *factors).contiguous()
    return tensors + noise * rank**0.5 * torch.randn(tensors.shape, generator=generator)


def planted_parts(count, shape, weights, noise, kind="signed", seed=0):
    """float64 NumPy tensors, and their factors as (N, side, R) with unit columns.

    `kind` is "signed", "positive", or "collinear", whose columns have cosines near 0.7.
    """
    random, factors = np.random.RandomState(seed), []
    for side in shape:
        factor = random.standard_normal((count, side, len(weights)))
        if kind == "collinear":
            factor += 1.5 * random.standard_normal((count, side, 1))
        factor = np.abs(factor) if kind == "positive" else factor
        factors.append(factor / np.linalg.norm(factor, axis=1, keepdims=True))
    rows = khatri_rao(*(torch.from_numpy(factor).mT for factor in factors)).numpy()
    tensors = np.asarray(weights) @ rows
    size = noise * np.sqrt(np.square(tensors).mean(1, keepdims=True))
    return (tensors + size * random.standard_normal(tensors.shape)).reshape(count, *shape), factors


def factor_match(found, wanted):
    """The mean product of the columns' cosines, under the best pairing of the components."""
    cosines = 1
    for pair in zip(found, wanted, strict=True):
        a, b = (torch.as_tensor(x).cpu().double() for x in pair)
        cosines = cosines * (functional.normalize(a, dim=0).T @ functional.normalize(b, dim=0))
    rank = len(cosines)
    pairings = torch.tensor(list(itertools.permutations(range(rank))))
    return cosines.abs()[torch.arange(rank), pairings].mean(1).max().item()


def observed(shape, share=0.7, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < share


def feature_maps(count, shape):
    """What a small untrained network makes of photos: sparse, smooth and not negative."""
    channels, height, width = shape
    generator = torch.Generator().manual_seed(0)
    maps = photo_crops(count, (3, 8 * height, 8 * width)).float()
    for outputs, side in ((16, 3), (32, 3), (64, 3), (channels, 1)):
        weights = torch.randn(outputs, maps.shape[1], side, side, generator=generator)
        maps = functional.conv2d(maps, weights, stride=(side + 1) // 2, padding=side // 2)
        maps = functional.instance_norm(maps).relu()
    return maps.contiguous()


def relative_errors(fits, tensors):
    fits, tensors = (x.cpu().double().flatten(1) for x in (fits, tensors))
    return (fits - tensors).norm(dim=1) / tensors.norm(dim=1)


def store_of(raw, codes):
    """One class with the label 7. A spare first byte leaves nothing aligned."""
    shape = tuple(raw.shape[1:])
    halves = raw.half().contiguous().flatten().view(torch.uint8)
    arena = torch.cat([codes.new_zeros(1), halves, codes.flatten()])
    classes = torch.tensor([[7, 0, len(raw), 1, 0, 1 + len(halves)]], device=codes.device)
    rank = codes.shape[1] // ops.float_code_bytes(shape, 1)
    return ops.Store(arena, classes, len(raw) + len(codes), shape, ops.Decoder(rank))

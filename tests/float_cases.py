"""Float tensors for the tests and benchmarks of `parafac`, and a store that holds some."""

import torch
from torch.nn import functional

from tdmer import ops
from tests.photos import photo_crops


def planted(count, shape, rank, noise=0.0, seed=0):
    """Signed tensors of exactly this rank, plus noise of this relative size."""
    generator = torch.Generator().manual_seed(seed)
    factors = [torch.randn(count, side, rank, generator=generator) for side in shape]
    tensors = torch.einsum("nir,njr,nkr->nijk", *factors).contiguous()
    return tensors + noise * rank**0.5 * torch.randn(tensors.shape, generator=generator)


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

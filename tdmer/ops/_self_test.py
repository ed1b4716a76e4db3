"""The tiny comparison with the twin that a device's kernels pass before their first use."""

import math

import torch
from torch import Tensor

from tdmer.ops._backend import Backend
from tdmer.ops._layout import Batch, BatchInputs, Store, code_bytes
from tdmer.ops._recipe import recipe_for
from tdmer.ops._twin_backend import TwinBackend

_SHAPE, _RANK, _SWEEPS, _COUNT = (3, 32, 32), 12, 4, 2
_CPU = torch.device("cpu")


def compare_with_twin(backend: Backend, device: torch.device) -> str | None:
    """Why `backend` cannot be trusted on `device`, or None if it can."""
    twin = TwinBackend()
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(
        256, (_COUNT, *_SHAPE), generator=generator, dtype=torch.uint8, device=_CPU
    )
    try:
        codes, errors = (tensor.cpu() for tensor in _encode(backend, images.to(device)))
        decoded, batch = (
            tensor.cpu() for tensor in _decode(backend, images.to(device), codes.to(device))
        )
    except RuntimeError as error:
        return f"the {backend.name} kernels failed ({error})"
    twin_decoded, twin_batch = _decode(twin, images, codes)
    for op, agrees in (
        ("encode", torch.allclose(errors, _encode(twin, images)[1], rtol=0.02)),
        ("reconstruct", torch.allclose(decoded.float(), twin_decoded.float(), rtol=0, atol=1)),
        ("batch", torch.allclose(batch, twin_batch, rtol=0, atol=1.01)),
    ):
        if not agrees:
            return f"the {backend.name} {op} kernel disagrees with the torch reference"
    return None


def _encode(backend: Backend, images: Tensor) -> tuple[Tensor, Tensor]:
    codes = images.new_zeros(_COUNT, code_bytes(_SHAPE, _RANK))
    errors = images.new_zeros(_COUNT, dtype=torch.float32)
    backend.encode(images, recipe_for(_SHAPE, _RANK, _SWEEPS, images.device), codes, errors)
    return codes, errors


def _decode(backend: Backend, images: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The codes' images, and a cropped batch of one raw, two coded and one new image."""
    decoded = torch.zeros_like(images)
    backend.reconstruct(codes, None, decoded)

    positions = torch.arange(4, device=images.device)
    arena = torch.cat([images[0].flatten(), codes.flatten()])
    classes = positions.new_tensor([[0, 0, 1, 0, math.prod(_SHAPE)]])
    crops = positions.new_tensor([[-2, 3, *_SHAPE[1:], 1]] * len(positions)).int()
    store = Store(arena, classes, 1 + _COUNT, _SHAPE, _RANK)
    inputs = BatchInputs(
        store, positions, images, positions[:_COUNT], crops, None, [1.0] * 3, [0.0] * 3
    )
    pixels = images.new_zeros(len(positions), *_SHAPE, dtype=torch.float32)
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    backend.batch(inputs, Batch(pixels, torch.zeros_like(positions), positions.char()))
    return decoded, pixels

"""The tiny comparison with the twin that a device's kernels pass before their first use."""

import torch
from torch import Tensor

from tdmer.ops._backend import Backend
from tdmer.ops._layout import (
    Batch,
    BatchInputs,
    Decoder,
    ImageShape,
    Store,
    code_bytes,
    image_shape,
)
from tdmer.ops._recipe import recipe_for
from tdmer.ops._twin_backend import TwinBackend

# Tuned shapes without and with a work space and extra shared memory, and a general one.
_CASES = (((3, 32, 32), 12), ((3, 64, 64), 24), ((2, 37, 21), 5))
_COUNT, _SWEEPS = 2, 3
_TOLERANCES = {"encode": 0.01, "quantize": 0, "reconstruct": 1, "batch": 1.01}


def compare_with_twin(backend: Backend, device: torch.device) -> str | None:
    """Why `backend` cannot be trusted on `device`, or None if it can."""
    generator = torch.Generator().manual_seed(0)
    for shape, rank in _CASES:
        size = (_COUNT, *shape)
        images = torch.randint(256, size, generator=generator, dtype=torch.uint8, device="cpu")
        # Factors that are whole levels already, so that no backend meets a tie in rounding them.
        levels = torch.randint(
            -127, 128, (_COUNT, rank, sum(shape)), generator=generator, device="cpu"
        )
        levels[:, :, [0, shape[0], -1]] = 127
        factors = levels.float() / 32
        expected = _run_ops(TwinBackend(), images, factors)
        try:
            actual = _run_ops(backend, images.to(device), factors.to(device))
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels
        except RuntimeError as error:
            return f"the {backend.name} kernels failed ({error})"
        for op, tolerance in _TOLERANCES.items():
            if not torch.allclose(actual[op], expected[op], rtol=0, atol=tolerance):
                return f"the {backend.name} {op} kernel disagrees with the torch reference"
    return None


def _run_ops(backend: Backend, images: Tensor, factors: Tensor) -> dict[str, Tensor]:
    """Each op's result, as floats on the CPU."""
    shape, rank = image_shape(images), factors.shape[1]
    codes, errors = images.new_zeros(_COUNT, code_bytes(shape, rank)), factors.new_zeros(_COUNT)
    decoded = torch.zeros_like(images)
    backend.encode(images, recipe_for(shape, rank, _SWEEPS, images.device), codes, errors)
    backend.quantize(factors, shape, codes)
    backend.reconstruct(codes, None, decoded)
    batch = _run_batch(backend, images, codes, shape, rank)
    results = (errors, codes, decoded, batch)
    return {op: result.float().cpu() for op, result in zip(_TOLERANCES, results, strict=True)}


def _run_batch(
    backend: Backend, images: Tensor, codes: Tensor, shape: ImageShape, rank: int
) -> Tensor:
    """A raw image, two coded ones and a new one, with their labels and kinds. One is resized."""
    positions = torch.arange(4, device=images.device)
    arena = torch.cat([images[0].flatten(), codes.flatten()])
    classes = positions.new_tensor([[7, 0, 1, 0, 0, images[0].numel()]])
    crops = positions.new_tensor([[-2, 3, *shape[1:], 1], [1, 2, 16, 12, 0]] * 2).int()
    store = Store(arena, classes, 1 + _COUNT, shape, Decoder(rank))
    scale, bias = [1.0] * shape[0], [0.0] * shape[0]
    inputs = BatchInputs(store, positions, images, positions[:_COUNT], crops, None, scale, bias)
    pixels = images.new_zeros(len(positions), *shape[1:], shape[0], dtype=torch.float32)
    out = Batch(pixels.permute(0, 3, 1, 2), torch.zeros_like(positions), positions.char())
    backend.batch(inputs, out)
    return torch.cat([pixels.flatten(), 2 * out.labels, 2 * out.kinds])  # beyond the tolerance

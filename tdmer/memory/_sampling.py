"""A memory's random draws: positions and augmentation, from its seed and its counter."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from tdmer.ops import Augment, Draws, ImageShape, check_integer


def generator_at(seed: int, counter: int) -> torch.Generator:
    """The generator for draw number `counter`. Each DataLoader worker gets a different one."""
    worker = get_worker_info()
    start = _stream_start(seed) if worker is None else _stream_start(seed, worker.seed)
    # torch's CPU generator uses 32 bits of its seed; an odd step visits all before repeating.
    return torch.Generator("cpu").manual_seed((start + counter * 0x9E3779B1) % 2**32)


def draw_positions(count: int, exemplars: int, generator: torch.Generator) -> Tensor:
    count = check_integer(count, "count", 0)
    if exemplars == 0:
        raise ValueError("Cannot sample from an empty memory. Add images first.")
    return torch.randint(exemplars, (count,), generator=generator, device="cpu")


def draw_augmentation(
    augment: Augment | None, count: int, shape: ImageShape, generator: torch.Generator
) -> Draws | None:
    if not (isinstance(augment, Augment) and augment.is_random):
        return None
    return augment.draw(count, shape[1:], generator)


@lru_cache(maxsize=1024)
def _stream_start(seed: int, *branch: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=branch).generate_state(1)[0])

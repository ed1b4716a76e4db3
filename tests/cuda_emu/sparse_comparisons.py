"""Runs a SparseTucker op on the emulated kernels and on the CPU's, and asserts that they agree.

The twin is too slow for this many comparisons. tests/ops/test_sparse.py holds both to it.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmer.ops import _sparse_codes as codes
from tdmer.ops import _sparse_format as f
from tdmer.ops._backend import Backend
from tdmer.ops._backends import cpu_backend, use_backend
from tdmer.ops._layout import Decoder, ImageShape, Spans, SparseDecoded, Store
from tests.cuda_emu.comparisons import assert_same_pixels, compare_batch_from, emulated
from tests.photos import photo_crops


class Case(NamedTuple):
    shape: ImageShape
    count: int = 3
    inverse_step: int = 2990

    def __str__(self) -> str:
        return "x".join(map(str, (self.count, *self.shape))) + f"-{self.inverse_step}"


def oracle() -> Backend:
    return cpu_backend("baseline")


@functools.cache
def images_of(case: Case) -> Tensor:
    """Photos. The last has a patch of noise, whose edge no context expects, so tokens escape."""
    images = photo_crops(case.count, case.shape)
    images[-1, :, :9, :16].random_(256, generator=torch.Generator().manual_seed(0))
    return images


@functools.cache
def codes_of(case: Case) -> Spans:
    with use_backend(oracle()):
        data, sizes = codes.encode_sparse(images_of(case), case.inverse_step)
    return Spans(data, sizes.cumsum(0) - sizes, sizes.cumsum(0))


def compare_encode(case: Case) -> None:
    """The same bytes, and none past a stream's length."""

    def run(backend: Backend) -> tuple[Tensor, Tensor]:
        lengths = torch.full((case.count, f.stream_count(case.shape)), -1, dtype=torch.int32)
        slots = torch.full((*lengths.shape, f.stream_capacity(case.shape)), 77, dtype=torch.uint8)
        backend.sparse_encode(images_of(case), case.inverse_step, slots, lengths)
        return slots, lengths

    (slots, lengths), (expected, expected_lengths) = run(emulated()), run(oracle())
    assert torch.equal(lengths, expected_lengths)
    is_used = torch.arange(slots.shape[2]) < lengths[..., None]
    assert torch.equal(slots, expected.where(is_used, 77))


def compare_decode(case: Case, spans: Spans | None = None) -> Tensor:
    """Of the case's own codes, or of others of its shape. Returns which are damaged."""
    spans = spans or codes_of(case)
    count = len(spans.starts)

    def run(backend: Backend) -> SparseDecoded:
        out = SparseDecoded(
            torch.full((count, *case.shape), 77, dtype=torch.uint8),
            torch.zeros(count, dtype=torch.bool),
            torch.zeros(count, *f.padded_shape(case.shape), dtype=torch.int32),
        )
        backend.sparse_decode(spans, case.inverse_step, out)
        return out

    actual, expected = run(emulated()), run(oracle())
    assert torch.equal(actual.damaged, expected.damaged)
    is_sound = ~expected.damaged
    assert torch.equal(actual.levels[is_sound], expected.levels[is_sound])
    assert_same_pixels(actual.images[is_sound], expected.images[is_sound])
    return actual.damaged


def compare_batch(
    case: Case,
    crops: list[list[int]] | None,
    dtype: torch.dtype = torch.float32,
    size: tuple[int, int] | None = None,
    sources: list[int] | None = None,
    divisors: list[int] | None = None,
) -> None:
    """By default, each crop of two coded images, a raw, a new and a missing one."""
    images, (data, starts, stops) = images_of(case), codes_of(case)
    if divisors:
        data = torch.from_numpy(np.insert(data.numpy(), starts.numpy(), divisors))
        stops = stops + torch.arange(1, case.count + 1)
    parts = [images.new_zeros(1), images[0].flatten(), stops.int().view(torch.uint8), data]
    offsets = torch.tensor([len(part) for part in parts]).cumsum(0).tolist()
    classes = torch.tensor([[41, 0, 1, *offsets[:3]]])
    decoder = Decoder(inverse_step=case.inverse_step, graded=bool(divisors))
    store = Store(torch.cat(parts), classes, 1 + case.count, case.shape, decoder)
    sources = sources or [1, case.count, 0, store.stored, -1]
    compare_batch_from(store, images, sources, crops, dtype, size, oracle())

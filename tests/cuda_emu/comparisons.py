"""Runs one op on the emulated kernels and on the twin, and asserts that they agree."""

import functools
import math
from typing import NamedTuple

import skimage.data
import torch
from torch import Tensor

from tdmer import _native
from tdmer.ops._backend import Backend, TwinBackend
from tdmer.ops._layout import Batch, BatchInputs, Decoder, ImageShape, Store, code_bytes, recipe_for
from tdmer.ops._native_backend import NativeBackend
from tests.cuda_emu import emulator
from tests.policy_cases import on_twin, random_case

TWIN = TwinBackend()


class Case(NamedTuple):
    shape: ImageShape
    rank: int
    count: int = 3
    sweeps: int = 5  # few, but with an extrapolation

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f"-r{self.rank}"


TUNED = (Case((3, 32, 32), 12), Case((3, 64, 64), 24), Case((3, 224, 224), 80, count=2))


@functools.cache
def emulated() -> NativeBackend:
    return NativeBackend("emulated", _native.Kernels(emulator.load().table_address))


@functools.cache
def photos(case: Case) -> Tensor:
    """Different parts of a photograph, mirrored where it is too small."""
    channels, height, width = case.shape
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)
    photo = torch.cat([photo, 255 - photo[:1]])[:channels]
    for side in (1, 2):
        photo = torch.cat([photo, photo.flip(side), photo], dim=side)
    corners = [(90 + 37 * i, 170 + 23 * i) for i in range(case.count)]
    return torch.stack([photo[:, y : y + height, x : x + width] for y, x in corners])


def fit(backend: Backend, case: Case) -> Tensor:
    factors = torch.full((case.count, case.rank, sum(case.shape)), math.nan)
    recipe = recipe_for(case.shape, case.rank, case.sweeps, factors.device)
    backend.cp_als(photos(case), recipe, factors)
    return factors


def encode(backend: Backend, case: Case) -> tuple[Tensor, Tensor]:
    codes = torch.zeros(case.count, code_bytes(case.shape, case.rank), dtype=torch.uint8)
    errors = torch.full((case.count,), math.nan)
    recipe = recipe_for(case.shape, case.rank, case.sweeps, codes.device)
    backend.encode(photos(case), recipe, codes, errors)
    return codes, errors


def decode(backend: Backend, case: Case, codes: Tensor) -> Tensor:
    images = torch.full((len(codes), *case.shape), 77, dtype=torch.uint8)
    backend.reconstruct(codes, None, images)
    return images


twin_fit = functools.cache(functools.partial(fit, TWIN))
twin_encode = functools.cache(functools.partial(encode, TWIN))


def compare_cp_als(case: Case) -> None:
    def product(factors: Tensor) -> Tensor:
        a, b, c = factors.double().split(list(case.shape), dim=2)
        return torch.einsum("nrc,nrh,nrw->nchw", a, b, c)

    difference = product(fit(emulated(), case)) - product(twin_fit(case))
    assert difference.square().mean().sqrt() < 0.1  # grey levels


def compare_encode(case: Case, **settings: int | str) -> Tensor:
    """The codes are as good as the twin's, and the reported errors are the codes' own."""
    with emulator.load().configured(**settings):
        codes, errors = encode(emulated(), case)
    pixels = photos(case).flatten(1).double()
    norms = pixels.norm(dim=1).clamp_min(1)
    one_level = 1 / norms.min().item()  # in one pixel, which matters only to tiny images
    torch.testing.assert_close(errors, twin_encode(case)[1], rtol=0.02, atol=one_level)

    for decoder, tolerance in ((TWIN, 1e-2), (emulated(), 1e-6)):
        residual = pixels - decode(decoder, case, codes).flatten(1)
        expected = residual.norm(dim=1) / norms
        torch.testing.assert_close(errors.double(), expected, rtol=tolerance, atol=0)
    return codes


def compare_reconstruct(case: Case) -> None:
    codes = twin_encode(case)[0]
    assert_same_pixels(decode(emulated(), case, codes), decode(TWIN, case, codes))


def padded_crops(shape: ImageShape) -> list[list[int]]:
    _, height, width = shape
    return [[top, left, height, width, top % 2] for top, left in ((-4, 3), (1, -2), (0, 0))]


def resized_crops(shape: ImageShape) -> list[list[int]]:
    """Enlarged, shrunk, resized along one axis only, and wholly outside the image."""
    _, height, width = shape
    return [
        [height // 3, width // 5, height // 2 + 1, width // 2 + 3, 1],
        [-7, -3, height + 19, 2 * width, 0],
        [2, -1, height, width - 1, 1],
        [height + 40, -2 * width, 9, 5, 0],
    ]


def compare_batch(
    case: Case,
    crops: list[list[int]] | None,
    dtype: torch.dtype = torch.float32,
    size: tuple[int, int] | None = None,
) -> None:
    """Each crop of a raw, a coded, a new and a missing image."""
    images = photos(case)
    arena = torch.cat([images.new_zeros(1), images[0].flatten(), twin_encode(case)[0].flatten()])
    classes = torch.tensor([[41, 0, 1, 1, 0, 0], [-5, 1, 0, 0, 0, 1 + images[0].numel()]])
    store = Store(arena, classes, 1 + case.count, case.shape, Decoder(case.rank))
    compare_batch_from(store, images, [0, case.count, store.stored + 1, -1], crops, dtype, size)


def compare_batch_from(
    store: Store,
    new_images: Tensor,
    sources: list[int],
    crops: list[list[int]] | None,
    dtype: torch.dtype = torch.float32,
    size: tuple[int, int] | None = None,
    oracle: Backend = TWIN,
) -> None:
    """Each crop of the image at each of the positions in `sources`."""
    channels = store.shape[0]
    positions = torch.tensor(sources).repeat(len(crops) if crops else 1)
    inputs = BatchInputs(
        store,
        positions,
        new_images.contiguous(memory_format=torch.channels_last),
        torch.arange(len(new_images)) + 100,
        crops and torch.tensor(crops, dtype=torch.int32).repeat_interleave(len(sources), dim=0),
        torch.linspace(1.23457, 0.81131, len(positions)),
        [1.0, 0.5, -0.75, 0.25][:channels],
        [3.0, -20.0, 9.0, 0.0][:channels],
    )

    def run(backend: Backend) -> Batch:
        pixels = torch.full((len(positions), *(size or store.shape[1:]), channels), 77, dtype=dtype)
        labels = torch.full_like(positions, 77)
        out = Batch(pixels.permute(0, 3, 1, 2), labels, labels.to(torch.int8))
        backend.batch(inputs, out)
        return out

    actual, expected = run(emulated()), run(oracle)
    assert torch.equal(actual.labels, expected.labels)
    assert torch.equal(actual.kinds, expected.kinds)
    assert_same_pixels(actual.images, expected.images)


def assert_same_pixels(actual: Tensor, expected: Tensor) -> None:
    """Float32 takes a rare pixel across a tie, which brightness and rounding then widen."""
    difference = (actual.float() - expected.float()).abs()
    assert difference.max() <= 2
    assert (difference > 0.01).float().mean() < 0.002


@functools.cache
def _policy_case(size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    images, transforms = random_case(size, count=13)
    return images, transforms, on_twin(images, transforms)


def compare_policy(size: tuple[int, int]) -> None:
    images, transforms, expected = _policy_case(size)
    actual = torch.full_like(expected, -1)
    emulated().policy(images, transforms, [1.0] * 3, [0.0] * 3, actual)
    assert torch.equal(actual, expected)

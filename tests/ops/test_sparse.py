"""SparseTucker's ops on every backend, against the twin."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdmer
from tdmer import _native
from tdmer.ops import _sparse_codes as codes
from tdmer.ops._backends import TWIN, cpu_backend, use_backend
from tdmer.ops._sparse_format import native_tables_on, tables_on
from tests.photos import photo_crops, psnr

COARSE, USUAL, FINEST = 683, 2990, 1 << 14
CASES = [
    ((3, 32, 32), USUAL),
    ((3, 32, 32), FINEST),
    ((1, 1, 1), USUAL),
    ((2, 75, 41), COARSE),
    ((4, 16, 50), FINEST),
    ((6, 33, 17), USUAL),
    ((5, 177, 9), FINEST),  # six strips: more than the CPU reads side by side
]


def hard_images(shape):
    """Photos, noise, the two extremes, and the edges and checks that give the largest entries."""
    noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    rows, columns = torch.arange(shape[1])[:, None], torch.arange(shape[2])
    patterns = (rows // 16 + columns // 16) % 2, (rows + columns) % 2, (rows == 5) & (columns == 3)
    others = [noise, noise * 0, noise * 0 + 255, *(255 * x.expand(shape) for x in patterns)]
    return torch.cat([photo_crops(4, shape), torch.stack(others).byte()])


def decode(data, sizes, shape, inverse_step, device="cpu"):
    """Pixels, damage and levels, on the CPU."""
    stops = sizes.cumsum(0).to(device)
    spans = data.to(device), stops - sizes.to(device), stops
    return [x.cpu() for x in torch.ops.tdmer.sparse_decode(*spans, shape, inverse_step, True)]


@functools.cache
def by_the_twin(shape, inverse_step):
    with use_backend(TWIN):
        code = codes.encode_sparse(hard_images(shape), inverse_step)
        return code, decode(*code, shape, inverse_step)


def assert_same_pixels(actual, expected):
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1
    assert difference.sum() <= 2 + 0.01 * difference.numel()


def test_the_tables_fill_the_native_struct():
    assert len(native_tables_on(torch.device("cpu"))) == _native.sparse_tables_bytes


def test_only_the_last_state_escapes():
    """The CPU decoder tests the state instead of the symbol."""
    escapes = tables_on(torch.device("cpu")).transitions & 15 == 15
    assert escapes[:, -1].all()
    assert not escapes[:, :-1].any()


@pytest.mark.parametrize(("shape", "inverse_step"), CASES)
def test_every_backend_writes_the_same_bytes(backend, shape, inverse_step):
    (data, sizes), _ = by_the_twin(shape, inverse_step)
    images = hard_images(shape).to(backend.device, memory_format=torch.channels_last)
    own_data, own_sizes = codes.encode_sparse(images.flip(0), inverse_step)
    own = own_data.cpu().split(own_sizes.tolist())
    assert torch.equal(torch.cat(own[::-1]), data)
    assert torch.equal(own_sizes.cpu().flip(0), sizes)


@functools.cache
def many_photos_by_the_twin(inverse_step):
    images = photo_crops(40, (3, 16, 32))
    with use_backend(TWIN):
        return images, codes.encode_sparse(images, inverse_step)[0]


@pytest.mark.parametrize("inverse_step", [COARSE, USUAL, 9750])
def test_no_shortcut_in_the_search_changes_a_choice(backend, inverse_step):
    """The twin prices every extent in full, and the kernels give up on the hopeless ones."""
    images, expected = many_photos_by_the_twin(inverse_step)
    data, _ = codes.encode_sparse(images.to(backend.device), inverse_step)
    assert torch.equal(data.cpu(), expected)


@pytest.mark.parametrize(("shape", "inverse_step"), CASES)
def test_every_backend_reads_the_same_integers(backend, shape, inverse_step):
    code, (pixels, _, levels) = by_the_twin(shape, inverse_step)
    own_pixels, damaged, own_levels = decode(*code, shape, inverse_step, backend.device)
    assert not damaged.any()
    assert torch.equal(own_levels, levels)
    assert_same_pixels(own_pixels, pixels)


@pytest.mark.parametrize(("shape", "inverse_step"), CASES)
def test_the_error_is_bounded_by_the_step(shape, inverse_step):
    _, (pixels, _, _) = by_the_twin(shape, inverse_step)
    errors = (pixels.double() - hard_images(shape)).square().mean((1, 2, 3)).sqrt()
    assert errors.max() < 0.5 * 2**16 / inverse_step


@pytest.mark.parametrize("shape", [(3, 224, 224), (1, 1100, 20), (3, 20, 1100)])
def test_large_images_match_the_baseline_kernels(backend, shape):
    if backend.name == "reference" and shape[2] > 1000:
        pytest.skip("the twin takes a step for every symbol of a strip")
    images = photo_crops(1, shape)
    with use_backend(cpu_backend("baseline")):
        data, sizes = codes.encode_sparse(images, USUAL)
        pixels, _, levels = decode(data, sizes, shape, USUAL)
    assert psnr(images, pixels) > 30
    assert torch.equal(codes.encode_sparse(images.to(backend.device), USUAL)[0].cpu(), data)
    own_pixels, damaged, own_levels = decode(data, sizes, shape, USUAL, backend.device)
    assert torch.equal(own_levels, levels)
    assert not damaged.any()
    assert_same_pixels(own_pixels, pixels)


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 70), st.integers(5, 70), st.floats(0, 100))
def test_any_shape_and_quality_round_trips(channels, height, width, quality):
    images, codec = photo_crops(2, (channels, height, width)), tdmer.SparseTucker(quality)
    errors = (tdmer.compress(images, codec).decode().double() - images).square().mean().sqrt()
    assert errors < 0.6 * 2**16 / codec._inverse_step


def damaged_codes(shape):
    """Truncated, extended, emptied, altered and random versions of one code."""
    generator = torch.Generator().manual_seed(0)
    (data, sizes), _ = by_the_twin(shape, COARSE)
    code = data[: sizes[0]]
    variants = [code, code[:0], code[:1], code[:-1], code[:-9], torch.cat([code, code[:1] * 0])]
    for place in torch.randint(len(code), (12,), generator=generator).tolist() + list(range(4)):
        variants.append(code.clone())
        variants[-1][place] ^= 1 << place % 8
    variants += [torch.randint(256, (size,), generator=generator).byte() for size in (9, 99, 999)]
    variants += [torch.full((size,), 255).byte() for size in (50, 30_000)]
    return torch.cat(variants), torch.tensor([len(variant) for variant in variants])


@pytest.mark.parametrize("shape", [(3, 32, 32), (2, 75, 41)])
def test_every_backend_finds_the_same_damage(backend, shape):
    code = damaged_codes(shape)
    with use_backend(cpu_backend("baseline")):
        _, expected, levels = decode(*code, shape, COARSE)
    _, damaged, own_levels = decode(*code, shape, COARSE, backend.device)
    assert torch.equal(damaged, expected)
    assert torch.equal(own_levels[~damaged], levels[~damaged])
    assert damaged[:6].tolist() == [False, True, True, True, True, True]
    assert damaged[-5:].all()


def test_a_damaged_code_leaves_its_neighbours_alone(backend):
    """The CPU decodes small images in groups."""
    shape = (3, 32, 32)
    (data, sizes), (pixels, _, levels) = by_the_twin(shape, USUAL)
    data = data.clone()
    data[sizes[:2].sum() : sizes[:3].sum()] = 255
    own_pixels, damaged, own_levels = decode(data, sizes, shape, USUAL, backend.device)
    assert damaged.nonzero().tolist() == [[2]]
    assert torch.equal(own_levels[~damaged], levels[~damaged])
    assert_same_pixels(own_pixels[~damaged], pixels[~damaged])


def test_spans_are_not_trusted(backend):
    shape = (3, 32, 32)
    (data, sizes), _ = by_the_twin(shape, USUAL)
    spans = [[0, sizes[0]], [-1, 9], [9, 3], [0, len(data) + 1], [2**62, 2**62], [-(2**63), 2**62]]
    starts, stops = torch.tensor(spans, device=backend.device).T
    arguments = data.to(backend.device), starts, stops, shape, USUAL
    assert torch.ops.tdmer.sparse_decode(*arguments, False)[1].tolist() == [False] + [True] * 5
    with pytest.raises(ValueError, match="5 of the SparseTucker codes are damaged"):
        codes.decode_sparse(*arguments)

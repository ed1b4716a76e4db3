"""The batch op on every backend, against decoding and then torch's own transforms."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as V
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tdmer
from tdmer.ops._backends import TWIN, use_backend
from tdmer.ops._batch import batch, prepare
from tdmer.ops._cp import decode, encode_cp
from tdmer.ops._layout import Decoder, Store
from tests.photos import TUNED_RANKS, photo_crops

DTYPES = [torch.uint8, torch.float32, torch.bfloat16, torch.float16]
LABELS = [-7, -7, -7, 2**40, 5, 6]
KINDS = [1, 2, 2, 1, 0, 0]


def make_sources(shape, rank, device):
    """A store of three classes, of which one is empty, two new images, and all their pixels."""
    images = photo_crops(6, shape)
    with use_backend(TWIN):
        codes, _ = encode_cp(images[1:3], rank, sweeps=2)
        images[1:3] = decode(codes, shape, rank)
    gap = images.new_zeros(3)  # nothing in an arena is aligned
    arena = torch.cat([gap, images[0].flatten(), codes.flatten(), gap, images[3].flatten()])
    size = math.prod(shape)
    last = len(arena) - size
    classes = torch.tensor(
        [[-7, 0, 1, 3, 0, 3 + size], [0, 3, 0, 0, 0, 0], [2**40, 3, 1, last, 0, 0]]
    )
    new = images[4:].to(device, memory_format=torch.channels_last), torch.tensor([5, 6])
    return Store(arena.to(device), classes.to(device), 4, shape, Decoder(rank)), new, images


def run_op(store, new, index, crops, brightness, size, dtype=torch.float32):
    device, channels = store.arena.device, store.shape[0]
    tensors = (x if x is None else x.to(device) for x in (index, *new, crops, brightness))
    scale, bias = [1.0] * channels, [0.0] * channels
    return torch.ops.tdmer.batch(*store[:3], *store.decoder, *tensors, scale, bias, size, dtype)


def transform(image, crop, brightness, size):
    top, left, height, width, flip = crop.tolist()
    margin = max(0, -top, -left, top + height - image.shape[1], left + width - image.shape[2])
    padded = F.pad(image.double(), [margin] * 4)
    box = padded[:, margin + top :, margin + left :][:, :height, :width]
    resized = F.interpolate(box[None], size, mode="bilinear")[0]
    return ((resized.flip(2) if flip else resized) * brightness).clamp(0, 255)


def assert_pixels(actual, expected, kinds):
    """Only a decoded pixel may be off, by a grey level times the brightness, and few are."""
    for pixels, wanted, kind in zip(actual.cpu().double(), expected, kinds, strict=True):
        difference = (pixels - wanted).abs()
        assert difference.max() < (1.3 if kind == 2 else 0.02)
        assert (difference > 0.3).sum() <= 2 + 0.05 * difference.numel()


sides = st.integers(1, 80)
shapes = st.tuples(st.integers(1, 4), sides, st.integers(5, 80))


@settings(max_examples=25)
@given(shapes, st.integers(1, 30), st.none() | st.tuples(sides, sides))
@example((3, 32, 32), TUNED_RANKS[32], None)
@example((3, 64, 64), TUNED_RANKS[64], None)
@example((3, 224, 224), TUNED_RANKS[224], None)
@example((1, 1, 1), 1, (3, 2))
@example((2, 1024, 6), 3, (5, 1024))
@example((4, 5, 1024), 128, (1024, 3))
def test_boxes_flips_and_brightness(backend, shape, rank, size):
    store, new, images = make_sources(shape, rank, backend.device)
    size = size or shape[1:]
    generator = torch.Generator().manual_seed(rank)
    index = torch.randperm(12, generator=generator) % 6
    crops = torch.randint(-6, 7, (12, 5), generator=generator, dtype=torch.int32)
    crops[:, 2:4] = 1 + torch.rand(12, 2, generator=generator) * 1.2 * torch.tensor(shape[1:])
    crops[:6, 2:4] = torch.tensor(size)
    crops[:, 4] %= 2
    brightness = 0.75 + 0.5 * torch.rand(12, generator=generator)

    pixels, labels, kinds = run_op(store, new, index, crops, brightness, size)
    assert pixels.permute(0, 2, 3, 1).is_contiguous()
    assert labels.tolist() == [LABELS[i] for i in index]
    assert kinds.tolist() == [KINDS[i] for i in index]
    expected = [transform(*x, size) for x in zip(images[index], crops, brightness, strict=True)]
    assert_pixels(pixels, expected, kinds.tolist())


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("layout", ["planar", "channels last", "strided"])
def test_shifts_and_flips_are_exact_in_every_layout(backend, channels, layout):
    images = photo_crops(6, (channels, 70, 37))
    source = {
        "planar": images.contiguous(),
        "channels last": images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
        "strided": images.mT.contiguous().mT,
    }[layout]
    shifts = [(0, 0, 0), (0, 0, 1), (-3, 5, 1), (4, -21, 1), (40, 21, 0), (-40, -22, 0)]
    crops = torch.tensor([[top, left, 70, 37, flip] for top, left, flip in shifts]).int()
    pixels = prepare(source.to(backend.device), draws=tdmer.Draws(crops), dtype=torch.uint8)
    for own, image, crop in zip(pixels.cpu(), images, crops, strict=True):
        assert torch.equal(own, transform(image, crop, 1, (70, 37)).byte())


def test_brightness_is_not_trusted(backend):
    images = torch.tensor([0, 9], dtype=torch.uint8).expand(2, 1, 1, 2).to(backend.device)
    draws = tdmer.Draws(brightness=torch.tensor([-1, 3e38]))
    assert prepare(images, draws=draws, dtype=torch.uint8).flatten().tolist() == [0, 0, 0, 255]


def test_without_boxes_the_whole_image_is_resized(backend):
    store, new, images = make_sources((3, 20, 30), 4, backend.device)
    pixels, _, _ = run_op(store, new, torch.arange(6), None, None, (31, 12))
    assert_pixels(pixels, F.interpolate(images.double(), (31, 12), mode="bilinear"), KINDS)


def test_a_plain_batch_is_exactly_what_decoding_gives(backend):
    store, new, images = make_sources((3, 32, 32), 12, backend.device)
    codes = store.arena[3 + 3072 :][: 2 * 828].view(2, -1)
    images[1:3] = decode(codes, store.shape, 12).cpu()
    assert torch.equal(batch(store, range(6), new)[0].cpu(), images)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_normalisation_in_each_float_type(backend, channels, dtype):
    images = photo_crops(3, (channels, 9, 37))
    mean, std = [0.5, 0.4, 0.3, 0.2][:channels], [0.2, 0.3, 0.4, 1e4][:channels]
    augment = tdmer.Augment(mean=mean, std=std)
    pixels = prepare(images.to(backend.device), augment=augment, dtype=dtype).cpu()
    expected = V.normalize(images.double() / 255, mean, std)
    assert pixels.dtype == dtype
    torch.testing.assert_close(
        pixels.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=5e-7
    )


def test_uint8_output_rounds_ties_to_even_and_clips(backend):
    images = torch.tensor([1, 3, 5, 200], dtype=torch.uint8).expand(2, 1, 1, 4).to(backend.device)
    draws = tdmer.Draws(brightness=torch.tensor([0.5, 1.5]))
    pixels = prepare(images, draws=draws, dtype=torch.uint8)
    assert pixels.flatten(1).tolist() == [[0, 2, 2, 100], [2, 4, 8, 255]]


def test_positions_and_tables_are_not_trusted(backend):
    store, new, images = make_sources((3, 8, 8), 2, backend.device)
    index = torch.tensor([-1, 6, 2**62, -(2**63), 0, 1, 2, 3])
    classes = store.classes.clone()
    classes[0, 5] = len(store.arena) - 2 * 21 - 1  # room for one code of two
    classes[2, 3] = 2**62
    pixels, labels, kinds = batch(store._replace(classes=classes), index, new, validate=False)
    assert kinds.tolist() == [-1, -1, -1, -1, 1, 2, -1, -1]
    assert labels.tolist() == [-1, -1, -1, -1, -7, -7, -1, -1]
    assert not pixels[kinds < 0].any()
    assert torch.equal(pixels[4].cpu(), images[0])


def test_wild_boxes_are_clamped(backend):
    store, new, images = make_sources((3, 8, 8), 2, backend.device)
    big = 2**31 - 1
    rows = [[big, big, big, big, 0], [-big, -big, 8, 8, big], [2, 3, 0, -big, 0]]
    index = torch.zeros(3, dtype=torch.int64)
    pixels, _, _ = run_op(store, new, index, torch.tensor(rows).int(), None, (8, 8), torch.uint8)
    assert not pixels[:2].any()
    assert torch.equal(pixels[2].cpu(), images[0, :, 2:3, 3:4].expand(3, 8, 8))


def test_draws_cover_their_ranges_evenly():
    augment = tdmer.Augment(pad=2, flip=True, brightness=0.25)
    draws = augment.draw(20_000, (8, 9), torch.Generator().manual_seed(0))
    assert (draws.crops[:, 2:4] == torch.tensor([8, 9])).all()
    for column, values in ((0, range(-2, 3)), (1, range(-2, 3)), (4, range(2))):
        found, counts = draws.crops[:, column].unique(return_counts=True)
        assert found.tolist() == list(values)
        assert counts.min() > 0.95 * 20_000 / len(values)
    quantiles = draws.brightness.quantile(torch.tensor([0, 0.25, 1]))
    assert quantiles.tolist() == pytest.approx([0.75, 0.875, 1.25], abs=0.005)
    unflipped = tdmer.Augment(pad=1).draw(50, (8, 9), torch.Generator())
    assert unflipped.brightness is None
    assert not unflipped.crops[:, 4].any()

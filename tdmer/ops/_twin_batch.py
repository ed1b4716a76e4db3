"""The batch op and the policy op in plain torch: the definition of their kernels."""

import math

import torch
from torch import Tensor

from tdmer.ops import _twin_cp, _twin_sparse
from tdmer.ops._layout import (
    FACTOR_BITS,
    KIND_CODED,
    KIND_INVALID,
    KIND_NEW,
    KIND_RAW,
    MAX_CROP_EXTENT,
    MAX_FACTOR,
    UNIT,
    Batch,
    BatchInputs,
    Spans,
    Store,
    TransformKind,
    code_bytes,
    code_spans,
)
from tdmer.ops._sparse_format import tables_on

_FILL = 128  # of what a shear, a rotation or a translation uncovers
_POSITION_BITS = 17  # a source position counts halves of 1 / UNIT
_SHARE_BITS = 7  # of a bilinear tap


def batch(inputs: BatchInputs, out: Batch, precision: torch.dtype) -> None:
    """Decode to uint8, crop and resize, flip, brighten and clip, then round or normalise."""
    pixels = _crop(_gather(inputs, out, precision), inputs.crops, out.images.shape[2:], precision)
    if inputs.brightness is not None:
        pixels = (pixels * inputs.brightness[:, None, None, None]).nan_to_num().clamp(0, 255)
    if out.images.dtype == torch.uint8:
        out.images.copy_(pixels.round())
    else:
        scale, bias = pixels.new_tensor([inputs.scale, inputs.bias])[:, :, None, None]
        out.images.copy_(pixels * scale + bias)


def _gather(inputs: BatchInputs, out: Batch, precision: torch.dtype) -> Tensor:
    """The source images as uint8. Fills in the labels and kinds."""
    store, positions = inputs.store, inputs.positions
    images = store.arena.new_zeros(len(positions), *store.shape)
    out.labels.fill_(-1)
    out.kinds.fill_(KIND_INVALID)

    is_new = (positions >= store.stored) & (positions - store.stored < len(inputs.new_images))
    rows = positions[is_new] - store.stored
    images[is_new] = inputs.new_images[rows]
    out.labels[is_new] = inputs.new_labels[rows]
    out.kinds[is_new] = KIND_NEW
    if len(store.classes) == 0:
        return images

    row = torch.searchsorted(store.classes[:, 1].contiguous(), positions, right=True) - 1
    label, first, raw_count, raw_offset, ends_offset, coded_offset = store.classes[row].unbind(1)
    is_stored = (positions >= 0) & (positions < store.stored) & (row >= 0)
    place = positions - first
    for kind, wanted, offset, number, size in (
        (KIND_RAW, place < raw_count, raw_offset, place, math.prod(store.shape)),
        (
            KIND_CODED,
            place >= raw_count,
            coded_offset,
            place - raw_count,
            code_bytes(store.shape, store.decoder.rank),
        ),
    ):
        if not 0 < size <= len(store.arena):
            continue
        found, data = read_records(store, is_stored & wanted, offset, number, size)
        if kind == KIND_CODED:
            data = _twin_cp.reconstruct(data, store.shape, precision)
        images[found] = data.view(-1, *store.shape)
        out.labels[found] = label[found]
        out.kinds[found] = kind
    if inverse_step := store.decoder.inverse_step:
        wanted, tables = is_stored & (place >= raw_count), tables_on(images.device)
        found, spans = _find_varying(store, wanted, ends_offset, coded_offset, place - raw_count)
        divisors = torch.ones_like(found)
        if store.decoder.graded:
            has_header = spans.starts < spans.stops
            divisors[has_header] = store.arena[spans.starts[has_header]].long().clamp_min(1)
            spans = spans._replace(starts=spans.starts + has_header)
        if len(found):
            levels, _ = _twin_sparse.read_levels(spans, store.shape, tables)
            for divisor in divisors.unique().tolist():
                own = divisors == divisor
                images[found[own]] = _twin_sparse.reconstruct(
                    levels[own], store.shape, tables, inverse_step * divisor, precision
                )
        out.labels[found] = label[found]
        out.kinds[found] = KIND_CODED
    return images


def _find_varying(
    store: Store, wanted: Tensor, ends_offset: Tensor, coded_offset: Tensor, number: Tensor
) -> tuple[Tensor, Spans]:
    """The places of the wanted codes that lie inside the arena, and their spans."""
    size = len(store.arena)
    is_listed = (ends_offset >= 0) & (number >= 0) & (number < (size - ends_offset) // 4)
    (places,) = (wanted & is_listed & (coded_offset >= 0)).nonzero().T
    starts, stops = code_spans(store.arena, ends_offset[places], number[places])
    offset = coded_offset[places]
    fits = (starts >= 0) & (starts <= stops) & (stops <= size - offset)
    return places[fits], Spans(store.arena, (offset + starts)[fits], (offset + stops)[fits])


def read_records(
    store: Store, wanted: Tensor, offset: Tensor, number: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Which of the wanted records lie inside the arena, and their bytes."""
    fits = (offset >= 0) & (number >= 0) & (number < (len(store.arena) - offset) // size)
    found = wanted & fits
    return found, store.arena.unfold(0, size, 1)[(offset + number * size)[found]]


def _crop(images: Tensor, crops: Tensor | None, size: torch.Size, precision: torch.dtype) -> Tensor:
    """Resize each image's box to `size`, bilinearly. Outside the image is black."""
    count, _, height, width = images.shape
    if crops is None:
        crops = torch.tensor([0, 0, height, width, 0], device=images.device).expand(count, -1)
    top, left, box_height, box_width, flip = crops.clamp(-MAX_CROP_EXTENT, MAX_CROP_EXTENT).T.long()
    pixels = _resample(images.to(precision).mT, top, box_height, size[0]).mT
    pixels = _resample(pixels, left, box_width, size[1])
    return torch.where(flip[:, None, None, None] != 0, pixels.flip(3), pixels)


def _resample(pixels: Tensor, start: Tensor, extent: Tensor, size: int) -> Tensor:
    """Along the last axis, with pixel centres at half integers and taps kept inside the box."""
    side, last = pixels.shape[3], (extent.clamp_min(1) - 1)[:, None]
    centres = torch.arange(size, dtype=pixels.dtype, device=pixels.device) + 0.5
    source = (centres * (last + 1) / size - 0.5).clamp_min(0)
    near = source.long()
    share = source - near

    def tap(place: Tensor, weight: Tensor) -> Tensor:
        place = start[:, None] + place.minimum(last)
        weight = weight * ((place >= 0) & (place < side))
        index = place.clamp(0, side - 1)[:, None, None, :].expand(*pixels.shape[:3], -1)
        return pixels.gather(3, index) * weight[:, None, None, :]

    return tap(near, 1 - share) + tap(near + 1, share)


def policy(
    images: Tensor, transforms: Tensor, scale: list[float], bias: list[float], out: Tensor
) -> None:
    """All is in integers, so every backend gives the same pixels.

    Each family of transforms runs on every image and leaves those of other kinds as they are, so
    nothing waits for the device.
    """
    pixels = images.to(torch.int32, memory_format=torch.contiguous_format)
    for rows in transforms.clamp(-UNIT, UNIT).unbind(1):
        kind, a, b, c = rows.T[..., None, None, None]  # each (N, 1, 1, 1)
        pixels = _look_up(pixels, kind, a)
        pixels = _blend_with_filtered(pixels, kind, a)
        pixels = _warp(pixels, kind, a.long(), b.long())
        pixels = _cut_out(pixels, kind, a, b, c)
    for channel, (factor, offset) in enumerate(zip(scale, bias, strict=True)):
        out[:, channel] = pixels[:, channel].float() * factor + offset


def _blend(pixels: Tensor, base: Tensor | int, factor: Tensor) -> Tensor:
    return (base + ((pixels - base) * factor.clamp(0, MAX_FACTOR) >> FACTOR_BITS)).clamp(0, 255)


def _grey(values: Tensor) -> Tensor:
    """256 times the grey level, as one channel."""
    red, green, blue = values.split(1, dim=1)
    return 77 * red + 150 * green + 29 * blue


def _look_up(pixels: Tensor, kind: Tensor, a: Tensor) -> Tensor:
    """The transforms that map each channel's levels through a table."""
    values = pixels.flatten(2)[:, :, None].long()
    area, levels = values.shape[3], torch.arange(256, device=pixels.device)
    counts = values.new_zeros(*values.shape[:3], 256)
    counts.scatter_add_(3, values, torch.ones_like(values))
    low, high = values.amin(3, keepdim=True), values.amax(3, keepdim=True)

    mean = (_grey(values.sum(3, keepdim=True)) + 128 * area) // (256 * area)
    gain = -(-255 * 256 // (high - low).clamp_min(1))
    step = (area - counts.gather(3, high)) // 255
    equalized = ((counts.cumsum(3) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    tables = levels.expand_as(counts)
    for wanted, table in (
        (kind == TransformKind.BRIGHTNESS, _blend(levels, 0, a)),
        (kind == TransformKind.CONTRAST, _blend(levels, mean, a)),
        (kind == TransformKind.POSTERIZE, levels & a),
        ((kind == TransformKind.SOLARIZE) & (levels >= a), 255 - levels),
        ((kind == TransformKind.AUTOCONTRAST) & (high > low), (levels - low) * gain >> 8),
        ((kind == TransformKind.EQUALIZE) & (step > 0), equalized),
    ):
        tables = torch.where(wanted, table, tables)
    return tables.int().gather(3, values).view_as(pixels)


def _blend_with_filtered(pixels: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
    """Color blends with the grey image, and Sharpness with one smoothed inside its border."""
    across = pixels[..., :-2] + pixels[..., 1:-1] + pixels[..., 2:]
    around = across[:, :, :-2] + across[:, :, 1:-1] + across[:, :, 2:]
    smoothed = pixels.clone()
    smoothed[:, :, 1:-1, 1:-1] = (around + 4 * pixels[:, :, 1:-1, 1:-1] + 6) // 13
    base = torch.where(kind == TransformKind.SHARPNESS, smoothed, pixels)
    base = torch.where(kind == TransformKind.COLOR, (_grey(pixels) + 128) >> 8, base)
    return _blend(pixels, base, factor)


def _warp(pixels: Tensor, kind: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Bilinear. A pixel whose centre comes from outside the image is filled."""
    height, width = pixels.shape[2:]
    x = torch.arange(1, 2 * width, 2, device=pixels.device)  # centres, in half pixels
    y = torch.arange(1, 2 * height, 2, device=pixels.device)[:, None]
    across, down = UNIT * x, UNIT * y
    for wanted, source_x, source_y in (
        (TransformKind.SHEAR, UNIT * x + a * y, UNIT * y + b * x),
        (TransformKind.TRANSLATE, UNIT * (x - 2 * a), UNIT * (y - 2 * b)),
        (
            TransformKind.ROTATE,
            UNIT * width + a * (x - width) - b * (y - height),
            UNIT * height + b * (x - width) + a * (y - height),
        ),
    ):
        across = torch.where(kind == wanted, source_x, across)
        down = torch.where(kind == wanted, source_y, down)
    left, right, right_share, is_across = _taps(across, width)
    top, bottom, bottom_share, is_down = _taps(down, height)

    def tap(row: Tensor, column: Tensor) -> Tensor:
        places = (row * width + column).expand_as(pixels).flatten(2)
        return pixels.flatten(2).gather(2, places).view_as(pixels)

    upper, lower = (_mix(tap(row, left), tap(row, right), right_share) for row in (top, bottom))
    mixed = _rounded_shift(_mix(upper, lower, bottom_share), 2 * _SHARE_BITS)
    return mixed.masked_fill(~(is_across & is_down), _FILL)


def _taps(positions: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two neighbours along one axis, the second one's share, and whether the position is inside."""
    places = _rounded_shift(positions - UNIT, _POSITION_BITS - _SHARE_BITS)
    places = places.clamp(0, (side - 1) << _SHARE_BITS)
    first, share = places >> _SHARE_BITS, places & ((1 << _SHARE_BITS) - 1)
    is_inside = (positions >= 0) & (positions < side << _POSITION_BITS)
    return first, (first + 1).clamp_max(side - 1), share.int(), is_inside


def _mix(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    return (first << _SHARE_BITS) + (second - first) * share


def _rounded_shift(values: Tensor, bits: int) -> Tensor:
    return (values + (1 << (bits - 1))) >> bits


def _cut_out(pixels: Tensor, kind: Tensor, left: Tensor, top: Tensor, side: Tensor) -> Tensor:
    x = torch.arange(pixels.shape[3], device=pixels.device) - left
    y = torch.arange(pixels.shape[2], device=pixels.device)[:, None] - top
    in_columns = (kind == TransformKind.CUTOUT) & (x >= 0) & (x < side)
    return pixels.masked_fill(in_columns & ((y >= 0) & (y < side)), 0)

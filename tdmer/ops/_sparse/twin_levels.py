"""From pixels to the integers that a stream stores. Every backend makes the same choices."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._sparse import format as f
from tdmer.ops._sparse.contexts import channel_class, distributions, neighbourhoods, token_of
from tdmer.ops._sparse.tables import COSINE_BITS, FRACTION_BITS, Tables

_WORKING_BITS = 4  # fraction bits between the three products
_LARGEST_DROPPED = 1 << 10  # an entry counts as no larger, so that a block's price fits in int32
_BLOCKS_AT_ONCE = 1024


class Levels(NamedTuple):
    """For (streams, tiles, channels) blocks, with entries by (diagonal, lane)."""

    values: Tensor  # signed; a block's mean is the difference from the previous tile's
    distributions: Tensor
    extents: Tensor
    extent_distributions: Tensor


def transform(tiles: Tensor, tables: Tables, inverse_step: int) -> Tensor:
    """uint8 (..., C, 16, 16) to the core, in units of 2^-FRACTION_BITS steps, by diagonal."""
    channels, cosines = tiles.shape[-3], tables.fixed_cosines
    colours = tables.fixed_colours[channels - 1, :channels, :channels]
    core = _product(colours, (tiles.int() - 128).flatten(-2), COSINE_BITS - _WORKING_BITS)
    core = _product(cosines, core.unflatten(-1, (f.TILE, f.TILE)), COSINE_BITS)
    core = _product(cosines, core.mT, COSINE_BITS).mT
    shift = f.STEP_SCALE.bit_length() - 1 + _WORKING_BITS - FRACTION_BITS
    return f.to_diagonals(core.sign() * _round_off(core.abs() * inverse_step, shift))


def choose_levels(core: Tensor, tables: Tables) -> Levels:
    """Round a (streams, tiles, channels, diagonal, lane) core at the least price."""
    streams, tiles, channels = core.shape[:3]
    core = core.clone()
    means = core[..., 0, 0].sign() * _round_off(core[..., 0, 0].abs(), FRACTION_BITS)
    core[..., 0, 0] = means.diff(dim=1, prepend=means[:, :1] * 0) << FRACTION_BITS
    is_first = (torch.arange(tiles, device=core.device) == 0).expand(streams, -1).flatten()
    every_extent = torch.arange(len(f.EXTENTS), device=core.device)

    parts = []
    tokens = torch.zeros_like(core[:, :, 0]).flatten(0, 1)
    extents = core.new_full((streams, tiles), f.NO_EXTENT)
    for channel in range(channels):
        kind, entries = channel_class(channel), core[:, :, channel].flatten(0, 1)
        blocks = entries.abs(), tokens, is_first
        pieces = zip(*(x.split(_BLOCKS_AT_ONCE) for x in blocks), strict=True)
        prices = torch.cat(
            [_round(tables, kind, x, y, z, every_extent[None])[0] for x, y, z in pieces]
        )
        extents, used = _choose_extents(tables, kind, prices.view(streams, tiles, -1), extents)
        _, magnitudes, found = _round(tables, kind, *blocks, extents.view(-1, 1))
        tokens = token_of(magnitudes)
        by_tile = (x.unflatten(0, (streams, tiles)) for x in (entries.sign() * magnitudes, found))
        parts.append((*by_tile, extents, used))
    return Levels(*(torch.stack(part, dim=2) for part in zip(*parts, strict=True)))


def _product(matrix: Tensor, values: Tensor, shift: int) -> Tensor:
    """An integer product, which matmul lacks on some devices."""
    total = sum(matrix[:, i, None] * values[..., i, None, :] for i in range(len(matrix)))
    assert isinstance(total, Tensor)
    return _round_off(total, shift)


def _round_off(values: Tensor, bits: int) -> Tensor:
    return (values + (1 << bits - 1)) >> bits


def _round(
    tables: Tables,
    kind: int,
    entries: Tensor,
    previous_channel: Tensor,
    is_first: Tensor,
    extents: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's price under each of `extents`; its magnitudes and distributions under the last.

    A diagonal at a time, an entry is rounded down instead of to nearest where that is cheaper.
    """
    priors = tables.priors[kind][extents]
    counts = extents.new_tensor(f.EXTENTS)[extents]
    dropped = entries.clamp_max(_LARGEST_DROPPED).square().sum(2)
    magnitudes, found = torch.zeros_like(entries), torch.zeros_like(entries)
    prices = dropped.new_zeros(len(entries), extents.shape[1])
    last = before_last = entries.new_zeros(*prices.shape, f.TILE)
    for diagonal in range(f.DIAGONALS):
        lanes, is_coded = f.lanes(diagonal), diagonal < counts
        prior = priors[..., diagonal]
        if diagonal == 0:
            prior = torch.where(is_first[:, None], priors[..., f.FIRST_MEAN], prior)
        sums = neighbourhoods(last, before_last, previous_channel[:, None, diagonal])
        used = distributions(tables, tables.weights[kind, diagonal], prior, sums)[..., lanes]

        exact = entries[:, None, diagonal, lanes]
        nearest = _round_off(exact, FRACTION_BITS)
        lower = (nearest - min(diagonal, 1)).clamp_min(0)
        nearest_price, lower_price = (
            (exact - (level << FRACTION_BITS)).square() + tables.prices[used, token_of(level)]
            for level in (nearest, lower)
        )
        goes_lower = lower_price < nearest_price
        price = torch.where(goes_lower, lower_price, nearest_price).sum(2)
        prices += torch.where(is_coded, price, dropped[:, None, diagonal])
        tokens = torch.where(goes_lower, token_of(lower), token_of(nearest))
        last, before_last = F.pad(tokens, (lanes.start, f.TILE - lanes.stop)), last
        chosen = torch.where(goes_lower[:, -1], lower[:, 0], nearest[:, 0])
        magnitudes[:, diagonal, lanes] = chosen * is_coded[:, -1:]
        found[:, diagonal, lanes] = used[:, -1]
    return prices, magnitudes, found


def _choose_extents(
    tables: Tables, kind: int, prices: Tensor, previous_channel: Tensor
) -> tuple[Tensor, Tensor]:
    """Tile by tile, the cheapest extent, the smallest of equals; and the distribution for it."""
    extents, used = torch.empty_like(previous_channel), torch.empty_like(previous_channel)
    previous = torch.full_like(extents[:, 0], f.NO_EXTENT)
    for tile in range(extents.shape[1]):
        used[:, tile] = tables.extent_distribution[kind][previous, previous_channel[:, tile]]
        own_prices = tables.prices[used[:, tile], : len(f.EXTENTS)]
        previous = extents[:, tile] = (prices[:, tile] + own_prices).argmin(1)
    return extents, used

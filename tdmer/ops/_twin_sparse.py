"""SparseTucker in plain torch: the definition of its kernels, byte for byte."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops import _sparse_format as f
from tdmer.ops._layout import ImageShape, Spans, image_shape

# From pixels to the integers that a stream stores. Every backend makes the same choices.


_WORKING_BITS = 4  # fraction bits between the three products
_LARGEST_DROPPED = 1 << 10  # an entry counts as no larger, so that a block's price fits in int32
_BLOCKS_AT_ONCE = 1024


class Levels(NamedTuple):
    """For (streams, tiles, channels) blocks, with entries by (diagonal, lane)."""

    values: Tensor  # signed; a block's mean is the difference from the previous tile's
    distributions: Tensor
    extents: Tensor
    extent_distributions: Tensor


def transform(tiles: Tensor, tables: f.Tables, inverse_step: int) -> Tensor:
    """uint8 (..., C, 16, 16) to the core, in units of 2^-FRACTION_BITS steps, by diagonal."""
    channels, cosines = tiles.shape[-3], tables.fixed_cosines
    colours = tables.fixed_colours[channels - 1, :channels, :channels]
    core = _product(colours, (tiles.int() - 128).flatten(-2), f.COSINE_BITS - _WORKING_BITS)
    core = _product(cosines, core.unflatten(-1, (f.TILE, f.TILE)), f.COSINE_BITS)
    core = _product(cosines, core.mT, f.COSINE_BITS).mT
    shift = f.STEP_SCALE.bit_length() - 1 + _WORKING_BITS - f.FRACTION_BITS
    return f.to_diagonals(core.sign() * _round_off(core.abs() * inverse_step, shift))


def choose_levels(core: Tensor, tables: f.Tables) -> Levels:
    """Round a (streams, tiles, channels, diagonal, lane) core at the least price."""
    streams, tiles, channels = core.shape[:3]
    core = core.clone()
    means = core[..., 0, 0].sign() * _round_off(core[..., 0, 0].abs(), f.FRACTION_BITS)
    core[..., 0, 0] = means.diff(dim=1, prepend=means[:, :1] * 0) << f.FRACTION_BITS
    is_first = (torch.arange(tiles, device=core.device) == 0).expand(streams, -1).flatten()
    every_extent = torch.arange(len(f.EXTENTS), device=core.device)

    parts = []
    tokens = torch.zeros_like(core[:, :, 0]).flatten(0, 1)
    extents = core.new_full((streams, tiles), f.NO_EXTENT)
    for channel in range(channels):
        kind, entries = f.channel_class(channel), core[:, :, channel].flatten(0, 1)
        blocks = entries.abs(), tokens, is_first
        pieces = zip(*(x.split(_BLOCKS_AT_ONCE) for x in blocks), strict=True)
        prices = torch.cat(
            [_round(tables, kind, x, y, z, every_extent[None])[0] for x, y, z in pieces]
        )
        extents, used = _choose_extents(tables, kind, prices.view(streams, tiles, -1), extents)
        _, magnitudes, found = _round(tables, kind, *blocks, extents.view(-1, 1))
        tokens = f.token_of(magnitudes)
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
    tables: f.Tables,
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
        sums = f.neighbourhoods(last, before_last, previous_channel[:, None, diagonal])
        used = f.distributions(tables, tables.weights[kind, diagonal], prior, sums)[..., lanes]

        exact = entries[:, None, diagonal, lanes]
        nearest = _round_off(exact, f.FRACTION_BITS)
        lower = (nearest - min(diagonal, 1)).clamp_min(0)
        nearest_price, lower_price = (
            (exact - (level << f.FRACTION_BITS)).square() + tables.prices[used, f.token_of(level)]
            for level in (nearest, lower)
        )
        goes_lower = lower_price < nearest_price
        price = torch.where(goes_lower, lower_price, nearest_price).sum(2)
        prices += torch.where(is_coded, price, dropped[:, None, diagonal])
        tokens = torch.where(goes_lower, f.token_of(lower), f.token_of(nearest))
        last, before_last = F.pad(tokens, (lanes.start, f.TILE - lanes.stop)), last
        chosen = torch.where(goes_lower[:, -1], lower[:, 0], nearest[:, 0])
        magnitudes[:, diagonal, lanes] = chosen * is_coded[:, -1:]
        found[:, diagonal, lanes] = used[:, -1]
    return prices, magnitudes, found


def _choose_extents(
    tables: f.Tables, kind: int, prices: Tensor, previous_channel: Tensor
) -> tuple[Tensor, Tensor]:
    """Tile by tile, the cheapest extent, the smallest of equals; and the distribution for it."""
    extents, used = torch.empty_like(previous_channel), torch.empty_like(previous_channel)
    previous = torch.full_like(extents[:, 0], f.NO_EXTENT)
    for tile in range(extents.shape[1]):
        used[:, tile] = tables.extent_distribution[kind][previous, previous_channel[:, tile]]
        own_prices = tables.prices[used[:, tile], : len(f.EXTENTS)]
        previous = extents[:, tile] = (prices[:, tile] + own_prices).argmin(1)
    return extents, used


# Encoding in plain torch: the definition of the kernels, byte for byte.


def pad_to_tiles(images: Tensor) -> Tensor:
    """Repeats the last row and column."""
    height, width = images.shape[2:]
    rows, columns = (
        torch.arange(count * f.TILE, device=images.device).clamp_max(side - 1)
        for count, side in zip(f.tile_counts(image_shape(images)), (height, width), strict=True)
    )
    return images[:, :, rows[:, None], columns]


def encode(
    images: Tensor, tables: f.Tables, inverse_step: int, slots: Tensor, lengths: Tensor
) -> None:
    """Fill the start of each (image, stream) slot, and its length."""
    padded = pad_to_tiles(images)
    for numbers, regions in f.like_streams(image_shape(images)):
        strips = torch.stack([padded[:, c, rows] for c, rows in regions], dim=1).flatten(0, 1)
        levels = choose_levels(transform(f.to_tiles(strips), tables, inverse_step), tables)
        data, sizes = write_streams(levels, tables)
        slots[:, numbers, : data.shape[1]] = data.unflatten(0, (len(images), -1))
        lengths[:, numbers] = sizes.view(len(images), -1).int()


def write_streams(levels: Levels, tables: f.Tables) -> tuple[Tensor, Tensor]:
    """uint8 (streams, longest) bytes, and each stream's length."""
    in_block = f.to_diagonals(levels.values.new_ones(f.TILE, f.TILE)) > 0
    values, used = levels.values[..., in_block], levels.distributions[..., in_block]
    counts = values.new_tensor(f.EXTENTS)[levels.extents]
    is_coded = in_block.nonzero()[:, 0] < counts[..., None]
    tokens = f.token_of(values.abs())

    # A block's symbols are its extent and its tokens. The raw bits of its entries follow them.
    states, symbol_fields, symbol_widths = _code_symbols(
        torch.cat([levels.extents[..., None], tokens], dim=3),
        torch.cat([levels.extent_distributions[..., None], used], dim=3),
        F.pad(is_coded, (1, 0), value=True),
        tables,
    )
    remainders = values.abs() - values.new_tensor(f.TOKEN_BASES)[tokens]
    raw_widths = (1 + values.new_tensor(f.TOKEN_BITS)[tokens]) * (tokens > 0)
    fields = torch.cat([symbol_fields, remainders << 1 | (values < 0)], dim=3).flatten(1)
    widths = torch.cat([symbol_widths, raw_widths], dim=3).flatten(1)
    return _pack_bits(torch.cat([states, fields], 1), F.pad(widths, (2, 0), value=f.STATE_BITS))


def _code_symbols(
    tokens: Tensor, used: Tensor, is_coded: Tensor, tables: f.Tables
) -> tuple[Tensor, Tensor, Tensor]:
    """The two starting states, and each symbol's bits and their number. tANS runs backwards."""
    counts = is_coded.flatten(1).sum(1)
    places = torch.arange((int(counts.max()) + 1) // 2 * 2, device=tokens.device)
    is_real = places < counts[:, None]

    def queued(values: Tensor) -> Tensor:
        queue = values.new_zeros(is_real.shape)
        return queue.masked_scatter_(is_real, values[is_coded])

    tokens, used = queued(tokens), queued(used)
    is_escaped = (tokens == f.ESCAPE) | (tables.frequencies[used, tokens] == 0)
    symbols = torch.where(is_escaped, f.ESCAPE, tokens)
    frequencies = tables.frequencies[used, symbols].int()
    bases = used * f.STATES + tables.starts[used, symbols] - frequencies
    most_bits = f.STATE_BITS + 1 - torch.frexp(frequencies.float()).exponent

    fields, widths = torch.zeros_like(tokens), torch.zeros_like(tokens)
    states, successors = tokens.new_zeros(len(tokens), 2), tables.encoder_states.flatten().int()
    for first in range(len(places) - 2, -1, -2):
        pair, value = slice(first, first + 2), states + f.STATES
        bits = most_bits[:, pair] - (value >> most_bits[:, pair] < frequencies[:, pair]).int()
        fields[:, pair], widths[:, pair] = value & (1 << bits) - 1, bits
        states = successors[bases[:, pair] + (value >> bits)] * is_real[:, pair]
    fields |= tokens * is_escaped << widths
    widths += f.ESCAPE_BITS * is_escaped

    fields, widths = (
        x.new_zeros(is_coded.shape).masked_scatter_(is_coded, x[is_real]) for x in (fields, widths)
    )
    return states, fields, widths


def _pack_bits(fields: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """Fields of up to 17 bits, lowest bit first."""
    ends = widths.cumsum(1)
    starts, lengths = ends - widths, (ends[:, -1] + 7) // 8
    data = fields.new_zeros(len(fields), int(lengths.max()) + 3)
    shifted = fields << (starts & 7).int()
    for byte in range(3):
        data.scatter_add_(1, (starts >> 3) + byte, shifted >> 8 * byte & 255)
    return data[:, :-3].byte(), lengths


# Decoding in plain torch: the definition of the kernels. All streams advance together.


def read_levels(spans: Spans, shape: ImageShape, tables: f.Tables) -> tuple[Tensor, Tensor]:
    """The int32 core of these codes, and whether each is damaged.

    The core is laid out like the image, padded to whole tiles. No span or byte is trusted.
    """
    (data, starts, stops), (_, columns) = spans, f.tile_counts(shape)
    levels = data.new_zeros(len(starts), *f.padded_shape(shape), dtype=torch.int32)
    if len(data) == 0:
        return levels, torch.ones_like(starts, dtype=torch.bool)
    firsts, lengths, damaged = _find_streams(data, starts, stops, shape)
    for numbers, regions in f.like_streams(shape):
        reader = _Reader(data, firsts[:, numbers].flatten(), lengths[:, numbers].flatten(), tables)
        channels, height = (part.stop - part.start for part in regions[0])
        tiles = _read_tiles(reader, tables, height // f.TILE * columns, channels)
        damaged |= ~reader.ended_well().view(len(starts), -1).all(1)
        strips = f.from_tiles(tiles, columns).unflatten(0, (len(starts), -1))
        for region, strip in zip(regions, strips.unbind(1), strict=True):
            levels[:, region[0], region[1]] = strip
    return levels, damaged


def reconstruct(
    levels: Tensor, shape: ImageShape, tables: f.Tables, inverse_step: int, precision: torch.dtype
) -> Tensor:
    blocks = levels.unflatten(3, (-1, f.TILE)).unflatten(2, (-1, f.TILE)).transpose(3, 4)
    cosines = tables.cosines.to(precision)
    planes = cosines.T @ blocks.to(precision) @ cosines * (f.STEP_SCALE / inverse_step)
    planes = planes.transpose(3, 4).flatten(4, 5).flatten(2, 3)[:, :, : shape[1], : shape[2]]
    groups = []
    for group in planes.split(f.GROUP_CHANNELS, dim=1):
        size = group.shape[1]
        colours = tables.colours[size - 1, :size, :size].to(precision)
        groups.append(torch.einsum("kc,nkhw->nchw", colours, group))
    return (torch.cat(groups, dim=1) + 128).clamp(0, 255).round().byte()


def _find_streams(
    data: Tensor, starts: Tensor, stops: Tensor, shape: ImageShape
) -> tuple[Tensor, Tensor, Tensor]:
    """Each stream's first byte and length, and the codes whose lengths do not add up."""
    header = f.LENGTH_BYTES * (f.stream_count(shape) - 1)
    damaged = (starts < 0) | (stops < starts) | (stops > len(data))
    starts, stops = starts * ~damaged, stops * ~damaged
    places = (starts[:, None] + torch.arange(header, device=data.device)).clamp_max(len(data) - 1)
    digits = data[places].long().view(len(starts), header // f.LENGTH_BYTES, f.LENGTH_BYTES)
    listed = (digits << 8 * torch.arange(f.LENGTH_BYTES, device=data.device)).sum(2)
    lengths = torch.cat([listed, (stops - starts - header - listed.sum(1))[:, None]], dim=1)
    damaged |= ((lengths < 0) | (lengths > f.stream_capacity(shape))).any(1)
    lengths *= ~damaged[:, None]
    return starts[:, None] + header + lengths.cumsum(1) - lengths, lengths, damaged


class _Reader:
    """A position and two tANS states for each stream."""

    def __init__(self, data: Tensor, firsts: Tensor, lengths: Tensor, tables: f.Tables) -> None:
        places = torch.arange(int(lengths.max()) + 3, device=data.device)
        own = data[(firsts[:, None] + places).clamp_max(len(data) - 1)].long()
        own *= places < lengths[:, None]
        self._words = own[:, :-2] | own[:, 1:-1] << 8 | own[:, 2:] << 16
        self._transitions = tables.transitions.flatten().long() & 0xFFFF
        self._lengths, self._position = lengths, torch.zeros_like(lengths)[:, None]
        self._state, self._other = self.read(self._position.new_full((1, 2), f.STATE_BITS)).T
        self.is_sound = torch.ones_like(lengths, dtype=torch.bool)

    def read(self, widths: Tensor) -> Tensor:
        """The next fields of each stream, of up to 17 bits. Past its end they are zero."""
        ends = self._position + widths.cumsum(1)
        self._position = ends[:, -1:]
        return self._peek(ends - widths) & (1 << widths) - 1

    def read_token(self, distribution: Tensor, wanted: Tensor) -> Tensor:
        """0 where it is not wanted, and that stream stays where it is."""
        entry = self._transitions[distribution * f.STATES + self._state] * wanted
        symbol, bits, word = entry & 15, entry >> 4 & 15, self._peek(self._position)[:, 0]
        state, is_escaped = (entry >> 8) + (word & (1 << bits) - 1), symbol == f.ESCAPE
        self._position = self._position + (bits + f.ESCAPE_BITS * is_escaped)[:, None]
        self._state = torch.where(wanted, self._other, self._state)
        self._other = torch.where(wanted, state, self._other)
        return torch.where(is_escaped, word >> bits & 15, symbol)

    def ended_well(self) -> Tensor:
        """In the encoder's first states, within the last byte, and with only zeros left."""
        is_spent = (self._state | self._other | self._peek(self._position)[:, 0]) == 0
        return self.is_sound & is_spent & ((self._position[:, 0] + 7) >> 3 == self._lengths)

    def _peek(self, positions: Tensor) -> Tensor:
        places = (positions >> 3).clamp_max(self._words.shape[1] - 1)
        return self._words.gather(1, places) >> (positions & 7)


def _read_tiles(reader: _Reader, tables: f.Tables, tiles: int, channels: int) -> Tensor:
    """(streams, tiles, channels, 16, 16) levels."""
    everyone = torch.ones_like(reader.is_sound)
    extents = [torch.full_like(everyone, f.NO_EXTENT, dtype=torch.int64)] * channels
    no_extent, blocks = extents[0], []
    for tile in range(tiles):
        tokens = no_extent.new_zeros(len(everyone), f.DIAGONALS, f.TILE)
        for channel in range(channels):
            kind = f.channel_class(channel)
            neighbours = extents[channel], extents[channel - 1] if channel else no_extent
            extent = reader.read_token(tables.extent_distribution[kind][neighbours].int(), everyone)
            reader.is_sound &= extent < f.NO_EXTENT
            extents[channel] = extent.clamp_max(f.NO_EXTENT - 1)
            tokens = _read_tokens(reader, tables, kind, extents[channel], tokens, tile == 0)

            widths = (1 + tokens.new_tensor(f.TOKEN_BITS)[tokens]) * (tokens > 0)
            raw = reader.read(widths.flatten(1)).view_as(tokens)
            magnitudes = tokens.new_tensor(f.TOKEN_BASES)[tokens] + (raw >> 1)
            blocks.append(f.from_diagonals(magnitudes * (1 - 2 * (raw & 1))).int())
    levels = torch.stack(blocks, dim=1).unflatten(1, (tiles, channels))
    levels[..., 0, 0] = levels[..., 0, 0].cumsum(1)
    return levels


def _read_tokens(
    reader: _Reader,
    tables: f.Tables,
    kind: int,
    extents: Tensor,
    previous_channel: Tensor,
    is_first: bool,
) -> Tensor:
    counts, priors = extents.new_tensor(f.EXTENTS)[extents], tables.priors[kind][extents]
    tokens = F.pad(torch.zeros_like(previous_channel), (0, 0, 0, 2))  # for diagonals -1 and -2
    for diagonal in range(int(counts.max())):
        prior = priors[:, f.FIRST_MEAN if is_first and diagonal == 0 else diagonal]
        earlier = tokens[:, diagonal - 1], tokens[:, diagonal - 2], previous_channel[:, diagonal]
        weights, wanted = tables.weights[kind, diagonal], diagonal < counts
        used = f.distributions(tables, weights, prior, f.neighbourhoods(*earlier))
        for lane in range(f.TILE)[f.lanes(diagonal)]:
            tokens[:, diagonal, lane] = reader.read_token(used[:, lane], wanted)
    return tokens[:, : f.DIAGONALS]

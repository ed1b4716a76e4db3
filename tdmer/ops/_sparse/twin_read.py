"""Decoding in plain torch: the definition of the kernels. All streams advance together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._layout import ImageShape, Spans
from tdmer.ops._sparse import format as f
from tdmer.ops._sparse.contexts import channel_class, distributions, neighbourhoods
from tdmer.ops._sparse.tables import Tables


def read_levels(spans: Spans, shape: ImageShape, tables: Tables) -> tuple[Tensor, Tensor]:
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
    levels: Tensor, shape: ImageShape, tables: Tables, inverse_step: int, precision: torch.dtype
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

    def __init__(self, data: Tensor, firsts: Tensor, lengths: Tensor, tables: Tables) -> None:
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


def _read_tiles(reader: _Reader, tables: Tables, tiles: int, channels: int) -> Tensor:
    """(streams, tiles, channels, 16, 16) levels."""
    everyone = torch.ones_like(reader.is_sound)
    extents = [torch.full_like(everyone, f.NO_EXTENT, dtype=torch.int64)] * channels
    no_extent, blocks = extents[0], []
    for tile in range(tiles):
        tokens = no_extent.new_zeros(len(everyone), f.DIAGONALS, f.TILE)
        for channel in range(channels):
            kind = channel_class(channel)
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
    tables: Tables,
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
        used = distributions(tables, weights, prior, neighbourhoods(*earlier))
        for lane in range(f.TILE)[f.lanes(diagonal)]:
            tokens[:, diagonal, lane] = reader.read_token(used[:, lane], wanted)
    return tokens[:, : f.DIAGONALS]

"""Encoding in plain torch: the definition of the kernels, byte for byte."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._layout import image_shape
from tdmer.ops._sparse import format as f
from tdmer.ops._sparse.contexts import token_of
from tdmer.ops._sparse.tables import Tables
from tdmer.ops._sparse.twin_levels import Levels, choose_levels, transform


def pad_to_tiles(images: Tensor) -> Tensor:
    """Repeats the last row and column."""
    height, width = images.shape[2:]
    rows, columns = (
        torch.arange(count * f.TILE, device=images.device).clamp_max(side - 1)
        for count, side in zip(f.tile_counts(image_shape(images)), (height, width), strict=True)
    )
    return images[:, :, rows[:, None], columns]


def encode(
    images: Tensor, tables: Tables, inverse_step: int, slots: Tensor, lengths: Tensor
) -> None:
    """Fill the start of each (image, stream) slot, and its length."""
    padded = pad_to_tiles(images)
    for numbers, regions in f.like_streams(image_shape(images)):
        strips = torch.stack([padded[:, c, rows] for c, rows in regions], dim=1).flatten(0, 1)
        levels = choose_levels(transform(f.to_tiles(strips), tables, inverse_step), tables)
        data, sizes = write_streams(levels, tables)
        slots[:, numbers, : data.shape[1]] = data.unflatten(0, (len(images), -1))
        lengths[:, numbers] = sizes.view(len(images), -1).int()


def write_streams(levels: Levels, tables: Tables) -> tuple[Tensor, Tensor]:
    """uint8 (streams, longest) bytes, and each stream's length."""
    in_block = f.to_diagonals(levels.values.new_ones(f.TILE, f.TILE)) > 0
    values, used = levels.values[..., in_block], levels.distributions[..., in_block]
    counts = values.new_tensor(f.EXTENTS)[levels.extents]
    is_coded = in_block.nonzero()[:, 0] < counts[..., None]
    tokens = token_of(values.abs())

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
    tokens: Tensor, used: Tensor, is_coded: Tensor, tables: Tables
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

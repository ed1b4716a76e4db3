"""The SparseTucker stream of docs/reference/formats.md: its geometry and its coder's tables.

csrc/sparse_format.h mirrors the constants and the layout of the tables.
"""

import functools
import json
import math
from fractions import Fraction
from importlib.resources import files
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._layout import ImageShape

TILE = 16
STRIP_HEIGHT = 2 * TILE
GROUP_CHANNELS = 4
LENGTH_BYTES = 3
DIAGONALS = 2 * TILE - 1
CHANNEL_CLASSES = 3  # the first channel of a group, the second, and the others

# How many diagonals a block codes, by its extent token.
EXTENTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 21, 25, 31)
NO_EXTENT = len(EXTENTS)  # stands for the neighbour that a first tile or channel lacks
FIRST_MEAN = DIAGONALS  # the prior of a stream's first means, which have nothing to differ from

# A magnitude is its token's base plus that many raw bits.
TOKEN_BITS = (0, 0, 0, 0, 0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 16)
TOKEN_BASES = tuple(sum(1 << bits for bits in TOKEN_BITS[:token]) for token in range(16))
ESCAPE, ESCAPE_BITS = 15, 4  # the symbol after which a token follows raw

STATE_BITS = 8
STATES = 1 << STATE_BITS
SCORES, SCORE_SHIFT = 1024, 2

STEP_SCALE = 1 << 16  # the step is this over `inverse_step`
MAX_INVERSE_STEP = 1 << 14
MAX_BLOCK_BYTES = 936  # 257 escaped symbols, and 256 magnitudes of 16 bits with their signs


def tile_counts(shape: ImageShape) -> tuple[int, int]:
    return -(-shape[1] // TILE), -(-shape[2] // TILE)


def padded_shape(shape: ImageShape) -> ImageShape:
    rows, columns = tile_counts(shape)
    return shape[0], rows * TILE, columns * TILE


def stream_regions(shape: ImageShape) -> list[tuple[slice, slice]]:
    """The channels and the rows of each stream, in order. Rows are padded to whole tiles."""
    channels, height, _ = padded_shape(shape)
    return [
        (slice(c, min(c + GROUP_CHANNELS, channels)), slice(y, min(y + STRIP_HEIGHT, height)))
        for c in range(0, channels, GROUP_CHANNELS)
        for y in range(0, height, STRIP_HEIGHT)
    ]


def stream_count(shape: ImageShape) -> int:
    return -(-shape[0] // GROUP_CHANNELS) * -(-shape[1] // STRIP_HEIGHT)


def stream_capacity(shape: ImageShape) -> int:
    """No stream is longer."""
    rows, columns = tile_counts(shape)
    return 8 + min(rows, 2) * columns * min(shape[0], GROUP_CHANNELS) * MAX_BLOCK_BYTES


def join_streams(slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A code is the lengths of all its streams but the last, and then the streams."""
    headers = _headers(lengths)
    width = int(lengths.max()) if len(lengths) else 0
    is_used = torch.arange(width, dtype=lengths.dtype, device=slots.device) < lengths[..., None]
    padded = torch.cat([headers, slots[..., :width].flatten(1)], dim=1)
    is_kept = torch.cat([torch.ones_like(headers, dtype=torch.bool), is_used.flatten(1)], dim=1)
    # NumPy copies whole runs of a mask, where torch first lists the position of every byte.
    data = torch.from_numpy(padded.numpy()[is_kept.numpy()]) if slots.is_cpu else padded[is_kept]
    return data, lengths.sum(1) + headers.shape[1]


def join_in_rows(slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`join_streams` without a wait: each code starts a row that is wide enough for any."""
    headers = _headers(lengths)
    rows = torch.cat([headers, slots.flatten(1)], dim=1)
    ends, places = (
        headers.shape[1] + lengths.cumsum(1),
        torch.arange(slots.shape[2], device=slots.device),
    )
    for stream in range(1, slots.shape[1]):  # each covers the unused end of the slot before it
        rows.scatter_(1, ends[:, stream - 1, None] + places, slots[:, stream])
    return rows, ends[:, -1]


def _headers(lengths: Tensor) -> Tensor:
    shifts = 8 * torch.arange(LENGTH_BYTES, device=lengths.device)
    return (lengths[:, :-1, None] >> shifts).byte().flatten(1)


def like_streams(shape: ImageShape) -> list[tuple[list[int], list[tuple[slice, slice]]]]:
    """The streams' numbers and regions, grouped by size so that each group is one batch."""
    groups: dict[tuple[int, int], tuple[list[int], list[tuple[slice, slice]]]] = {}
    for number, (channels, rows) in enumerate(stream_regions(shape)):
        size = channels.stop - channels.start, rows.stop - rows.start
        numbers, regions = groups.setdefault(size, ([], []))
        numbers.append(number)
        regions.append((channels, rows))
    return list(groups.values())


def to_tiles(strips: Tensor) -> Tensor:
    """(S, C, rows, W) to (S, tiles, C, 16, 16): down a column, up the next, and so on."""
    tiles = strips.unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE)).permute(0, 4, 2, 1, 3, 5)
    return _flip_odd_columns(tiles).flatten(1, 2)


def from_tiles(tiles: Tensor, columns: int) -> Tensor:
    strips = _flip_odd_columns(tiles.unflatten(1, (columns, -1))).permute(0, 3, 2, 4, 1, 5)
    return strips.flatten(4, 5).flatten(2, 3)


def _flip_odd_columns(tiles: Tensor) -> Tensor:
    flipped = tiles.clone()
    flipped[:, 1::2] = tiles[:, 1::2].flip(2)
    return flipped


def lanes(diagonal: int) -> slice:
    """The rows of a block that an anti-diagonal crosses."""
    return slice(max(0, diagonal - TILE + 1), min(diagonal + 1, TILE))


def to_diagonals(blocks: Tensor) -> Tensor:
    """(..., row, column) to (..., row + column, row), with zeros outside the block."""
    skewed = blocks.new_zeros(*blocks.shape[:-2], DIAGONALS, TILE)
    skewed[(..., *_diagonal_places(blocks.device))] = blocks
    return skewed


def from_diagonals(skewed: Tensor) -> Tensor:
    return skewed[(..., *_diagonal_places(skewed.device))]


def _diagonal_places(device: torch.device) -> tuple[Tensor, Tensor]:
    rows = torch.arange(TILE, device=device)[:, None]
    return rows + rows.T, rows


def cosines(size: int) -> Tensor:
    """The orthonormal DCT-II as float64 (frequency, sample), on the CPU."""
    samples = torch.arange(size, dtype=torch.float64, device="cpu")
    basis = torch.cos(math.pi / size * samples[:, None] * (samples + 0.5)) * math.sqrt(2 / size)
    basis[0] /= math.sqrt(2)
    return basis


# The coder's tables, expanded from the fitted model.


VERSION = 1  # of _sparse_model.json, which stored streams depend on
TOKEN_DISTRIBUTIONS, EXTENT_DISTRIBUTIONS = 24, 12
# The weights of a score: four neighbourhoods, and a constant.
NEAR, CORNER, FAR, CHANNEL, CONSTANT = range(5)

# The encoder's choices, which are no part of the format.
COSINE_BITS = 14
FRACTION_BITS = 6  # of an entry, in steps
BIT_PRICE = 0.12  # in squared steps
_TRIALS = 8  # extents that the CPU kernel tries at once


class Tables(NamedTuple):
    """Indexed by channel class (3), distribution (36), diagonal (31), lane, token or state."""

    cosines: Tensor  # float32 (16, 16)
    colours: Tensor  # float32 (channels - 1, 4, 4)
    fixed_cosines: Tensor  # int32, the same two with COSINE_BITS
    fixed_colours: Tensor
    token_codes: Tensor  # int32 (token,): base | raw bits << 16
    diagonal_counts: Tensor  # int32 (extent,), and a zero
    weights: Tensor  # int16 (class, diagonal, 5, lane)
    priors: Tensor  # int16 (class, extent, 32)
    transitions: Tensor  # int16 (distribution, state): symbol | bits << 4 | next state << 8
    prices: Tensor  # int16 (distribution, token), in squared 2^-FRACTION_BITS steps
    distribution_of: Tensor  # uint8 (score,)
    extent_distribution: Tensor  # uint8 (class, previous tile's extent, previous channel's)
    frequencies: Tensor  # uint8 (distribution, symbol), out of 256
    starts: Tensor  # uint8 (distribution, symbol): their running sum
    encoder_states: Tensor  # uint8 (distribution, start + occurrence)
    wide_transitions: Tensor  # int32: bits | symbol << 8 | next state << 16
    distribution_starts: Tensor  # int16: `distribution_of` times 256, for eight times the scores
    # The CPU encoder's forms of the above, which csrc/sparse_format.h describes.
    cosine_pairs: Tensor
    cheapest_token: Tensor
    trial_priors: Tensor
    score_limits: Tensor
    price_steps: Tensor
    encoder_steps: Tensor


def expand(model: dict[str, Any]) -> Tables:
    with torch.device("cpu"):
        colours = torch.zeros(GROUP_CHANNELS, 4, 4, dtype=torch.float64)
        for size in range(1, GROUP_CHANNELS + 1):
            colours[size - 1, :size, :size] = cosines(size)

        diagonal, row = torch.arange(DIAGONALS)[:, None], torch.arange(TILE)
        on_edge = ((row == 0) | (row == diagonal)).long()
        weights = torch.tensor(model["weights"])[:, diagonal, on_edge].mT
        frequencies = torch.tensor(model["frequencies"])
        machines = [_machine(row) for row in model["frequencies"]]
        moves = torch.tensor([transitions for transitions, _ in machines])
        scores, thresholds = torch.arange(8 * SCORES), torch.tensor(model["thresholds"])
        distribution_of = torch.bucketize(scores, thresholds, right=True)
        basis = cosines(TILE)
        fixed_cosines = (basis * 2**COSINE_BITS).round().int()
        priors = torch.tensor(model["priors"]).short()
        prices = torch.tensor([_prices(*x) for x in enumerate(model["frequencies"])]).short()
        limits = F.pad((thresholds << SCORE_SHIFT) - 1, (0, 1), value=2**15 - 1)
        grouped = prices[:TOKEN_DISTRIBUTIONS].view(_TRIALS, 3, -1).permute(2, 1, 0)
        price_steps = grouped.diff(dim=1, prepend=torch.zeros_like(grouped[:, :1]))
        steps = [_encoder_steps(*x) for x in enumerate(model["frequencies"])]
        return Tables(
            cosines=basis.float(),
            colours=colours.float(),
            fixed_cosines=fixed_cosines,
            fixed_colours=(colours * 2**COSINE_BITS).round().int(),
            token_codes=(torch.tensor(TOKEN_BASES) | torch.tensor(TOKEN_BITS) << 16).int(),
            diagonal_counts=torch.tensor([*EXTENTS, 0]).int(),
            weights=weights.short().contiguous(),
            priors=priors,
            transitions=moves.short(),
            prices=prices,
            distribution_of=distribution_of[:SCORES].byte(),
            extent_distribution=(TOKEN_DISTRIBUTIONS + torch.tensor(model["extents"])).byte(),
            frequencies=frequencies.byte(),
            starts=(frequencies.cumsum(1) - frequencies).byte(),
            encoder_states=torch.tensor([states for _, states in machines]).byte(),
            wide_transitions=(moves >> 4 & 15 | (moves & 15) << 8 | moves >> 8 << 16).int(),
            distribution_starts=(distribution_of * STATES).short(),
            cosine_pairs=fixed_cosines.short().view(TILE, -1, 2).transpose(0, 1),
            cheapest_token=grouped[1:].min().int(),
            trial_priors=torch.cat([priors[:, :_TRIALS], priors[:, -_TRIALS:]], dim=1).mT,
            score_limits=limits.short().view(_TRIALS, 3).T,
            price_steps=F.pad(price_steps, (0, 0, 0, 0, 2, 0)),
            encoder_steps=torch.tensor(steps).short(),
        )


@functools.cache
def tables_on(device: torch.device) -> Tables:
    if device.type != "cpu":
        return Tables(*(table.to(device) for table in tables_on(torch.device("cpu"))))
    return expand(json.loads((files(__package__) / "_sparse_model.json").read_bytes()))


@functools.cache
def native_tables_on(device: torch.device) -> Tensor:
    """A SparseTables struct. It is never freed, so a CUDA graph may keep its address."""
    tables = tables_on(torch.device("cpu"))
    return torch.cat([table.flatten().view(torch.uint8) for table in tables]).to(device)


def _machine(frequencies: list[int]) -> tuple[list[int], list[int]]:
    """tANS: each state's transition, and each symbol's states in rising order.

    A symbol's occurrences are spread evenly over the states. The escape takes the least likely.
    """
    occurrences = sorted(
        (symbol == ESCAPE, Fraction(2 * number + 1, frequency), symbol, frequency + number)
        for symbol, frequency in enumerate(frequencies)
        for number in range(frequency)
    )
    transitions = []
    for *_, symbol, value in occurrences:
        bits = STATE_BITS + 1 - value.bit_length()
        transitions.append(symbol | bits << 4 | ((value << bits) - STATES) << 8)
    return transitions, sorted(range(STATES), key=lambda state: occurrences[state][2:])


def _encoder_steps(distribution: int, frequencies: list[int]) -> list[tuple[int, int, int]]:
    steps = []
    for token in range(len(frequencies)):
        symbol = token if frequencies[token] else ESCAPE
        frequency = frequencies[symbol]
        most_bits = STATE_BITS + 1 - frequency.bit_length()
        bias = most_bits * 2 * STATES - (frequency << most_bits)
        offset = distribution * STATES + sum(frequencies[:symbol]) - frequency
        steps.append((bias, offset, int(symbol == ESCAPE)))
    return steps


def _prices(distribution: int, frequencies: list[int]) -> list[int]:
    prices = []
    for token, frequency in enumerate(frequencies):
        is_escaped = token == ESCAPE or frequency == 0
        bits = math.log2(STATES / (frequencies[ESCAPE] if is_escaped else frequency))
        bits += ESCAPE_BITS * is_escaped
        if distribution < TOKEN_DISTRIBUTIONS:
            bits += TOKEN_BITS[token] + (token > 0)
        prices.append(round(BIT_PRICE * bits * 4**FRACTION_BITS))
    return prices


# Which distribution codes a token. Integers only, so that every backend agrees.


def channel_class(channel: int) -> int:
    return min(channel, CHANNEL_CLASSES - 1)


def token_of(magnitudes: Tensor) -> Tensor:
    bases = magnitudes.new_tensor(TOKEN_BASES)
    return torch.bucketize(magnitudes.contiguous(), bases, right=True, out_int32=True) - 1


def neighbourhoods(last: Tensor, before_last: Tensor, previous_channel: Tensor) -> list[Tensor]:
    """For each lane of a diagonal, the four sums of tokens that its score weighs."""

    def raised(tokens: Tensor, rows: int) -> Tensor:
        return F.pad(tokens, (rows, -rows))

    near, far = last + raised(last, 1), before_last + raised(before_last, 2)
    return [near, raised(before_last, 1), far, previous_channel]


def distributions(tables: Tables, weights: Tensor, priors: Tensor, sums: list[Tensor]) -> Tensor:
    """`weights` are one diagonal's, and `priors` has one value for each block."""
    score = priors[..., None].int() + weights[CONSTANT]
    for weight, tokens in zip(weights, sums, strict=False):
        score = score + weight * tokens
    return tables.distribution_of[(score >> SCORE_SHIFT).clamp_max(SCORES - 1)].int()

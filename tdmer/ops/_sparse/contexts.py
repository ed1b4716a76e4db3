"""Which distribution codes a token. Integers only, so that every backend agrees."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.ops._sparse import format as f
from tdmer.ops._sparse.tables import CONSTANT, Tables


def channel_class(channel: int) -> int:
    return min(channel, f.CHANNEL_CLASSES - 1)


def token_of(magnitudes: Tensor) -> Tensor:
    bases = magnitudes.new_tensor(f.TOKEN_BASES)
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
    return tables.distribution_of[(score >> f.SCORE_SHIFT).clamp_max(f.SCORES - 1)].int()

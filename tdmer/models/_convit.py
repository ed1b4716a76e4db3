"""Transformer blocks: ConViT's gated positional self-attention, and DyTox's task attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MLP_RATIO = 4


def small_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))


def _linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias)
    layer.weight = small_parameter(out_features, in_features)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """In float32 on a CPU, where torch's bf16 attention has a much slower backward pass."""
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, visible)
    with torch.autocast("cpu", enabled=False):
        return _attend(query.float(), key.float(), value.float(), visible).bfloat16()


class _Block(nn.Module):
    """What both blocks share: projections, pre-LayerNorm, an MLP and stochastic depth."""

    def __init__(self, width: int, heads: int, drop_rate: float) -> None:
        super().__init__()
        self.heads = heads
        self.drop_rate = drop_rate
        self.norm = nn.LayerNorm(width)
        self.query = _linear(width, width, bias=False)
        self.key = _linear(width, width, bias=False)
        self.value = _linear(width, width, bias=False)
        self.output = _linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            _linear(width, MLP_RATIO * width),
            nn.GELU(),
            _linear(MLP_RATIO * width, width),
        )

    def by_head(self, x: Tensor) -> Tensor:
        """(N, length, width) as (N, heads, length, width / heads)."""
        return x.unflatten(2, (self.heads, x.shape[2] // self.heads)).transpose(1, 2)

    def add_branches(self, x: Tensor, attended: Tensor, drop_shape: tuple[int, ...]) -> Tensor:
        x = x + self.drop(self.output(attended.transpose(1, 2).flatten(2)), drop_shape)
        return x + self.drop(self.mlp(x), drop_shape)

    def drop(self, branch: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not (self.training and self.drop_rate):
            return branch
        return branch * F.dropout(branch.new_ones(shape), self.drop_rate)


class GatedPositionalBlock(_Block):
    """Each head blends attention by content with attention by relative position."""

    offsets: Tensor  # (query, key, 3): δx, δy and δx² + δy² from the query's patch to the key's

    def __init__(self, width: int, heads: int, drop_rate: float, grid: tuple[int, int]) -> None:
        super().__init__(width, heads, drop_rate)
        self.position = _linear(3, heads)
        self.gate = nn.Parameter(torch.ones(heads))
        places = torch.cartesian_prod(*(torch.arange(float(side)) for side in grid)).flip(1)
        deltas = places[None] - places[:, None]
        offsets = torch.cat([deltas, deltas.square().sum(dim=2, keepdim=True)], dim=2)
        self.register_buffer("offsets", offsets, persistent=False)
        self.start_as_convolution()

    @torch.no_grad()
    def start_as_convolution(self) -> None:
        """Point each of the first k² heads at one cell of a k×k kernel."""
        side = math.isqrt(self.heads)
        steps = torch.arange(side) - (side - 1) / 2
        self.position.weight[: side**2, :2] = 2 * torch.cartesian_prod(steps, steps)
        self.position.weight[: side**2, 2] = -1
        nn.init.eye_(self.value.weight)

    def forward(self, patches: Tensor, places: Tensor | None = None) -> Tensor:
        """`places` has the (N, k) numbers of the patches in the grid, if some are missing."""
        x = self.norm(patches)
        query, key, value = (self.by_head(f(x)) for f in (self.query, self.key, self.value))
        # Blending the results, not the weights, lets the content half use a fused kernel.
        by_content = _attend(query, key, value)
        if places is None:
            weights = self.position(self.offsets).permute(2, 0, 1).softmax(dim=2)
            by_position = torch.einsum("hqk,nhkd->nhqd", weights, value)
        else:
            offsets = self.offsets[places[:, :, None], places[:, None]]
            by_position = self.position(offsets).permute(0, 3, 1, 2).softmax(dim=3) @ value
        gate = self.gate.sigmoid()[:, None, None]
        attended = (1 - gate) * by_content + gate * by_position
        return self.add_branches(patches, attended, (patches.shape[0], 1, 1))


class TaskAttentionBlock(_Block):
    """Each token attends to itself and the patches, as if the block ran once for each token."""

    def forward(self, tokens: Tensor, patches: Tensor) -> Tensor:
        """Maps (tasks, width) tokens to (N, tasks, width) embeddings."""
        tasks = len(tokens)
        tokens = tokens.expand(patches.shape[0], -1, -1)
        x = self.norm(torch.cat([tokens, patches], dim=1))
        visible = torch.eye(tasks, x.shape[1], dtype=torch.bool, device=x.device)
        visible[:, tasks:] = True
        query, key, value = map(
            self.by_head, (self.query(x[:, :tasks]), self.key(x), self.value(x))
        )
        attended = _attend(query, key, value, visible)
        return self.add_branches(tokens, attended, (patches.shape[0], tasks, 1))

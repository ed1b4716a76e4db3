"""DyTox's network: a shared encoder, read by one token and one head for each task."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdmer.models._convit import GatedPositionalBlock, TaskAttentionBlock, small_parameter

LAST_DROP_RATE = 0.1  # stochastic depth rises to this from 0, over the encoder and the task block


class TokenOutputs(NamedTuple):
    features: Tensor  # (N, tasks × width)
    logits: Tensor
    divergence_logits: Tensor | None  # any old class, then each new one; None in the first task


class PatchEncoder(nn.Module):
    """Maps images to (N, patches, width)."""

    def __init__(
        self, image_shape: tuple[int, int, int], patch_size: int, width: int, heads: int, depth: int
    ) -> None:
        super().__init__()
        channels, rows, columns = image_shape
        if patch_size < 1 or rows % patch_size or columns % patch_size:
            raise ValueError(
                f"patch_size must divide the sides of the {columns}×{rows} images; "
                f"{patch_size} does not"
            )
        grid = (rows // patch_size, columns // patch_size)
        self.embed = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.positions = small_parameter(grid[0] * grid[1], width)
        drop_rates = [LAST_DROP_RATE * index / depth for index in range(depth)]
        self.blocks = nn.Sequential(
            *(GatedPositionalBlock(width, heads, rate, grid) for rate in drop_rates)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(self.embed(images).flatten(2).transpose(1, 2) + self.positions)


class TokenTransformer(nn.Module):
    def __init__(
        self, image_shape: tuple[int, int, int], patch_size: int, width: int, heads: int, depth: int
    ) -> None:
        super().__init__()
        self.width = width
        self.encoder: Any = PatchEncoder(image_shape, patch_size, width, heads, depth)
        self.task_block = TaskAttentionBlock(width, heads, LAST_DROP_RATE)
        self.tokens = nn.ParameterList()
        self.heads = nn.ModuleList()
        self.divergence_head: nn.Module | None = None

    def grow(self, classes: int) -> None:
        """Add a token and a head, and from the second task on start a new divergence head."""
        if self.heads:
            self.divergence_head = self.make_head(classes + 1)
        self.tokens.append(small_parameter(self.width))
        self.heads.append(self.make_head(classes))
        self.to(self.task_block.norm.weight)

    def make_head(self, outputs: int) -> nn.Module:
        return nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, outputs))

    def embeddings(self, images: Tensor) -> Tensor:
        """(N, tasks, width)."""
        return self.task_block(torch.stack(list(self.tokens)), self.encoder(images))

    def forward(self, images: Tensor) -> TokenOutputs:
        embeddings = self.embeddings(images)
        logits = [head(embeddings[:, task]) for task, head in enumerate(self.heads)]
        divergence = self.divergence_head(embeddings[:, -1]) if self.divergence_head else None
        return TokenOutputs(embeddings.flatten(1), torch.cat(logits, dim=1), divergence)

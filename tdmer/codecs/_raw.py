"""The codec that keeps the pixels."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tdmer.codecs._base import Codec
from tdmer.ops._checks import check_positions
from tdmer.ops._layout import ImageShape


@dataclass(frozen=True)
class Raw(Codec):
    """Uncompressed pixels: C·H·W bytes an image."""

    name: ClassVar[str] = "raw"
    lossless: ClassVar[bool] = True

    def _code_bytes(self, shape: ImageShape) -> int:
        return math.prod(shape)

    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        data = images.clone(memory_format=torch.contiguous_format).flatten(1)
        return data, torch.zeros(len(images), dtype=torch.float32, device=images.device)

    def _decode(self, data: Tensor, shape: ImageShape, index: Tensor | None) -> Tensor:
        if index is None:
            return data.clone().unflatten(1, shape)
        check_positions(index, len(data))
        return data[index].unflatten(1, shape)

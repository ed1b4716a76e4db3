"""What the codecs that go through TensorLy share: 8-bit parts, joined by weighted bonds."""

import math
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tdmer.codecs._base import Codec
from tdmer.codecs._packed import Packed
from tdmer.codecs._slices import decode_in_slices
from tdmer.codecs._tensor_parts import LEVELS, PIXEL_AXES, WEIGHTS, ZERO_POINT, QuantizedParts
from tdmer.ops import ImageShape, check_rank, image_shape, upload


@dataclass(frozen=True)
class TensorNetwork(Codec):
    """A code is a weight byte for each index of each bond, and then the parts' entries."""

    # Each part's axes, in the order of storing and contracting. All but c, h and w are bonds.
    _parts: ClassVar[tuple[str, ...]]
    _encodes_on_host: ClassVar[bool] = True
    _decodes_on_device: ClassVar[bool] = True

    rank: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", check_rank(self.rank))

    @abstractmethod
    def _bonds(self, shape: ImageShape) -> dict[str, int]:
        """Each bond's size, in the order of storing."""

    @abstractmethod
    def _fit(self, image: np.ndarray, bonds: dict[str, int], parts: QuantizedParts) -> None:
        """Decompose a float64 (C, H, W) image that is not black, and add every part to `parts`."""

    def _shapes(self, shape: ImageShape) -> dict[str, list[int]]:
        """The shapes of each bond's weights and of each part, keyed by their axes."""
        bonds = self._bonds(shape)
        sizes = bonds | dict(zip(PIXEL_AXES, shape, strict=True))
        return {axes: [sizes[axis] for axis in axes] for axes in (*bonds, *self._parts)}

    def _code_bytes(self, shape: ImageShape) -> int:
        return sum(map(math.prod, self._shapes(shape).values()))

    def _encode(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        try:
            import tensorly
        except ImportError:
            raise ImportError(
                f"Encoding with the {self.name} codec needs TensorLy. "
                "Install it with: pip install 'tdmer[tensor]'"
            ) from None
        shape = image_shape(images)
        bonds = self._bonds(shape)
        rows = np.full((len(images), self._code_bytes(shape)), ZERO_POINT, dtype=np.uint8)

        def fill(row: np.ndarray, image: np.ndarray) -> None:
            if image.any():  # TensorLy divides by the norm
                parts = QuantizedParts()
                self._fit(image.astype(np.float64, order="C"), bonds, parts)
                row[:] = parts.code((*bonds, *self._parts))

        # A thread can have a backend of its own. TensorLy's backend_context resets the global one.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tensorly.set_backend, "numpy", local_threadsafe=True).result()
            for row, image in zip(rows, images.cpu().numpy(), strict=True):
                thread.submit(fill, row, image).result()
        return Packed(torch.from_numpy(rows).to(images.device))

    def _decode(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        def decode(some: Packed) -> Tensor:
            return self._contract(some.data, shape).clamp_(0, 255).round_()

        with torch.autocast(codes.device.type, enabled=False):
            return decode_in_slices(codes, shape, index, decode)

    def _contract(self, rows: Tensor, shape: ImageShape) -> Tensor:
        shapes = self._shapes(shape)
        sizes = [math.prod(sides) for sides in shapes.values()]
        fields = dict(zip(shapes, rows.split(sizes, dim=1), strict=True))
        table = upload(torch.from_numpy(WEIGHTS).float(), rows.device)
        product, open_axes = table.new_ones(len(rows)), ""
        for axes in self._parts:
            part = (fields[axes].unflatten(1, shapes[axes]).float() - ZERO_POINT) / LEVELS
            for bond in (axis for axis in axes if axis in open_axes):
                part = torch.einsum(f"n{axes},n{bond}->n{axes}", part, table[fields[bond].long()])
            left = "".join(sorted(set(open_axes) ^ set(axes)))
            product = torch.einsum(f"n{open_axes},n{axes}->n{left}", product, part)
            open_axes = left
        return product

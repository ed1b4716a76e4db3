"""CIM with a different box for each image."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tdmer.codecs._cim import CIM, box_layout, candidate_pixels, source_pixels
from tdmer.codecs._files import RESTORE
from tdmer.codecs._packed import Packed, batch_slices
from tdmer.ops import ImageShape, image_shape

_DAMAGED = f"A cim-cam code is damaged: its box does not suit its length or the image. {RESTORE}"


@dataclass(frozen=True)
class CIMCam(CIM):
    """A variant of `CIM` that keeps a different box in each image. Codes vary in size.

    A training run finds the box around each image's subject. `tdmer.compress` and
    `ReplayMemory.add` have no such boxes, so they use the central box.

    The box encloses the peak of the class activation map of the image's true class, and all values
    above 0.6 once the map is scaled from 0 to 1. The CIM paper also learns the activation functions
    that give the map, as the codec `cim-learnt` does.

    Args:
        side: The longer side of the downsampled background, as a number of pixels. The default,
            None, halves the height and the width.
        box: The central box's share of the height and of the width, from 0 to 1. The default is
            0.5.
    """

    name: ClassVar[str] = "cim-cam"
    wants_boxes: ClassVar[bool] = True
    decodes_on_device: ClassVar[bool] = False

    def fixed_code_bytes(self, shape: ImageShape) -> None:
        return None

    def encode_packed(self, images: Tensor, boxes: Tensor | None = None) -> Packed:
        shape, device = image_shape(images), images.device
        if boxes is None:
            boxes = self._centre_box(shape, device).expand(len(images), 4)
        if boxes.shape != (len(images), 4) or not _lie_within(boxes, shape):
            raise ValueError(
                "Each image needs one box of top, left, height and width that lies within it."
            )
        boxes, grid = boxes.to(device, torch.int64), self._grid(shape)
        pixels = candidate_pixels(shape, grid, device)
        parts = [Packed.empty(None).to(device)]
        for part in batch_slices(len(images), math.prod(shape)):
            corners = _write_corners(boxes[part], shape)
            values = torch.cat([corners, images[part].flatten(2).mT[:, pixels].flatten(1)], dim=1)
            kept = box_layout(boxes[part], shape, grid)[0].repeat_interleave(shape[0], dim=1)
            kept = torch.cat([kept.new_ones(corners.shape), kept], dim=1)
            parts.append(Packed.of_sizes(values[kept], kept.sum(1)))
        return Packed.cat(parts)

    def decode_packed(self, codes: Packed, shape: ImageShape, index: Tensor | None) -> Tensor:
        starts, stops = codes.spans(index)
        head = 4 * _corner_bytes(shape)
        if (stops - starts < head).any():
            raise ValueError(_DAMAGED)
        corners = codes.data[starts[:, None] + torch.arange(head, device=codes.device)]
        boxes = _read_corners(corners, shape)
        if not _lie_within(boxes, shape):
            raise ValueError(_DAMAGED)
        images = codes.data.new_empty((len(starts), *shape))
        channels = torch.arange(shape[0], device=codes.device)[:, None]
        for part in batch_slices(len(starts), math.prod(shape)):
            kept, places = box_layout(boxes[part], shape, self._grid(shape))
            first = starts[part] + head
            if (first + shape[0] * kept.sum(1) != stops[part]).any():
                raise ValueError(_DAMAGED)
            sources = (first[:, None] + shape[0] * places)[:, None] + channels
            images[part] = codes.data.take(sources).unflatten(2, shape[1:])
        return images

    def through_codes(self, images: Tensor, boxes: Tensor | None = None) -> Tensor:
        if boxes is None or images.is_cpu:
            return super().through_codes(images, boxes)
        shape = image_shape(images)
        sources = source_pixels(boxes, shape, self._grid(shape))[:, None].expand(-1, shape[0], -1)
        return images.flatten(2).gather(2, sources).unflatten(2, shape[1:])


@dataclass(frozen=True)
class CIMLearnt(CIMCam):
    """The codes of `CIMCam`, in a run that learns the activations which find the boxes."""

    name: ClassVar[str] = "cim-learnt"
    only_in_runs: ClassVar[bool] = True


def _lie_within(boxes: Tensor, shape: ImageShape) -> bool:
    starts, sizes = boxes[:, :2], boxes[:, 2:]
    fits = (starts >= 0) & (sizes >= 1) & (starts + sizes <= boxes.new_tensor(shape[1:]))
    return bool(fits.all())


def _corner_bytes(shape: ImageShape) -> int:
    return 1 if max(shape[1:]) <= 256 else 2


def _write_corners(boxes: Tensor, shape: ImageShape) -> Tensor:
    """Encode each box's first row and column, then its last row and column, little-endian."""
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] - 1], dim=1)
    digits = torch.stack([corners % 256, corners // 256], dim=2)
    return digits[..., : _corner_bytes(shape)].flatten(1).to(torch.uint8)


def _read_corners(data: Tensor, shape: ImageShape) -> Tensor:
    corners = data.long()
    if _corner_bytes(shape) == 2:
        corners = corners[:, ::2] + 256 * corners[:, 1::2]
    return torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2] + 1], dim=1)

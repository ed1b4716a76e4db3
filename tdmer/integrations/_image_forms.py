"""Images as data sets give them, to and from the uint8 (C, H, W) that a memory stores."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_CHANNELS = (1, 3)


class ImageForm(NamedTuple):
    """An image's original type and layout, which are restored before its transforms run."""

    container: str  # "pil" and "array" have their channels last, and "tensor" first
    dtype: torch.dtype
    has_channels: bool

    def restore(self, pixels: Tensor) -> Any:
        if self.dtype.is_floating_point:
            pixels = pixels.to(self.dtype) / 255
        if not self.has_channels:
            pixels = pixels[0]
        elif self.container != "tensor":
            pixels = pixels.permute(1, 2, 0)
        pixels = pixels.contiguous()
        if self.container == "tensor":
            return pixels
        return Image.fromarray(pixels.numpy()) if self.container == "pil" else pixels.numpy()


def to_pixels(image: object) -> tuple[Tensor, ImageForm]:
    """Convert a grey or RGB image, of uint8 or of floats from 0 to 1, or raise ValueError."""
    if isinstance(image, Tensor):
        container, values = "tensor", image.detach().cpu()
    elif isinstance(image, Image.Image):
        if image.mode not in ("L", "RGB"):
            raise _refusal(f"a PIL image of mode {image.mode}", "Convert it to RGB or L.")
        container, values = "pil", torch.from_numpy(np.array(image))
    elif isinstance(image, np.ndarray) and image.dtype.kind in "uif":
        container, values = "array", torch.from_numpy(image.copy())
    else:
        raise _refusal(f"a {type(image).__name__}", "It takes PIL images, tensors and arrays.")

    form, shape = ImageForm(container, values.dtype, values.ndim == 3), tuple(values.shape)
    if values.ndim == 2:
        values = values[None]
    elif values.ndim == 3 and container != "tensor":
        values = values.permute(2, 0, 1)
    if values.ndim != 3 or len(values) not in _CHANNELS:
        raise _refusal(
            f"an input of shape {shape}",
            "It takes (C, H, W) tensors and (H, W, C) arrays with 1 or 3 channels, and (H, W).",
        )
    if values.dtype == torch.uint8:
        return values, form
    if not values.is_floating_point():
        raise _refusal(f"pixels of type {values.dtype}", "Convert them to uint8.")
    levels = (values.float() * 255).round()
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise _refusal(
            f"pixels from {values.min():.3g} to {values.max():.3g}",
            "Keep floats within 0 to 1, and normalise them in the benchmark's transforms.",
        )
    return levels.to(torch.uint8), form


def _refusal(subject: str, advice: str) -> ValueError:
    return ValueError(f"The compressed buffer cannot store {subject}. {advice}")

"""A packed batch of compressed images."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.codecs._base import Codec, check_codec
from tdmer.codecs._cp import CP
from tdmer.codecs._files import PathLike, Record, check_names, write_record
from tdmer.codecs._sections import describe_section, parse_image_shape, parse_section, split_codes
from tdmer.ops._checks import as_device, as_images, as_integers
from tdmer.ops._layout import ImageShape, image_shape

DEFAULT_CODEC = CP()


class Codes:
    """Compressed images of one shape. `tdmer.compress` and `tdmer.load` make them."""

    _kind = "codes"

    def __init__(
        self, codec: Codec, image_shape: ImageShape, data: Tensor, errors: Tensor | None
    ) -> None:
        self._codec = codec
        self._image_shape = image_shape
        self._data = data  # uint8 (N, code bytes)
        self._errors = errors

    @property
    def codec(self) -> Codec:
        return self._codec

    @property
    def image_shape(self) -> ImageShape:
        """(C, H, W) of every image."""
        return self._image_shape

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """All the bytes that decoding needs."""
        return self._data.numel()

    @property
    def errors(self) -> Tensor | None:
        """Each image's ‖x − decoded‖ / max(‖x‖, 1). Files omit it, so it is None after loading."""
        return self._errors

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return (
            f"<Codes: {len(self)} images of shape {self.image_shape}, {self.codec}, "
            f"{self.nbytes} bytes on {self.device}>"
        )

    def decode(self, index: Tensor | ArrayLike | None = None) -> Tensor:
        """The images at the positions `index`, or all of them, as uint8 (N, C, H, W)."""
        positions = None if index is None else as_integers(index, "index").to(self.device)
        return self._codec._decode(self._data, self._image_shape, positions)

    def to(self, device: torch.device | str) -> "Codes":
        """The same codes on `device`."""
        target = as_device(device)
        errors = None if self._errors is None else self._errors.to(target)
        return Codes(self._codec, self._image_shape, self._data.to(target), errors)

    def save(self, path: PathLike) -> None:
        """Write a file for `tdmer.load`, atomically."""
        write_record(path, self._to_record())

    def _to_record(self) -> Record:
        fields = {
            "kind": self._kind,
            "image_shape": list(self._image_shape),
            "sections": {"images": describe_section(self._codec, len(self))},
        }
        return Record(fields, {"images.data": self._data.flatten()})

    @classmethod
    def _from_record(cls, record: Record, device: torch.device) -> "Codes":
        fields, tensors = record
        check_names(fields, ("kind", "image_shape", "sections"), "fields")
        check_names(fields["sections"], ("images",), "sections")
        codec, count = parse_section(fields["sections"]["images"])
        check_names(tensors, ("images.data",), "tensors")
        shape = parse_image_shape(fields["image_shape"])
        data = split_codes(tensors["images.data"], count, codec._code_bytes(shape))
        return cls(codec, shape, data.to(device, copy=True), None)


def compress(images: Tensor | ArrayLike, codec: Codec = DEFAULT_CODEC) -> Codes:
    """Encode uint8 (N, C, H, W) images, on the device where they are."""
    check_codec(codec)
    pixels = as_images(images)
    return Codes(codec, image_shape(pixels), *codec._encode(pixels))

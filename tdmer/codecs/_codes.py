"""A packed batch of compressed images."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tdmer.codecs._base import Codec, check_codec
from tdmer.codecs._catalog import Catalog, make_catalog, parse_catalog
from tdmer.codecs._cp import CP
from tdmer.codecs._files import PathLike, Record, check_names, write_record
from tdmer.codecs._packed import Packed
from tdmer.codecs._sections import (
    describe_section,
    parse_codes,
    parse_image_shape,
    parse_section,
    section_tensors,
    tensor_names,
)
from tdmer.ops import ImageShape, Layout, as_device, as_integers, check_positions, image_shape

DEFAULT_CODEC = CP()
_NO_CATALOG = Catalog()


class Codes:
    """A batch of N compressed images or feature maps of one shape. Its length is N.

    Get one from `tdmer.compress` or `tdmer.load`. The constructor is for tdmer's internal use.
    """

    _kind = "codes"

    def __init__(
        self,
        codec: Codec,
        image_shape: ImageShape,
        packed: Packed,
        errors: Tensor | None,
        catalog: Catalog = _NO_CATALOG,
    ) -> None:
        self._codec = codec
        self._image_shape = image_shape
        self._packed = packed
        self._errors = errors
        self._catalog = catalog.to(packed.device)

    @property
    def codec(self) -> Codec:
        """The `Codec` that made the codes."""
        return self._codec

    @property
    def image_shape(self) -> ImageShape:
        """The shape (C, H, W) of every image."""
        return self._image_shape

    @property
    def device(self) -> torch.device:
        """The torch device that holds the codes."""
        return self._packed.device

    @property
    def nbytes(self) -> int:
        """The bytes needed to decode all the images. Labels and names are not counted."""
        return self._packed.nbytes

    @property
    def errors(self) -> Tensor | None:
        """Each image's relative error, ‖x − decoded‖ / max(‖x‖, 1), as a float32 (N,) tensor.

        For `FloatCP` the divisor is ‖x‖. Files do not store the errors, so this is None after
        `tdmer.load`.
        """
        return self._errors

    @property
    def labels(self) -> Tensor | None:
        """The labels as an int64 (N,) tensor on the codes' device, or None if there are none."""
        return self._catalog.labels

    @property
    def class_names(self) -> list[str] | None:
        """The list of class names, indexed by label, or None if there are no names."""
        return self._catalog.class_names

    @property
    def file_names(self) -> list[str] | None:
        """Each image's path relative to the folder that `tdmer compress` read, or None."""
        return self._catalog.file_names

    def __len__(self) -> int:
        return len(self._packed)

    def __repr__(self) -> str:
        return (
            f"<Codes: {len(self)} images of shape {self.image_shape}, {self.codec}, "
            f"{self.nbytes} bytes on {self.device}>"
        )

    def decode(self, index: Tensor | ArrayLike | None = None) -> Tensor:
        """Decode some or all of the images.

        Args:
            index: Positions from 0 to `len(self) - 1`, as an integer tensor, array or list. The
                default, None, decodes every image.

        Returns:
            A uint8 tensor of shape (M, C, H, W) on the codes' device, with one image per position.
            `FloatCP` gives float32.
        """
        if index is None:
            return self._codec._decode(self._packed, self._image_shape, None)
        positions = as_integers(index, "index")
        check_positions(positions, len(self))
        return self._codec._decode(self._packed, self._image_shape, positions.to(self.device))

    def to(self, device: torch.device | str) -> "Codes":
        """Return the same `Codes` on `device`, which is a torch device or its name."""
        target = as_device(device)
        errors = None if self._errors is None else self._errors.to(target)
        return Codes(self._codec, self._image_shape, self._packed.to(target), errors, self._catalog)

    def save(self, path: PathLike) -> None:
        """Write the codes, labels and names to a file that `tdmer.load` reads.

        The write is atomic: an interruption leaves any earlier file intact. The method returns
        None.

        Args:
            path: The file to write, as a string or a path. Its folder must exist.
        """
        write_record(path, self._to_record())

    def _to_record(self) -> Record:
        fields = {
            "kind": self._kind,
            "image_shape": list(self._image_shape),
            "sections": {"images": describe_section(self._codec, len(self))},
        }
        return Record(fields, section_tensors("images", self._packed) | self._catalog.tensors())

    @classmethod
    def _from_record(cls, record: Record, device: torch.device) -> "Codes":
        fields, tensors = record
        check_names(fields, ("kind", "image_shape", "sections"), "fields")
        check_names(fields["sections"], ("images",), "sections")
        codec, count = parse_section(fields["sections"]["images"])
        shape = parse_image_shape(fields["image_shape"], codec)
        code_bytes = codec._code_bytes(shape)
        optional = tensors.keys() & set(Catalog._fields)
        check_names(tensors, (*tensor_names("images", code_bytes), *optional), "tensors")
        packed = parse_codes(tensors, "images", count, code_bytes)
        return cls(codec, shape, packed.to(device, copy=True), None, parse_catalog(tensors, count))


def compress(
    images: Tensor | ArrayLike,
    codec: Codec = DEFAULT_CODEC,
    *,
    labels: Tensor | ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    layout: Layout | None = None,
) -> Codes:
    """Compress a batch of images or feature maps, and measure each one's error.

    Args:
        images: A uint8 tensor or NumPy array of shape (N, C, H, W). `FloatCP` takes floats instead.
        codec: The `Codec` to use. The default is `CP(rank=12)`.
        labels: N class labels to keep with the codes, as an integer tensor, array or list. The
            default is None.
        class_names: A list of strings, where item i names label i. It needs `labels`. The default
            is None.
        layout: "NCHW", or "NHWC" if the channels come last. Decoding always gives NCHW. The
            default, None, means "NCHW", but refuses uint8 images that look like NHWC.

    Returns:
        `Codes` on the images' device. Their `decode` method gives the images back.
    """
    pixels = check_codec(codec)._accept(images, layout)
    codec._code_bytes(image_shape(pixels))  # refuses a shape that the codec cannot store
    catalog = make_catalog(len(pixels), labels, class_names)
    return Codes(codec, image_shape(pixels), *codec._encode_and_measure(pixels), catalog)

"""The codec that keeps a JPEG file's scan."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from tdmer.codecs._base import Dial
from tdmer.codecs._jpeg_header import header, quantisation_tables, scan_of
from tdmer.codecs._pillow import MODES, PillowCodec, write_file
from tdmer.ops import ImageShape

_HALF_CHROMA = b"\xff"  # ends a 4:2:0 code. No scan ends so, since a 0 follows each of its 0xFF
_MARKER = re.compile(rb"\xff(?!\x00)")
# libjpeg reads up to eight bytes ahead. Given an end marker instead of these, it would complete a
# truncated scan with grey, and only warn.
_LOOKAHEAD = b"\xff\x00" * 8
# Raising the quality of a photo lowers its squared error about as bytes to the minus this power.
_ERROR_EXPONENT = 1.3


@dataclass(frozen=True)
class JPEG(PillowCodec):
    """A codec that stores each image as baseline JPEG, with the standard tables.

    It takes grey or RGB images and runs on the CPU. Each colour image gets the chroma subsampling
    that suits it better, 4:2:0 or 4:4:4. Codes vary in size, and omit the headers that all images
    share, so a code is not a JPEG file.

    Args:
        quality: libjpeg's quality, as a number from 1 to 100. The default is 75. It may be a
            fraction. A higher quality gives larger and more accurate codes.
    """

    name: ClassVar[str] = "jpeg"
    _feature: ClassVar[str] = "jpg"
    _lowest_quality: ClassVar[int] = 1

    @classmethod
    def _candidates(cls) -> tuple["JPEG", ...]:
        return tuple(map(cls, (10, 25, 50, 75, 90)))

    def _encode_picture(self, picture: Image.Image) -> bytes:
        if picture.mode == "L":
            return self._scan(picture, "4:4:4")
        pixels, shape = np.asarray(picture, dtype=np.int32), (3, picture.height, picture.width)

        def cost(code: bytes) -> float:
            misses = pixels - np.asarray(self._decode_picture(code, shape))
            return (int(np.square(misses).sum(dtype=np.int64)) + 1) * len(code) ** _ERROR_EXPONENT

        halved, full = self._scan(picture, "4:2:0"), self._scan(picture, "4:4:4")
        return min(halved + _HALF_CHROMA, full, key=cost)

    def _scan(self, picture: Image.Image, subsampling: str) -> bytes:
        tables = quantisation_tables(self.quality)
        return scan_of(write_file(picture, "JPEG", qtables=tables, subsampling=subsampling))

    def _decode_picture(self, code: bytes, shape: ImageShape) -> Image.Image:
        channels, height, width = shape
        scan = code.removesuffix(_HALF_CHROMA)
        if not scan or _MARKER.search(scan):
            raise ValueError("it is not a scan")
        file = header(shape, self.quality, len(scan) == len(code)) + scan + _LOOKAHEAD
        # Image.open would first parse the header in Python, which takes longer than a small scan.
        return Image.frombytes(MODES[channels], (width, height), file, "jpeg", MODES[channels], "")

    def _dial(self, shape: ImageShape) -> Dial:
        return Dial("quality", 1, 100, 0.5)

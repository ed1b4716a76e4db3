"""The codec that keeps the AV1 frame of an AVIF file."""

from dataclasses import dataclass
from typing import ClassVar

from PIL import Image

from tdmer.codecs._avif_header import file_around, frame_of, stream_around, stream_of
from tdmer.codecs._base import Dial
from tdmer.codecs._pillow import PillowCodec, read_file, write_file
from tdmer.ops import ImageShape

_SPEED = 4
_AOM_OPTIONS = {"tune": "psnr", "enable-cdef": "1", "sb-size": "64"}
# This prefix marks a code that holds the whole stream, because tdmer cannot rebuild its header.
# A frame that disables probability adaptation can start with this byte, so it is stored whole too.
_WHOLE_STREAM = b"\x80"


@dataclass(frozen=True)
class AVIF(PillowCodec):
    """A codec that stores each image as AVIF, without chroma subsampling and tuned for PSNR.

    It takes grey or RGB images and runs on the CPU. Codes vary in size, and omit the headers that
    all images share.

    Args:
        quality: A number from 0 to 100, by default 75. A higher quality gives larger and more
            accurate codes. Encoding rounds it to an integer.
    """

    name: ClassVar[str] = "avif"
    _feature: ClassVar[str] = "avif"

    def _encode_picture(self, picture: Image.Image) -> bytes:
        channels = len(picture.getbands())
        file = write_file(
            picture,
            "AVIF",
            quality=round(self.quality),
            subsampling="4:0:0" if channels == 1 else "4:4:4",
            range="full",
            codec="aom",
            speed=_SPEED,
            max_threads=1,
            autotiling=False,
            advanced=_AOM_OPTIONS,
        )
        stream = stream_of(file)
        frame = frame_of(stream, (channels, picture.height, picture.width))
        return _WHOLE_STREAM + stream if frame is None or frame.startswith(_WHOLE_STREAM) else frame

    def _decode_picture(self, code: bytes, shape: ImageShape) -> Image.Image:
        stream = code[1:] if code.startswith(_WHOLE_STREAM) else stream_around(code, shape)
        return read_file(file_around(stream, shape), "AVIF", shape[0])

    def _dial(self, shape: ImageShape) -> Dial:
        return Dial("quality", 0, 100)

"""JPEG at a given PSNR: simplejpeg on a CPU, and nvJPEG through TorchCodec on a GPU."""

import functools
import io
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from bench.equal_psnr import lowest_quality
from bench.rig import Rig, Work
from bench.table import Entry
from tests.photos import psnr

# From files to a function that decodes them all, and returns (C, H, W) images.
Opener = Callable[[list[bytes]], Callable[[], Sequence[Tensor]]]


class Setting(NamedTuple):
    name: str
    work: Work | None = None
    psnr: float | None = None


def jpeg_decoders(rig: Rig, images: Tensor, level: float) -> list[Setting]:
    """Each setting at its lowest quality that reaches `level`, or one entry that says why not."""
    library = "nvJPEG" if rig.on_gpu else "simplejpeg"
    try:
        settings = _nvjpeg_settings(rig.device) if rig.on_gpu else _simplejpeg_settings(images)
    except (ImportError, OSError, RuntimeError) as error:
        return [Setting(f"{library} is missing: {str(error).splitlines()[0]}")]
    pictures = [Image.fromarray(image) for image in images.permute(0, 2, 3, 1).numpy()]

    @functools.cache
    def files(sampling: str, quality: float) -> list[bytes]:
        return [_encode(picture, sampling, int(quality)) for picture in pictures]

    def round_trip(sampling: str, opener: Opener, quality: float) -> Tensor:
        return torch.stack(list(opener(files(sampling, quality))()))

    decoders = []
    for sampling, options, opener in settings:
        trip = functools.partial(round_trip, sampling, opener)
        if quality := lowest_quality(images, level, trip, range(1, 101)):
            name = f"{library}, {sampling}{options}, quality {quality}"
            work = opener(files(sampling, quality))
            decoders.append(Setting(name, work, psnr(images, trip(quality))))
    return decoders or [Setting(f"{library} does not reach {level:.2f} dB")]


def jpeg_encoders(images: Tensor, level: float) -> list[Setting]:
    """Likewise for simplejpeg's encoder, which is given the images in its own layout."""
    try:
        from simplejpeg import decode_jpeg, encode_jpeg
    except ImportError as error:
        return [Setting(f"simplejpeg is missing: {error}")]
    arrays = list(images.permute(0, 2, 3, 1).contiguous().numpy())

    def encode(sampling: str, fastdct: bool, quality: float) -> list[bytes]:
        return [encode_jpeg(array, quality, "RGB", sampling, fastdct) for array in arrays]

    def round_trip(sampling: str, fastdct: bool, quality: float) -> Tensor:
        decoded = [torch.from_numpy(decode_jpeg(x)) for x in encode(sampling, fastdct, quality)]
        return torch.stack(decoded).permute(0, 3, 1, 2)

    encoders = []
    for sampling, fastdct in itertools.product(("420", "444"), (False, True)):
        trip = functools.partial(round_trip, sampling, fastdct)
        if quality := lowest_quality(images, level, trip, range(1, 101)):
            name = f"simplejpeg, {':'.join(sampling)}{', fastdct' * fastdct}, quality {quality}"
            work = functools.partial(encode, sampling, fastdct, quality)
            encoders.append(Setting(name, work, psnr(images, trip(quality))))
    return encoders or [Setting(f"simplejpeg does not reach {level:.2f} dB")]


def race_against(
    rig: Rig, ours: dict[str, Work], rivals: list[Setting], count: int
) -> tuple[dict[str, float], list[Entry]]:
    """Our seconds a call, and the rivals' entries for one of their `count` images."""
    seconds = rig.race(ours | {rival.name: rival.work for rival in rivals if rival.work})
    entries = [
        Entry(name, seconds[name] / count if work else None, db) for name, work, db in rivals
    ]
    return seconds, entries


def _encode(picture: Image.Image, sampling: str, quality: int) -> bytes:
    """Huffman tables fitted to the image are shorter to parse, and so is its stream."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality, subsampling=sampling, optimize=True)
    return file.getvalue()


def _simplejpeg_settings(images: Tensor) -> list[tuple[str, str, Opener]]:
    from simplejpeg import decode_jpeg

    out = torch.empty_like(images, memory_format=torch.channels_last)
    buffers = list(out.permute(0, 2, 3, 1).numpy())

    def opener(fastdct: bool, fastupsample: bool, files: list[bytes]) -> Callable[[], Tensor]:
        def decode() -> Tensor:
            for file, buffer in zip(files, buffers, strict=True):
                decode_jpeg(file, fastdct=fastdct, fastupsample=fastupsample, buffer=buffer)
            return out

        return decode

    return [
        (
            sampling,
            ", fastdct" * fastdct + ", fastupsample" * fastupsample,
            functools.partial(opener, fastdct, fastupsample),
        )
        for sampling, fastupsample in (("4:2:0", False), ("4:2:0", True), ("4:4:4", False))
        for fastdct in (False, True)
    ]


def _nvjpeg_settings(device: torch.device) -> list[tuple[str, str, Opener]]:
    from torchcodec.decoders import decode_jpeg

    def opener(files: list[bytes]) -> Callable[[], Sequence[Tensor]]:
        """nvJPEG reads from the host's memory, and takes a list as one batch."""
        sources = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
        return lambda: decode_jpeg(sources, device=device)

    opener([_encode(Image.new("RGB", (32, 32)), "4:2:0", 75)])()  # a build without CUDA raises
    return [(sampling, "", opener) for sampling in ("4:2:0", "4:4:4")]

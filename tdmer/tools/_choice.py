"""A codec from its name and flags."""

import dataclasses
from collections.abc import Mapping

import torch

from tdmer.codecs import CODECS, Codec, at_ratio, compress, make_codec, sample_positions
from tdmer.tools._errors import ToolError
from tdmer.tools._image_set import ImageSet

CODEC_REFUSALS = (ValueError, ImportError)  # for a shape that it cannot take, or a missing package
_FLAGS = ("quality", "rank", "side")


def codec_from_flags(
    name: str,
    parameters: Mapping[str, float],
    ratio: float | None = None,
    options: Mapping[str, object] | None = None,
) -> Codec:
    """The codec with the flags and options that were typed. A ratio is only checked."""
    own = [field.name for field in dataclasses.fields(CODECS[name]) if field.name in _FLAGS]
    options = dict(options or {})
    for flag in parameters:
        if options.get(flag, parameters[flag]) != parameters[flag]:
            raise ToolError(f"--{flag} and --option {flag} differ; give only one of them")
        if flag not in own:
            hint = "".join(f"; it takes --{other}" for other in own)
            raise ToolError(f"the {name} codec has no --{flag}{hint}")
    if ratio is not None:
        if not own and not hasattr(CODECS[name], "dial"):
            raise ToolError(f"the {name} codec has no setting for --ratio to choose")
        if given := [*parameters, *(flag for flag in own if flag in options)]:
            raise ToolError(f"--ratio chooses --{given[0]}; give only one of them")
        if not 0 < ratio < float("inf"):
            raise ToolError(f"--ratio must be a positive number, not {ratio:g}")
    values = {flag: int(x) if float(x).is_integer() else x for flag, x in parameters.items()}
    try:
        return make_codec(name, options | values)
    except ValueError as error:
        raise ToolError(str(error)) from error


def fit_codec(codec: Codec, images: ImageSet, ratio: float | None, device: torch.device) -> Codec:
    """`codec`, set to `ratio` on a sample if there is one, and known to take these images."""
    blank = torch.zeros(1, *images.shape, dtype=torch.uint8, device=device)
    try:
        if ratio is not None:
            count = len(sample_positions(len(images), blank.numel()))
            codec = at_ratio(codec, images.sample(count, skip_damaged=True)[0].to(device), ratio)
        compress(blank, codec)
    except CODEC_REFUSALS as error:
        raise ToolError(str(error)) from error
    return codec


def describe_codec(codec: Codec) -> str:
    """Such as `cp, rank 12`."""
    parameters = dataclasses.asdict(codec).items()
    return ", ".join([codec.name, *(f"{key} {x}" for key, x in parameters if x is not None)])

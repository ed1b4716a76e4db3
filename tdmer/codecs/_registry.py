"""Codecs by the name that files and settings use."""

from tdmer.codecs._base import Codec
from tdmer.codecs._cp import CP
from tdmer.codecs._raw import Raw

CODECS: dict[str, type[Codec]] = {
    Raw.name: Raw,
    CP.name: CP,
}

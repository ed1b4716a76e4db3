"""Image codecs, packed batches of compressed images, and the file container."""

from tdmer.codecs._base import Codec
from tdmer.codecs._codes import Codes, compress
from tdmer.codecs._cp import CP
from tdmer.codecs._raw import Raw

__all__ = ["CP", "Codec", "Codes", "Raw", "compress"]

"""Class-incremental learning with a compressed replay memory."""

from tdmer.codecs import CP, Codec, Codes, Raw, compress
from tdmer.memory import ReplayMemory, load
from tdmer.ops import Augment, CPFactors, Draws, QuantizedFactors, cp_als, quantize, reconstruct

__version__ = "0.1.0"

__all__ = [
    "CP",
    "Augment",
    "CPFactors",
    "Codec",
    "Codes",
    "Draws",
    "QuantizedFactors",
    "Raw",
    "ReplayMemory",
    "compress",
    "cp_als",
    "load",
    "quantize",
    "reconstruct",
]

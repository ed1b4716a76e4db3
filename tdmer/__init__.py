"""Class-incremental learning with a compressed replay memory."""

from tdmer.codecs import (
    AVIF,
    CIM,
    CP,
    JPEG,
    CIMCam,
    Codec,
    Codes,
    Downsample,
    Raw,
    SparseTucker,
    TensorRing,
    TensorTrain,
    Tucker,
    WebP,
    compress,
)
from tdmer.memory import ReplayMemory, load
from tdmer.ops import Augment, CPFactors, Draws, QuantizedFactors, cp_als, quantize, reconstruct

__version__ = "0.1.0"

__all__ = [
    "AVIF",
    "CIM",
    "CP",
    "JPEG",
    "Augment",
    "CIMCam",
    "CPFactors",
    "Codec",
    "Codes",
    "Downsample",
    "Draws",
    "QuantizedFactors",
    "Raw",
    "ReplayMemory",
    "SparseTucker",
    "TensorRing",
    "TensorTrain",
    "Tucker",
    "WebP",
    "compress",
    "cp_als",
    "load",
    "quantize",
    "reconstruct",
]

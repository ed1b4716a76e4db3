"""Batched CP-ALS, quantisation, reconstruction and training batches, on any device."""

from tdmer.ops._augment import Augment, Draws
from tdmer.ops._factors import CPFactors, QuantizedFactors, cp_als, quantize, reconstruct

__all__ = [
    "Augment",
    "CPFactors",
    "Draws",
    "QuantizedFactors",
    "cp_als",
    "quantize",
    "reconstruct",
]

"""Class-incremental learning with a compressed replay memory."""

import importlib as _importlib
import typing as _typing

from tdmer import _moved
from tdmer.codecs import (
    AVIF,
    CIM,
    CP,
    JPEG,
    CIMCam,
    Codec,
    Codes,
    CustomCodec,
    Dial,
    Downsample,
    FloatCP,
    Raw,
    SparseTucker,
    TensorRing,
    TensorTrain,
    Tucker,
    WebP,
    compress,
    register_codec,
)
from tdmer.memory import ReplayMemory, load
from tdmer.ops import (
    Augment,
    CPFactors,
    Draws,
    QuantizedFactors,
    RankScan,
    cp_als,
    parafac,
    quantize,
    reconstruct,
    scan_ranks,
)

__version__ = "0.1.0"

_moved.find_former_modules()

# The trainer takes seconds to import, so its names are loaded when they are first used.
_HOMES = {
    "DataError": "tdmer.data",
    "DivergenceError": "tdmer.experiment",
    "Model": "tdmer._api",
    "SettingsError": "tdmer.experiment",
    "evaluate": "tdmer._api",
    "learn": "tdmer._api",
    "load_model": "tdmer._api",
    "register_backbone": "tdmer.models",
    "register_learner": "tdmer.learners",
    "run": "tdmer._api",
}

if _typing.TYPE_CHECKING:
    from tdmer._api import Model, evaluate, learn, load_model, run
    from tdmer.data import DataError
    from tdmer.experiment import DivergenceError, SettingsError
    from tdmer.learners import register_learner
    from tdmer.models import register_backbone
else:

    def __getattr__(name: str) -> object:
        if name == "learners":
            return _importlib.import_module("tdmer.learners")
        if name not in _HOMES:
            raise AttributeError(f"module 'tdmer' has no attribute {name!r}")
        return getattr(_importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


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
    "CustomCodec",
    "DataError",
    "Dial",
    "DivergenceError",
    "Downsample",
    "Draws",
    "FloatCP",
    "Model",
    "QuantizedFactors",
    "RankScan",
    "Raw",
    "ReplayMemory",
    "SettingsError",
    "SparseTucker",
    "TensorRing",
    "TensorTrain",
    "Tucker",
    "WebP",
    "compress",
    "cp_als",
    "evaluate",
    "learn",
    "load",
    "load_model",
    "parafac",
    "quantize",
    "reconstruct",
    "register_backbone",
    "register_codec",
    "register_learner",
    "run",
    "scan_ranks",
]

"""Codecs by the name that files and settings use."""

from tdmer.codecs._avif import AVIF
from tdmer.codecs._base import Codec
from tdmer.codecs._cim import CIM
from tdmer.codecs._cim_cam import CIMCam
from tdmer.codecs._cp import CP
from tdmer.codecs._downsample import Downsample
from tdmer.codecs._jpeg import JPEG
from tdmer.codecs._raw import Raw
from tdmer.codecs._sparse_tucker import SparseTucker
from tdmer.codecs._tensor_ring import TensorRing
from tdmer.codecs._tensor_train import TensorTrain
from tdmer.codecs._tucker import Tucker
from tdmer.codecs._webp import WebP

CODECS: dict[str, type[Codec]] = {
    Raw.name: Raw,
    CP.name: CP,
    SparseTucker.name: SparseTucker,
    JPEG.name: JPEG,
    WebP.name: WebP,
    AVIF.name: AVIF,
    Downsample.name: Downsample,
    CIM.name: CIM,
    CIMCam.name: CIMCam,
    Tucker.name: Tucker,
    TensorTrain.name: TensorTrain,
    TensorRing.name: TensorRing,
}

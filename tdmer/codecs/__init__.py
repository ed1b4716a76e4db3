"""Image codecs, packed batches of compressed images, and the file container.

Only the names in `__all__` are public. The others are for the other packages of tdmer.
"""

from tdmer.codecs._avif import AVIF
from tdmer.codecs._base import Codec, Dial, at_ratio, check_codec, sample_positions
from tdmer.codecs._catalog import Catalog, make_catalog
from tdmer.codecs._cim import CIM
from tdmer.codecs._cim_cam import CIMCam
from tdmer.codecs._codes import (
    DEFAULT_CODEC,
    Codes,
    compress,
    describe_section,
    parse_codes,
    parse_image_shape,
    parse_section,
    section_tensors,
    tensor_names,
)
from tdmer.codecs._cp import CP
from tdmer.codecs._downsample import Downsample
from tdmer.codecs._files import (
    FORMAT,
    METADATA_KEY,
    PARTIAL_FILES,
    RESTORE,
    UPGRADE,
    PathLike,
    Record,
    check_names,
    open_record,
    write_atomically,
    write_record,
    wrong_kind,
)
from tdmer.codecs._float_cp import FloatCP
from tdmer.codecs._jpeg import JPEG
from tdmer.codecs._packed import OFFSET_BYTES, Packed, gather_spans
from tdmer.codecs._patches import Patches, RestoredPatches
from tdmer.codecs._raw import Raw
from tdmer.codecs._registry import (
    BUILT_IN_CODECS,
    CODECS,
    CustomCodec,
    image_codecs,
    make_codec,
    register_codec,
)
from tdmer.codecs._sparse_tucker import GRADED_CODEC, SparseTucker
from tdmer.codecs._tensor_ring import TensorRing
from tdmer.codecs._tensor_train import TensorTrain
from tdmer.codecs._tucker import Tucker
from tdmer.codecs._webp import WebP

__all__ = [
    "AVIF",
    "CIM",
    "CP",
    "JPEG",
    "CIMCam",
    "Codec",
    "Codes",
    "CustomCodec",
    "Dial",
    "Downsample",
    "FloatCP",
    "Raw",
    "SparseTucker",
    "TensorRing",
    "TensorTrain",
    "Tucker",
    "WebP",
    "compress",
    "register_codec",
]

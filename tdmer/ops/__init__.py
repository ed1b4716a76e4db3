"""Batched CP-ALS, quantisation, reconstruction and training batches, on any device.

Only the names in `__all__` are public. The others are for the other packages of tdmer.
"""

from tdmer.ops._backends import (
    CPU_LEVELS,
    backend_name,
    backend_report,
    has_cpu_kernels,
    is_better_on_host,
)
from tdmer.ops._batch import (
    Augment,
    Draws,
    apply_policy,
    batch,
    draw_resized_boxes,
    output_type,
    prepare,
)
from tdmer.ops._checks import (
    MAX_RANK,
    MAX_SIDE,
    Layout,
    as_device,
    as_images,
    as_integers,
    channels_first,
    check_image_shape,
    check_integer,
    check_number,
    check_plugin_name,
    check_positions,
    check_rank,
    check_sweeps,
)
from tdmer.ops._convolution import (
    CHANNELS,
    WINOGRAD_OPS,
    Unit,
    convolve,
    infer_chain,
    suits_winograd,
    train_chain,
)
from tdmer.ops._cp import (
    CPFactors,
    QuantizedFactors,
    cp_als,
    decode_cp,
    encode_cp,
    quantize,
    reconstruct,
)
from tdmer.ops._float_codes import (
    as_float_tensors,
    check_finite,
    decode_float_cp,
    encode_float_cp,
    float_batch,
    float_code_bytes,
)
from tdmer.ops._float_fit import RankScan, parafac, scan_ranks
from tdmer.ops._float_layout import check_tensor_shape, raw_float_bytes
from tdmer.ops._gpu import driver_version, upload, why_no_gpu
from tdmer.ops._layout import (
    KIND_CODED,
    KIND_RAW,
    Batch,
    Decoder,
    ImageShape,
    Store,
    Transform,
    TransformKind,
    code_bytes,
    code_spans,
    image_shape,
    named_transform,
)
from tdmer.ops._native_backend import is_native_shape
from tdmer.ops._sparse_codes import decode_sparse, encode_sparse, round_trip_sparse
from tdmer.ops._sparse_format import MAX_INVERSE_STEP, VERSION

__all__ = [
    "Augment",
    "CPFactors",
    "Draws",
    "QuantizedFactors",
    "RankScan",
    "cp_als",
    "parafac",
    "quantize",
    "reconstruct",
    "scan_ranks",
]

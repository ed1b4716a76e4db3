"""Compressing a data set, comparing codecs on it, and looking into saved files.

The names below are for the other packages of tdmer. They may change in any release.
"""

from tdmer.tools._compare import (
    COMMON_PSNRS,
    SECONDS_A_CODEC,
    SPEED_PSNR,
    Comparison,
    Point,
    bytes_at_psnr,
    compare_codecs,
    default_sample_size,
    nearest_point,
    plot_curves,
)
from tdmer.tools._compress import codec_from_flags, compress_set, describe_codec, fit_codec
from tdmer.tools._contents import (
    DEFAULT_IMAGES,
    MOST_IMAGES,
    Contents,
    Tile,
    draw_sheet,
    draw_tiles,
    read_contents,
)
from tdmer.tools._image_set import LAYOUTS, SPLITS, ImageSet, open_image_set
from tdmer.tools._output import (
    ToolError,
    check_output,
    for_spreadsheet,
    output_named_after,
    printable,
)

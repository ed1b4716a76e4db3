"""Data sets, class splits and the stream of training batches.

The names below are for the other packages of tdmer. They may change in any release.
"""

from tdmer.data._benchmarks import CIFAR_10, CIFAR_100, DOWNLOAD_FOLDER
from tdmer.data._copies import pooled, refuse_tests_alone, without_copies
from tdmer.data._dataset import (
    LAYOUT_OPTIONS,
    DataError,
    DataOptions,
    Dataset,
    Found,
    Split,
    TensorSplit,
    find_classes,
    read_classes,
    some,
    unused_options,
)
from tdmer.data._decode import WHOLE_PHOTO, Source, View, as_rgb, decode, typed_source, view_of
from tdmer.data._encoded import GROUP, EncodedSplit, Workers, pixel_hash, with_views_kept
from tdmer.data._files import (
    CHECKSUM,
    FILE,
    LOOSE_IMAGES,
    ORIGIN_BYTES,
    FileSources,
    file_names,
    find_images,
    is_clutter,
    is_same_file,
    origins,
    plain_name,
    subfolders,
    without_known,
)
from tdmer.data._images import (
    ResidentImages,
    Shard,
    TaskImages,
    TaskMaps,
    Uploads,
    labels_of,
    must_stream,
    open_images,
    remembered_images,
)
from tdmer.data._layout import TEST_WORDS, by_preference, find_split
from tdmer.data._listings import list_files, protocol_for
from tdmer.data._policies import POLICIES, Policy
from tdmer.data._pool import Adaptation, Pool
from tdmer.data._registry import DATASETS, OWN_DATASETS, check_images, with_checksums
from tdmer.data._splits import held_out, shuffled_classes, split_into_tasks, with_validation
from tdmer.data._table import NoLabels
from tdmer.data._torch_datasets import TORCH, lent

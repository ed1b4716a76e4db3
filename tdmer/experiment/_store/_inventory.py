"""What a run found in its data when it began."""

from dataclasses import dataclass
from typing import Any

# For "training" and for "test", each label's number of images and a checksum of their bytes.
Fingerprint = dict[str, list[list[int]]]


@dataclass(frozen=True)
class Inventory:
    """Kept in checkpoints, so that the run can resume without the finished tasks' files."""

    class_names: list[str]  # of the whole data set, including classes that are not learnt
    class_sizes: list[int]  # training images, by label
    skipped: list[str]  # damaged files
    # Checkpoints of the first release lack these two fields.
    layout: dict[str, Any] | None = None  # how the data was read; only its reader interprets this
    fingerprint: Fingerprint | None = None

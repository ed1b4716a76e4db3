"""What a run found in its data when it began."""

from dataclasses import dataclass
from typing import Any

# For "training" and for "test", each label's number of images and a checksum of their bytes.
Fingerprint = dict[str, list[list[int]]]


@dataclass(frozen=True)
class Inventory:
    """A checkpoint keeps it, so that the run can go on without the finished tasks' files."""

    class_names: list[str]  # all of the data set's
    class_sizes: list[int]  # training images, by label
    skipped: list[str]  # damaged files
    # Checkpoints of the first release have neither.
    layout: dict[str, Any] | None = None  # how the data was read, in its reader's own terms
    fingerprint: Fingerprint | None = None

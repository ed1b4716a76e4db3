"""What the trainer lends to a hook that optimises something by itself."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from tdmer.ops import Batch


class Sampler(Protocol):
    """Gives normalised batches. Its random choices follow from the run's seed and its place."""

    def pool(self, batch_size: int, count: int | None = None) -> Iterator[Batch]:
        """`count` augmented images of the training pool, or all of them, in random order."""

    def balanced(self, batch_size: int) -> Iterator[Batch]:
        """The exemplars, and as many images of each new class as an old class has, augmented.

        The new images have passed through the codec in the same proportion as the exemplars.
        """

    def exemplars(self, batch_size: int) -> Iterator[Batch]:
        """Every exemplar in the memory, unaugmented."""


class EpochEnd(NamedTuple):
    """The argument of a stage's `after_epoch`."""

    epoch: int  # the one that has just ended, from 0
    epochs: int  # of the stage
    rate: float  # the learning rate with which the epoch began
    sampler: Sampler


class RawExemplars(NamedTuple):
    """The new classes' uncompressed exemplars. A network's input is `pixels * scale + bias`."""

    pixels: Tensor  # uint8 (N, C, H, W)
    labels: Tensor
    scale: Tensor  # (C, 1, 1)
    bias: Tensor  # (C, 1, 1)

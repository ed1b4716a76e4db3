"""Adaptive training: new images that have been through the codec, so artefacts mean nothing."""

from dataclasses import dataclass

from torch import Tensor

from tdmer.codecs import Codec, Packed
from tdmer.memory import BoxFinder


@dataclass(frozen=True)
class Adaptation:
    """Each epoch adds `copies` decoded images, and puts `replaced` in their originals' place."""

    codec: Codec
    copies: int = 0
    replaced: int = 0
    find_boxes: BoxFinder | None = None  # for a codec that wants them

    def encode(self, images: Tensor, labels: Tensor) -> Packed:
        return self.codec._encode(images, self._boxes(images, labels))

    def round_trip(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.codec._round_trip(images, self._boxes(images, labels))

    def _boxes(self, images: Tensor, labels: Tensor) -> Tensor | None:
        return None if self.find_boxes is None else self.find_boxes(images, labels)

"""The classifiers that are fitted to the memory, and how a finished run stores its classifiers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tdmer.codecs import Record
from tdmer.experiment._training._calibration import Calibration
from tdmer.experiment._training._ridge import RidgeHead


class NearestMean:
    """Scores each class by how close its mean exemplar features are, on the unit sphere."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        sums = torch.zeros(classes, features.shape[1], dtype=torch.float64)
        sums.index_add_(0, labels.cpu(), F.normalize(features).cpu().double())
        self._prototypes = F.normalize(sums).to(features)
        self._absent = torch.bincount(labels, minlength=classes).to(features.device) == 0

    def scores(self, features: Tensor) -> Tensor:
        return (features @ self._prototypes.T).masked_fill(self._absent, -torch.inf)


Head = NearestMean | RidgeHead
_KINDS: dict[str, type[Head]] = {"nme": NearestMean, "ridge": RidgeHead}


@dataclass(frozen=True)
class Classifiers:
    """What scoring has fitted, by the classifier's name."""

    heads: Mapping[str, Head]
    calibrations: Mapping[str, Calibration]

    def to_record(self) -> Record:
        tensors = {
            f"{name}.{attribute.removeprefix('_')}": tensor
            for name, head in self.heads.items()
            for attribute, tensor in vars(head).items()
        }
        return Record({name: asdict(x) for name, x in self.calibrations.items()}, tensors)

    @classmethod
    def from_record(cls, record: Record, device: torch.device) -> "Classifiers":
        heads: dict[str, Head] = {}
        for key, tensor in record.tensors.items():
            name, attribute = key.split(".")
            head = heads.setdefault(name, object.__new__(_KINDS[name]))
            setattr(head, f"_{attribute}", tensor.to(device))
        calibrations = {
            name: Calibration(x["scale"], tuple(x["quantiles"]))
            for name, x in record.fields.items()
        }
        return cls(heads, calibrations)

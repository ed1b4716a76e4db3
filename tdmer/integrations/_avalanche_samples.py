"""Taking an Avalanche data set apart into untransformed samples and their transforms.

Avalanche's public methods cannot remove frozen transforms, nor say which transforms a sample
gets, so this module walks its tree of data sets. It is the only one that uses its private names.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from torch import nn
from torch.utils.data import Subset
from torchvision.datasets import VisionDataset

TASK_LABELS = "targets_task_labels"


class Layer(NamedTuple):
    """One step of a sample's transforms. Avalanche's checkpoints name it, so it must not move."""

    train: Callable[..., Any] | None
    evaluation: Callable[..., Any] | None
    is_frozen: bool

    def wrap(self, dataset: Any) -> AvalancheDataset:
        groups = TransformGroups({"train": self.train, "eval": self.evaluation})
        if self.is_frozen:
            return AvalancheDataset([dataset], frozen_transform_groups=groups)
        return AvalancheDataset([dataset], transform_groups=groups)


class Sample(NamedTuple):
    image: Any
    label: Any  # before any transform of labels
    layers: tuple[Layer, ...]  # in the order in which they apply


def untransformed_samples(dataset: AvalancheDataset) -> Iterator[Sample]:
    for name, attribute in dataset._data_attributes.items():
        if attribute.use_in_getitem and name != TASK_LABELS:
            raise ValueError(f"The compressed buffer cannot store the data attribute {name!r}.")
    return (untransformed_sample(dataset, position) for position in range(len(dataset)))


def untransformed_sample(dataset: AvalancheDataset, position: int) -> Sample:
    item, layers = _read(dataset._flat_data, position)
    if not isinstance(item, tuple | list) or len(item) != 2:
        found = f"{len(item)} values" if isinstance(item, tuple | list) else type(item).__name__
        raise ValueError(f"The compressed buffer stores pairs of image and label, not {found}.")
    return Sample(item[0], item[1], layers)


def _read(node: Any, position: int) -> tuple[Any, tuple[Layer, ...]]:
    if isinstance(node, FlatData):
        child, position = node._get_idx(position)
        item, layers = _read(node._datasets[child], position)
        for name, is_frozen in (("_frozen_transform_groups", True), ("_transform_groups", False)):
            groups = getattr(node, name, None)
            if groups is not None and (groups["train"], groups["eval"]) != (None, None):
                layers += (Layer(groups["train"], groups["eval"], is_frozen),)
        return item, layers
    if isinstance(node, Subset):
        return _read(node.dataset, int(node.indices[position]))
    if isinstance(node, VisionDataset) and getattr(node, "transform", None) is not None:
        plain = copy.copy(node)
        plain.transform = nn.Identity()
        return plain[position], (Layer(node.transform, node.transform, is_frozen=True),)
    return node[position], ()

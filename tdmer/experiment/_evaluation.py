"""Features for herding, and the accuracy of each classifier."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer import Augment, ReplayMemory
from tdmer.data._dataset import LabelledImages
from tdmer.models._classifier import Outputs
from tdmer.ops._batch import prepare

BATCH_SIZE = 256


@dataclass(frozen=True)
class Accuracy:
    """Top-1 in percent, over all test images seen and over those of each task."""

    overall: float
    by_task: list[float]


@torch.no_grad()
def infer(network: nn.Module, images: Tensor, transform: Augment) -> Outputs:
    """The network's outputs, in eval mode, for uint8 images."""
    network.eval()
    batches = (prepare(chunk, augment=transform) for chunk in images.split(BATCH_SIZE))
    return _concatenate(network(batch) for batch in batches)


@torch.no_grad()
def exemplar_features(
    network: nn.Module, memory: ReplayMemory, transform: Augment, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The features and labels of all exemplars, raw and decoded."""
    network.eval()
    features, labels = [], []
    for index in torch.arange(len(memory), device=device).split(BATCH_SIZE):
        images, batch_labels, _ = memory.batch(index, augment=transform, dtype=torch.float32)
        features.append(network(images).features)
        labels.append(batch_labels)
    return torch.cat(features), torch.cat(labels)


def nearest_mean(features: Tensor, exemplars: Tensor, exemplar_labels: Tensor) -> Tensor:
    """For each row of `features`, the label whose mean exemplar is nearest on the unit sphere."""
    labels, positions = exemplar_labels.unique(return_inverse=True)
    membership = F.one_hot(positions).T.to(exemplars.dtype)  # index_add is not deterministic
    prototypes = F.normalize(membership @ F.normalize(exemplars))
    return labels[(features @ prototypes.T).argmax(1)]


def evaluate(
    network: nn.Module,
    memory: ReplayMemory | None,
    tests: Sequence[LabelledImages],
    transform: Augment,
) -> dict[str, Accuracy]:
    """Score each classifier that the learner has on `tests`, which holds one entry per task."""
    outputs = _concatenate(infer(network, test.images, transform) for test in tests)
    predictions = {"softmax": outputs.logits.argmax(1)}
    if memory is not None and len(memory):
        exemplars = exemplar_features(network, memory, transform, outputs.features.device)
        predictions["nme"] = nearest_mean(outputs.features, *exemplars)
    labels = [test.labels for test in tests]
    return {name: score(predicted, labels) for name, predicted in predictions.items()}


def score(predicted: Tensor, labels_by_task: list[Tensor]) -> Accuracy:
    def percent(hits: Tensor) -> float:
        return 100 * int(hits.sum()) / len(hits)

    hits = predicted == torch.cat(labels_by_task)
    parts = hits.split([len(labels) for labels in labels_by_task])
    return Accuracy(percent(hits), [percent(part) for part in parts])


def _concatenate(outputs: Iterable[Outputs]) -> Outputs:
    return Outputs(*(torch.cat(parts) for parts in zip(*outputs, strict=True)))

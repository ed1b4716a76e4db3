"""The accuracy of each classifier."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.data import Shard, TaskImages
from tdmer.experiment._processes import ProcessGroup
from tdmer.experiment._store import Accuracy
from tdmer.experiment._training._forward import forward_in
from tdmer.experiment._training._ridge import RidgeHead
from tdmer.learners import Learner, Task
from tdmer.memory import ReplayMemory
from tdmer.models import Outputs
from tdmer.ops import KIND_RAW, Augment, prepare

_MOST_IMAGES, _MOST_PIXELS = 256, 1 << 22  # in a batch
MAX_CONFUSION_CLASSES = 2000  # the matrix's size is quadratic in the classes


class Tally:
    """One classifier's counts over the test images."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._classes = classes
        # For each class: its test images, its top-1 hits and its top-5 hits.
        self._counts = torch.zeros(classes, 3, dtype=torch.int64, device=device)
        side = classes if classes <= MAX_CONFUSION_CLASSES else 0
        self._confusion = self._counts.new_zeros(side, side)

    def add(self, scores: Tensor, labels: Tensor) -> None:
        predicted, ones = scores.argmax(1), torch.ones_like(labels)
        right = predicted == labels
        in_top5 = (scores.topk(min(5, self._classes)).indices == labels[:, None]).any(1)
        self._counts.index_add_(0, labels, torch.stack([ones, right, right | in_top5], dim=1))
        if len(self._confusion):
            self._confusion.index_put_((labels, predicted), ones, accumulate=True)

    def accuracy(self, tasks: Sequence[Task], processes: ProcessGroup) -> Accuracy:
        counts = processes.sum(self._counts).cpu()

        def percent(start: int, stop: int) -> float | None:
            images, right, _ = counts[start:stop].sum(0).tolist()
            return 100 * right / images if images else None

        images, right, in_top5 = counts.sum(0).tolist()
        by_task = [percent(task.old_classes, task.seen_classes) for task in tasks]
        return Accuracy(
            overall=100 * right / images,
            top5=100 * in_top5 / images,
            old=percent(0, tasks[-1].old_classes),
            new=by_task[-1],
            by_task=by_task,
            confusion=processes.sum(self._confusion).tolist() if len(self._confusion) else None,
        )


class NearestMean:
    """Scores each class by how close its mean exemplar features are, on the unit sphere."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        sums = torch.zeros(classes, features.shape[1], dtype=torch.float64)
        sums.index_add_(0, labels.cpu(), F.normalize(features).cpu().double())
        self._prototypes = F.normalize(sums).to(features)
        self._absent = torch.bincount(labels, minlength=classes).to(features.device) == 0

    def scores(self, features: Tensor) -> Tensor:
        return (features @ self._prototypes.T).masked_fill(self._absent, -torch.inf)


def infer(network: nn.Module, images: Tensor) -> Outputs:
    """A forward pass for herding or scoring: in float32, whatever the precision of training."""
    return forward_in("fp32", network, images)


def batch_size_for(shape: Sequence[int]) -> int:
    """How many images of this shape to herd or score at once."""
    return min(_MOST_IMAGES, max(1, _MOST_PIXELS // (shape[-2] * shape[-1])))


def normalised(
    images: TaskImages, transform: Augment, shard: Shard
) -> Iterator[tuple[Tensor, Tensor]]:
    for pixels, labels in images.batches(batch_size_for(images.shape), shard):
        yield prepare(pixels, augment=transform), labels


@torch.no_grad()
def evaluate(
    learner: Learner,
    memory: ReplayMemory | None,
    tests: Sequence[TaskImages],
    tasks: Sequence[Task],
    transform: Augment,
    processes: ProcessGroup,
    nme_raw_only: bool = False,
) -> dict[str, Accuracy]:
    """Score each classifier that the learner has. Each test image goes to one process."""
    learner.eval()
    classes, others = tasks[-1].seen_classes, learner.other_networks()
    heads = fit_heads(learner, memory, transform, classes, nme_raw_only) if memory else {}
    names = ["softmax", *heads, *others]
    tallies = {name: Tally(classes, tests[-1].labels.device) for name in names}
    for test in tests:
        for images, labels in normalised(test, transform, processes.shard):
            outputs = infer(learner, images)
            tallies["softmax"].add(outputs.logits, labels)
            for name, head in heads.items():
                tallies[name].add(head.scores(outputs.features), labels)
            for name, network in others.items():
                tallies[name].add(infer(network, images).logits, labels)
    return {name: tally.accuracy(tasks, processes) for name, tally in tallies.items()}


def fit_heads(
    network: nn.Module, memory: ReplayMemory, transform: Augment, classes: int, nme_raw_only: bool
) -> dict[str, NearestMean | RidgeHead]:
    """Fit the nearest-mean and ridge classifiers to the exemplars' features."""
    assert memory.image_shape is not None
    parts = []
    positions = torch.arange(len(memory), device=memory.device)
    for index in positions.split(batch_size_for(memory.image_shape)):
        images, labels, kinds = memory.batch(index, augment=transform, dtype=torch.float32)
        both = (infer(network, x).features for x in (images, images.flip(3)))
        parts.append((*both, labels, kinds))
    features, mirrored, labels, kinds = map(torch.cat, zip(*parts, strict=True))

    heads: dict[str, NearestMean | RidgeHead] = {}
    used = kinds == KIND_RAW if nme_raw_only else slice(None)
    if len(labels[used]):
        heads["nme"] = NearestMean(features[used], labels[used], classes)
    heads["ridge"] = RidgeHead(torch.cat([features, mirrored]), labels.repeat(2), classes)
    return heads

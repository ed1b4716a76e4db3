"""Starting directions for new classes' proxies, taken from their images' features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._base import Task, TaskImages

_MAX_SWEEPS = 100


def class_features(backbone: nn.Module, task: Task, images: TaskImages) -> list[Tensor]:
    """The unit-length features of each new class's images, on the CPU."""
    batches = [(F.normalize(backbone(pixels)).cpu(), labels.cpu()) for pixels, labels in images()]
    features, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    return [features[labels == label] for label in task.labels]


def k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from a k-means++ start. With too few distinct points, centres repeat."""
    centres = points[torch.randint(len(points), (1,))]
    while len(centres) < count:
        odds = torch.cdist(points, centres).amin(dim=1).square() + 1e-12
        centres = torch.cat([centres, points[torch.multinomial(odds, 1)]])
    for _ in range(_MAX_SWEEPS):
        members = F.one_hot(torch.cdist(points, centres).argmin(dim=1), count).T.to(points)
        sizes = members.sum(dim=1, keepdim=True)
        moved = torch.where(sizes > 0, members @ points / sizes, centres)
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres

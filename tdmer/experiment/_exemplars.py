"""What the network has to say about new exemplars: their boxes, and MRDC's quality."""

import torch
from torch import Tensor, nn

from tdmer import Augment
from tdmer.codecs import Codec
from tdmer.data._images import TaskImages
from tdmer.experiment._activation_boxes import activation_boxes
from tdmer.experiment._evaluation import batch_size_for, features_of
from tdmer.experiment._mrdc import choose_quality
from tdmer.memory._herding import herd
from tdmer.memory._selection import BoxFinder
from tdmer.ops._batch import prepare


def box_finder(codec: Codec, network: nn.Module, transform: Augment) -> BoxFinder | None:
    def find(images: Tensor, labels: Tensor) -> Tensor:
        size = batch_size_for(images.shape)
        batches = zip(images.split(size), labels.split(size), strict=True)
        boxes = [activation_boxes(network, prepare(x, augment=transform), y) for x, y in batches]
        return torch.cat(boxes)

    return find if codec._wants_boxes else None


def mrdc_quality(
    network: nn.Module, new: TaskImages, features: Tensor, per_class: int, transform: Augment
) -> int:
    """Judged on the `per_class` images of each class that herding picks first."""
    labels, features = new.labels.cpu(), features.cpu()
    classes = [
        new.read(rows.numpy()[herd(features[rows], min(per_class, len(rows)))])
        for rows in ((labels == label).nonzero()[:, 0] for label in labels.unique())
    ]

    def features_of_images(images: Tensor) -> Tensor:
        batches = images.to(new.labels.device).split(batch_size_for(images.shape))
        return features_of(network, ((prepare(x, augment=transform), x) for x in batches))

    return choose_quality(features_of_images, classes)

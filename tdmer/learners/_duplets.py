"""MECIL's duplets (Zhao et al., 2021), after its abstract. It is mixed into any learner."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tdmer.learners._base import Learner, Setup, Stage, Task, first_task_loss
from tdmer.learners._schedule import SteppedSGD
from tdmer.models import split_parameters

REFIT_SCHEDULE = SteppedSGD(epochs=20, weight_decay=0, initial_rate=0.01)


class Pairs(NamedTuple):
    """One forward pass that serves two versions of a batch."""

    images: Tensor  # those of `clean`, then those in which `decoded` differs
    labels: Tensor
    kinds: Tensor
    clean: Any
    decoded: Any
    decoded_places: Tensor  # where each image of `decoded` is in `images`


class Duplets(Learner):
    """Trains on each new image beside its decoded copy, and then refits the head on the memory.

    A pair counts as one image of the batch, and its loss is the mean of the host's two losses. With
    random resized crops, the crop is encoded instead of the whole image. `--adaptive-share` and
    `--decoded-share` must be 0.

    With FOSTER, the refitted head is the scored network's, and not the student's.
    """

    usual_settings = (("raw_fraction", 0.0), ("adaptive_share", 0.0), ("decoded_share", 0.0))

    def __init__(self, setup: Setup, **options: Any) -> None:
        super().__init__(setup, **options)
        self._image_shape = setup.image_shape

    def stages(self, task: Task) -> list[Stage]:
        own = [with_pairs(x) if x.pool == "mixed" else x for x in super().stages(task)]
        network, head = _InEvalMode(self), self._head_parameters
        return [*own, Stage("refit", network, head, first_task_loss, REFIT_SCHEDULE, "memory")]

    def _head_parameters(self) -> list[nn.Parameter]:
        blank = next(self.parameters()).new_zeros(1, *self._image_shape)
        return split_parameters(self.eval(), self.parameters(), blank).head

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if config["codec"] == "raw" or config["raw_fraction"] == 1:
            return "duplets need compressed exemplars, but these are all raw; give another --codec"
        if not any(stage.paired for stage in self.stages(Task(0, 0, (1, 1)))):
            return f"duplets pair new images, but {config['learner']} never trains on them"
        return super().objection(config)


def with_pairs(stage: Stage) -> Stage:
    """The stage, with each image's loss averaged over its original and its decoded copy."""
    pair, loss = partial(_pair, stage.mix), partial(_mean_loss, stage.loss)
    return replace(stage, paired=True, mix=pair, loss=loss)


def _pair(mix: Callable[[Any], Any] | None, batch: Any) -> Pairs:
    images, rows, device = batch.images, batch.decoded_rows, batch.images.device
    clean, decoded = batch, batch._replace(images=images.index_copy(0, rows, batch.decoded))
    places, added = torch.arange(len(images), device=device), batch.decoded
    if mix is not None:  # it may blend an exemplar with a new image, so that all images differ
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            clean = mix(clean)
        decoded = mix(decoded)
        rows, added = places, decoded.images
    places = places.index_copy(0, rows, len(images) + places[: len(rows)])
    both = torch.cat([clean.images, added])
    return Pairs(both, clean.labels, clean.kinds, clean, decoded, places)


def _mean_loss(loss: Callable[[Any, Any], Tensor], outputs: Any, pairs: Pairs) -> Tensor:
    """The host sees two whole batches, so that its means over a part of a batch stay right."""

    def outputs_at(rows: slice | Tensor) -> Any:
        per_image = (len(pairs.images),)
        return tree_map_only(Tensor, lambda x: x[rows] if x.shape[:1] == per_image else x, outputs)

    clean = loss(outputs_at(slice(len(pairs.labels))), pairs.clean)
    return (clean + loss(outputs_at(pairs.decoded_places), pairs.decoded)) / 2


class _InEvalMode(nn.Module):
    """The network itself, not a copy, with its BatchNorm statistics held."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def train(self, mode: bool = True) -> "_InEvalMode":
        return super().train(False)

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

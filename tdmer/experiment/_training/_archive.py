"""With `--archive`: compressed test images, on which later runs score the old classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tdmer.codecs import SparseTucker
from tdmer.data import (
    ORIGIN_BYTES,
    Shard,
    TaskImages,
    TaskMaps,
    Workers,
    labels_of,
    origins,
    remembered_images,
)
from tdmer.experiment._planning import Plan
from tdmer.experiment._training._evaluation import infer, network_for, normalised
from tdmer.experiment._training._pools import open_labels
from tdmer.learners import Learner
from tdmer.memory import ReplayMemory

GUESS, SCORE, MAPS = "guess", "score", "maps"  # the extras, beside each image's origin
_IMAGES_A_CLASS = 100
_USUAL_RATIO = 10


def new_archive(plan: Plan) -> ReplayMemory:
    """It stays on the CPU, as no training step reads it."""
    map_bytes = 2 * math.prod(plan.map_shape or ()) * has_flat_maps(plan)
    image_bytes = math.prod(plan.dataset.image_shape) // _USUAL_RATIO + ORIGIN_BYTES + map_bytes
    codec = plan.compression.codec
    return ReplayMemory(
        codec=codec if isinstance(codec, SparseTucker) else SparseTucker(),
        raw_fraction=0,
        max_error=None,
        seed=plan.training.seed,
        bytes_per_class=_IMAGES_A_CLASS * image_bytes,
    )


def has_flat_maps(plan: Plan) -> bool:
    """Such maps are small enough to keep, so that no image passes through the front again."""
    return plan.map_shape is not None and plan.map_shape[1:] == (1, 1)


def archived_tests(plan: Plan, archive: ReplayMemory) -> TaskImages:
    """In order of position: their maps if those were kept, and otherwise the images."""
    if has_flat_maps(plan):
        maps = archive.get_extras(range(len(archive)))[MAPS]
        return TaskMaps(maps, labels_of(archive).to(plan.device))
    return remembered_images(archive, plan.device)


@torch.no_grad()
def verdicts(plan: Plan, learner: Learner, scale: float, tests: TaskImages) -> dict[str, Tensor]:
    """The extras that depend on the network: the class that it names, and how sure it is."""
    network, rows = network_for(learner.eval(), isinstance(tests, TaskMaps)), []
    for inputs, _ in normalised(tests, plan.dataset.test_transform, Shard()):
        score, guess = (scale * infer(network, inputs).logits).softmax(1).max(1)
        rows.append(
            {GUESS: guess, SCORE: score} | ({MAPS: inputs.half()} if has_flat_maps(plan) else {})
        )
    return {name: torch.cat([row[name] for row in rows]).cpu() for name in rows[0]}


def add_tests(
    plan: Plan, archive: ReplayMemory, extras: Sequence[dict[str, Tensor] | None], workers: Workers
) -> None:
    """Offer each task's test images to the archive. `extras` has their verdicts, or None."""
    for task, judged in zip(plan.tasks, extras, strict=True):
        if judged is not None:
            split, order = plan.dataset.test, plan.class_order
            images = open_labels(plan, split, task.labels, range(len(order)), workers)
            sources = origins(split, order[task.labels.start : task.labels.stop])
            images.add_to(archive, None, extras=judged | sources)

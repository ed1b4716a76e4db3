"""With `--archive`: compressed test images, on which later runs score the old classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tdmer.codecs import JPEG, Record, SparseTucker
from tdmer.data import (
    CHECKSUM,
    FILE,
    ORIGIN_BYTES,
    Shard,
    Split,
    TaskImages,
    Workers,
    origins,
    remembered_images,
)
from tdmer.experiment._exemplars import features_and_extras
from tdmer.experiment._network import grow
from tdmer.experiment._plan import Plan
from tdmer.experiment._pools import open_split
from tdmer.learners import Learner
from tdmer.memory import ReplayMemory
from tdmer.ops import has_cpu_kernels

GUESS, SCORE = "guess", "score"  # the extras, beside each image's origin
_IMAGES_A_CLASS = 100
_USUAL_RATIO = 10
_VERDICT_BYTES = 8 + 4


class Archive:
    """What a run asks of an archive. This one keeps nothing, as without `--archive`."""

    allows_gaps = False  # whether an accuracy may leave out the classes that have no test image
    inherited = 0  # the test images that earlier runs kept
    tests: Sequence[tuple[TaskImages, Shard]] = ()  # those images, after `open_tests`

    def restore(self, record: Record | None) -> None:
        pass

    def to_record(self) -> Record | None:
        return None

    def origins(self, labels: range, left_out: Tensor) -> dict[str, Tensor]:
        """Extras that tell which file each training image of these classes came from."""
        return {}

    def open_tests(self, learner: Learner) -> None:
        pass

    def update(
        self, learner: Learner, tests: Sequence[TaskImages], scale: float, workers: Workers
    ) -> None:
        """Take in each task's test images, once the run has scored them for the last time."""


class StoredArchive(Archive):
    allows_gaps = True  # its owner may have held out no photo of a class

    def __init__(self, plan: Plan) -> None:
        self._plan, self._memory = plan, new_archive(plan)

    def restore(self, record: Record | None) -> None:
        if record is not None:
            self._memory = ReplayMemory.from_record(record, torch.device("cpu"))
            self.inherited = len(self._memory)

    def to_record(self) -> Record:
        return self._memory.to_record()

    def origins(self, labels: range, left_out: Tensor) -> dict[str, Tensor]:
        return self._origins(self._plan.dataset.train, labels, left_out)

    def open_tests(self, learner: Learner) -> None:
        if self._memory and not self.tests:
            inputs = self._plan.inputs
            images = inputs.from_archive(self._memory, self._plan.device)
            self.tests = [inputs.for_scoring(learner, images)]

    def update(
        self, learner: Learner, tests: Sequence[TaskImages], scale: float, workers: Workers
    ) -> None:
        plan, memory = self._plan, self._memory
        split = plan.dataset.test
        for kept, _ in self.tests:
            memory.set_extras(range(len(memory)), self._verdicts(learner, kept, scale))
        for task, scored in zip(plan.tasks, tests, strict=True):
            if len(scored):
                extras = self._verdicts(learner, scored, scale) | self._origins(split, task.labels)
                images = open_split(plan, split, task.labels, workers, stays_open=True)
                images.add_to(memory, None, extras=extras)

    def _origins(
        self, split: Split, labels: range, left_out: Tensor | None = None
    ) -> dict[str, Tensor]:
        classes = self._plan.class_order[labels.start : labels.stop]
        return origins(split, classes, self._plan.settings.data, left_out)

    @torch.no_grad()
    def _verdicts(self, learner: Learner, tests: TaskImages, scale: float) -> dict[str, Tensor]:
        """The extras that depend on the network: the class that it names, and how sure it is."""
        inputs = self._plan.inputs
        logits = torch.cat([outputs.logits for _, outputs, _ in inputs.outputs(learner, tests)])
        score, guess = (scale * logits).softmax(1).max(1)
        return {GUESS: guess.cpu(), SCORE: score.cpu(), **inputs.to_archive(tests)}


def new_archive(plan: Plan) -> ReplayMemory:
    """It stays on the CPU, as no training step reads it.

    It uses the run's SparseTucker if that has a fixed quality, and otherwise the default one. A
    JPEG run without the native kernels keeps its own codec.
    """
    image_bytes = math.prod(plan.dataset.image_shape) // _USUAL_RATIO + archive_extra_bytes(plan)
    codec = plan.codec
    is_suitable = isinstance(codec, SparseTucker) and codec.quality is not None
    is_suitable |= isinstance(codec, JPEG) and not has_cpu_kernels()
    return ReplayMemory(
        codec=codec if is_suitable else SparseTucker(),
        raw_fraction=0,
        max_error=None,
        seed=plan.settings.seed,
        bytes_per_class=_IMAGES_A_CLASS * image_bytes,
    )


def archive_extra_bytes(plan: Plan) -> int:
    """What its extras add to an archived image."""
    return ORIGIN_BYTES + _VERDICT_BYTES + plan.inputs.archived_bytes


def renew_extras(plan: Plan, memory: ReplayMemory, archive: ReplayMemory) -> dict[str, Tensor]:
    """Replace all that another network had computed from the images. Returns the new weights."""
    learner = plan.new_learner()
    grow(learner, plan.tasks[0], plan.settings.seed, plan.device)

    def opened(store: ReplayMemory) -> TaskImages:
        return plan.inputs.for_scoring(learner, remembered_images(store, plan.device))[0]

    def kept(store: ReplayMemory, *names: str) -> dict[str, Tensor]:
        extras = store.get_extras(range(len(store)))
        return {name: extras[name] for name in (FILE, CHECKSUM, *names)}

    if memory:
        rows = features_and_extras(plan, learner, opened(memory), Shard()) if plan.extras else []
        memory.replace_extras(kept(memory) | dict(zip(plan.extras, rows[1:], strict=True)))
    if archive:
        own = plan.inputs.to_archive(opened(archive)) if plan.inputs.archived_bytes else {}
        archive.replace_extras(kept(archive, GUESS, SCORE) | own)
    return learner.state_dict()

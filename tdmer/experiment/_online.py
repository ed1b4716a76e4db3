"""The online protocol: a stream of small batches, each seen once, as the loop's other source.

The memory and the making of batches stay on the CPU. The memory changes at every step, and on a
GPU each change would wait for the update before it.
"""

import math
import time
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdmer.data import (
    POLICIES,
    Policy,
    ResidentImages,
    Shard,
    Uploads,
    Workers,
    labels_of,
    open_images,
)
from tdmer.experiment._checkpoint import Accuracy, Checkpoint, Position, TaskResult
from tdmer.experiment._device import derive_seed, seeded
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._exemplars import features_and_extras
from tdmer.experiment._hooks import box_finder
from tdmer.experiment._loop import StageTrainer
from tdmer.experiment._monitors import Effort
from tdmer.experiment._network import apply_recipe, highest_rate
from tdmer.experiment._plan import Plan
from tdmer.experiment._run import Run
from tdmer.learners import Learner, Overridden, Stage, Task
from tdmer.memory import ReplayMemory
from tdmer.models import Outputs, infer, metered, train_unfrozen
from tdmer.ops import Batch, Draws, draw_resized_boxes, upload

_CPU = torch.device("cpu")
_RECENT_IMAGES = 256  # their labels estimate which classes the stream is bringing
_TIMED_STEPS = 6  # enough for a GPU to replay a graph
_STEPS_AHEAD = 32  # whose images are read, and whose augmentation is drawn, at once


@dataclass(frozen=True)
class OnlinePlan(Plan):
    new_images: int  # in a step
    update_size: int  # its new images and its exemplars together

    def spans(self, task: Task) -> list[range]:
        """The task's places in the stream, cut into the parts between two scorings."""
        start = sum(self.class_sizes[: task.old_classes])
        stop, length = start + task.images, self.settings.score_every * self.new_images
        return [range(*ends) for ends in pairwise([*range(start, stop, length), stop])]

    def updates_on(self, images: int) -> int:
        return math.ceil(images / self.new_images) * self.settings.updates_per_step

    def updates(self, task: Task, stages: list[Stage]) -> int:
        return self.updates_on(task.images)

    def stages(self, learner: Learner, task: Task) -> list[Stage]:
        """The learner is told of one task that has all classes. Only the epochs differ by task."""
        stage = learner.online_stage(Task(0, 0, tuple(self.class_sizes)))
        (stage,) = apply_recipe(replace(self.settings, epochs=None, epoch_scale=1.0), [stage])
        usual = Stage(stage.name, stage.network, stage.parameters, stage.loss, stage.schedule)
        if replace(usual, mix=stage.mix) != stage:
            raise SettingsError("of a stage's optional fields, online_stage may set only mix")
        rate, epochs = highest_rate(stage), len(self.spans(task))  # a stream has no known end
        schedule = Overridden(stage.schedule, fixed_rate=rate, fixed_epochs=epochs)
        return [replace(stage, schedule=schedule)]

    def epoch_length(self, task: Task, stage: Stage) -> int:
        """The mean over the task's epochs."""
        images = self.updates_on(task.images) * self.update_size
        return images // max(1, stage.schedule.epochs)

    def forward_passes(self, task: Task) -> tuple[int, int]:
        earlier = (len(self.spans(task)) - 1) * self.test_count(range(task.seen_classes))
        return 0, super().forward_passes(task)[1] + earlier


def for_protocol(plan: Plan) -> Plan:
    """An online run's plan as an OnlinePlan, and any other as it is."""
    if not plan.settings.online or isinstance(plan, OnlinePlan):
        return plan
    new = plan.settings.batch_size
    replayed = plan.settings.replay_size if plan.budget else 0
    return OnlinePlan(**vars(plan), new_images=new, update_size=new + replayed)


def stream_order(labels: Tensor, tasks: list[Task], overlap: float, seed: int) -> Tensor:
    """The images in their order of arrival.

    Each task's images are spread evenly over a stretch that is centred on the task's own part of
    the stream, and of which the share `overlap` lies outside that part.
    """
    sizes = torch.tensor([task.images for task in tasks], dtype=torch.float64)
    owners = torch.bucketize(labels, torch.tensor([x.seen_classes for x in tasks]), right=True)
    generator = torch.Generator().manual_seed(derive_seed(seed, "stream"))
    offsets = torch.rand(len(labels), generator=generator, dtype=torch.float64) - 0.5
    centres = sizes.cumsum(0) - sizes / 2
    return (centres[owners] + sizes[owners] * offsets / (1 - overlap)).argsort(stable=True)


@dataclass(frozen=True)
class _Source:
    """Gives the loop the batches that `make` draws with an epoch's generator."""

    make: Callable[[int, torch.Generator], Iterator[Batch]]  # takes their number
    images: int

    def __len__(self) -> int:
        return self.images

    def epoch(
        self, length: int, batch_size: int, generator: torch.Generator, *_: Any
    ) -> Iterator[Batch]:
        return self.make(length // batch_size, generator)


class Stream:
    """Makes batches of one size from new images and exemplars, and keeps the memory up to date."""

    def __init__(
        self,
        plan: OnlinePlan,
        learner: Learner,
        network: nn.Module,
        memory: ReplayMemory | None,
        workers: Workers,
    ) -> None:
        self._plan, self._learner, self._network, self._memory = plan, learner, network, memory
        self._replayed = ReplayMemory(1) if memory is None else memory
        train, order = plan.dataset.train, plan.class_order
        self._images = open_images(train, order, 0, _CPU, stream=True, workers=workers)
        labels = self._images.labels
        self._order = stream_order(labels, plan.tasks, plan.settings.overlap, plan.settings.seed)
        self._labels = labels[self._order]

        self._size, self._augment = plan.update_size, plan.dataset.augment
        if plan.settings.min_crop is not None:
            self._augment = replace(self._augment, pad=0, resized_crop=True, brightness=0.0)
        self._policy = None
        if POLICIES[plan.settings.augment]:
            self._policy = Policy(plan.settings.augment, self._images.shape[1:], self._augment)
        self._find_boxes = box_finder(self._replayed.codec, learner, plan.dataset.test_transform)
        fields = [*Batch._fields, "class_shares", *plan.extras]
        self._batch_type: Any = namedtuple("Batch", fields)  # type: ignore[misc]
        self._uploads = Uploads(plan.device)

    def part(self, span: range) -> _Source:
        """The steps at these places of the stream. Drawing them offers its images to the memory."""
        images = self._plan.updates_on(len(span)) * self._size
        return _Source(lambda _, generator: self._steps(span, generator), images)

    def rehearsal(self, place: int) -> _Source:
        """Batches of exemplars, or else of the images before `place`. They change nothing."""
        recent = range(0) if self._replayed else range(max(0, place - self._size), place)

        def make(count: int, generator: torch.Generator) -> Iterator[Batch]:
            images, labels = self._read(recent)
            augmentations = self._augmentations(count, generator)
            return (self._batch(images, labels, place, x, generator) for x in augmentations)

        return _Source(make, max(self._size, len(self._replayed)))

    def _read(self, span: range) -> tuple[Tensor, Tensor]:
        places = slice(span.start, span.stop)
        if not span:
            return torch.empty(0, *self._images.shape, dtype=torch.uint8), self._labels[places]
        return self._images.read(self._order[places].numpy()), self._labels[places]

    def _steps(self, span: range, generator: torch.Generator) -> Iterator[Batch]:
        plan = self._plan
        ahead = _STEPS_AHEAD * plan.new_images
        for start in span[::ahead]:
            read = self._read(range(start, min(start + ahead, span.stop)))
            augmentations = self._augmentations(plan.updates_on(len(read[1])), generator)
            place = start
            for images, labels in zip(*(x.split(plan.new_images) for x in read), strict=True):
                place += len(labels)
                shown = self._as_shown(images, generator)
                for _ in range(plan.settings.updates_per_step):
                    yield self._batch(shown, labels, place, next(augmentations), generator)
                self._offer(images, labels)

    def _augmentations(
        self, batches: int, generator: torch.Generator
    ) -> Iterator[tuple[Draws, Tensor]]:
        count, size = batches * self._size, self._images.shape[1:]
        draws = self._augment.draw(count, size, generator)
        if draws.crops is not None and (smallest := self._plan.settings.min_crop) is not None:
            draws.crops[:, :4] = draw_resized_boxes(count, size, generator, smallest)
        transforms = self._policy.draw(count, generator) if self._policy else torch.empty(0)
        for start in range(0, count, self._size):
            yield draws[start : start + self._size], transforms[start : start + self._size]

    def _as_shown(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """New images with the exemplars' artefacts, which would otherwise mark the old classes."""
        share = self._plan.settings.decoded_share
        if self._memory is None or self._memory.codec.lossless or not share:
            return images
        is_decoded = torch.rand(len(images), 1, 1, 1, generator=generator) < share
        return self._memory.as_stored(images).where(is_decoded, images)

    def _batch(
        self,
        images: Tensor,
        labels: Tensor,
        place: int,
        augmentation: tuple[Draws, Tensor],
        generator: torch.Generator,
    ) -> Batch:
        """The new images, filled up with exemplars. Without exemplars, the new images repeat."""
        memory, policy, device = self._replayed, self._policy, self._plan.device
        stored, wanted = len(memory), self._size - len(labels)
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        drawn = rng.choice(stored or len(labels), wanted, replace=wanted > stored)
        index = torch.from_numpy(np.concatenate([stored + np.arange(len(labels)), drawn]))
        augment, dtype = (policy.before, None) if policy else (self._augment, torch.float32)
        draws, transforms = augmentation
        pixels, *rest = memory.batch(index, (images, labels), augment, dtype, draws, False)
        rest += [self._class_shares(place, len(labels)), *self._extras(index, stored).values()]
        pixels = self._uploads.send(policy.apply(pixels, transforms) if policy else pixels)
        return self._batch_type(pixels, *(upload(x, device) for x in rest))

    def _class_shares(self, place: int, new: int) -> Tensor:
        """How much of a batch each class is expected to fill. Only past labels are used."""
        classes, counts = len(self._plan.class_order), self._replayed.counts()
        labels = self._labels[max(0, place - max(_RECENT_IMAGES, new)) : place].numpy()
        shares = np.bincount(labels, minlength=classes) / len(labels)
        if stored := len(self._replayed):
            shares *= new / self._size
            sizes = np.array([raw + coded for raw, coded in counts.values()])
            shares[list(counts)] += sizes / stored * (1 - new / self._size)
        return torch.from_numpy(shares.astype(np.float32))

    def _extras(self, index: Tensor, stored: int) -> Mapping[str, Tensor]:
        """Each row's extras, which are zeros for a new image."""
        rows = {
            name: torch.zeros(len(index), *row.shape[1:], dtype=row.dtype)
            for name, row in self._plan.extras.items()
        }
        if rows and stored:
            for name, values in self._replayed.get_extras(index[index < stored]).items():
                rows[name][index < stored] = values
        return rows

    def _offer(self, images: Tensor, labels: Tensor) -> None:
        if self._memory is None:
            return
        plan, extras = self._plan, {}
        if asks_network := bool(plan.extras or self._find_boxes):
            self._learner.eval()
        if plan.extras:
            new = ResidentImages(upload(images, plan.device), labels)
            _, *rows = features_and_extras(plan, self._learner, new, Shard())
            extras = {name: x.cpu() for name, x in zip(plan.extras, rows, strict=True)}
        ResidentImages(images, labels).add_to(self._memory, None, self._find_boxes, extras)
        if asks_network:
            train_unfrozen(self._network)


class OnlineRun(Run):
    """One trainer goes through all tasks, which only say when to score and on which classes."""

    plan: OnlinePlan

    def __init__(self, plan: OnlinePlan, *arguments: Any) -> None:
        super().__init__(plan, *arguments)
        self.memory = replace(plan, device=_CPU).new_memory()
        self._scores: list[float] = []  # of the current task so far
        for task in plan.tasks:  # in the steps in which a finished run's learner is rebuilt
            super()._grow(task)

    def _grow(self, task: Task) -> None:
        """The learner has had an output for every class from the start."""

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.memory = _copy_on(_CPU, self.memory, self.plan)

    @cached_property
    def _stage(self) -> Stage:
        return self.plan.stages(self.learner, self.plan.tasks[0])[0]

    @cached_property
    def _trainer(self) -> StageTrainer:
        plan, settings = self.plan, replace(self.plan.settings, batch_size=self.plan.update_size)
        return StageTrainer(plan.tasks[0], self._stage, settings, plan.device, self.processes)

    @cached_property
    def _stream(self) -> Stream:
        return Stream(self.plan, self.learner, self._stage.network, self.memory, self._workers)

    @cached_property
    def _costs(self) -> tuple[float, float]:
        """The multiply-adds for an image in an update, and in a forward pass."""
        plan = self.plan
        trial = self._stream.rehearsal(plan.new_images)
        in_update = self._trainer.image_cost(self.learner, trial, plan.update_size)
        blank = torch.zeros(2, *plan.dataset.image_shape, device=plan.device)
        with torch.no_grad(), metered() as meter:
            infer(self.learner.eval(), blank)
        return in_update, meter.multiply_adds / len(blank)

    def time_an_update(self) -> float:
        """For a dry run: the seconds of the quickest of the first updates, with its batch."""
        plan, size, times = self.plan, self.plan.update_size, [time.perf_counter()]
        part = self._stream.part(range(min(_TIMED_STEPS * plan.new_images, sum(plan.class_sizes))))
        train_unfrozen(self.learner)
        with closing(self._workers), seeded(0, plan.device):
            for batch in islice(part.epoch(len(part), size, torch.Generator()), _TIMED_STEPS):
                self._trainer.step(batch, size).item()
                times.append(time.perf_counter())
        return min(later - earlier for earlier, later in pairwise(times))

    def learn_next_task(self) -> None:
        plan, trainer, task = self.plan, self._trainer, self._task()
        self._announce_work()
        position, spans = self._resume(trainer), plan.spans(task)
        self._effort = effort = Effort(self.processes, position)
        self._scores = list(position.scores) if position else []
        effort.average_bytes = trainer.average.nbytes if trainer.average else 0
        in_update, in_pass = self._costs

        trainer.move_on(task, len(spans))
        for epoch in range(position.epochs if position else 0, len(spans)):
            span, part = spans[epoch], self._stream.part(spans[epoch])
            effort.updates += trainer.train_epoch(epoch, part, len(part), self.monitor)
            effort.count(len(part) * in_update + bool(plan.extras) * len(span) * in_pass)
            if epoch + 1 < len(spans):
                self._score_within(task, span.stop)
                if self._is_save_due():
                    reached = effort.position(self._stage.name, epoch + 1)
                    self._write_checkpoint(replace(reached, scores=self._scores))
        self._finish_task()

    def _score_within(self, task: Task, place: int) -> None:
        """Only the network's own outputs are scored, so that it is cheap."""
        self._scorer.open_tests(task, self._effort)
        with self._as_scored(task, place):
            self._scores.append(_softmax_score(self._scorer.accuracy(task, {}, {})))
        self._effort.count(sum(len(images) for images, _ in self._scorer.tests) * self._costs[1])

    def _score(self, task: Task) -> TaskResult:
        memory, ends = self.memory, [span.stop for span in self.plan.spans(task)]
        with self._as_scored(task, ends[-1]):
            self.memory = _copy_on(self.plan.device, memory, self.plan)
            if self.memory:  # where tasks overlap, it already has some of the next classes
                self.memory.remove((labels_of(self.memory) >= task.seen_classes).nonzero()[:, 0])
            result = super()._score(task)
        self.memory, scores = memory, [*self._scores, _softmax_score(result.accuracy)]
        if memory is not None:
            result = replace(result, bytes=memory.nbytes, budget_bytes=memory.budget_bytes)
        return replace(result, stream=[[*x] for x in zip(ends, scores, strict=True)])

    @contextmanager
    def _as_scored(self, task: Task, place: int) -> Iterator[None]:
        """With no later task's logits, and any averaged weights, which stay at the very end."""
        with ExitStack() as stack:
            if (average := self._trainer.average) is not None:
                if place < sum(self.plan.class_sizes):
                    stack.enter_context(average.undoing())
                images = self._trainer.adopt_average(self._stream.rehearsal(place))
                self._effort.count(images * self._costs[1])
            for network in (self.learner, *self.learner.other_networks().values()):
                stack.enter_context(network.register_forward_hook(partial(_so_far, task)))
            yield

    def _write_checkpoint(
        self, position: Position | None = None, trainer: StageTrainer | None = None
    ) -> None:
        """The optimiser goes on from task to task, so it is saved between them too."""
        if len(self.finished) == len(self.plan.tasks):
            super()._write_checkpoint()
        else:
            start = Position(self._stage.name, 0, 0, 0.0, 0)
            super()._write_checkpoint(position or start, self._trainer)


def _so_far(task: Task, _network: nn.Module, _inputs: Any, outputs: Outputs) -> Outputs:
    return Outputs(outputs.features, outputs.logits[:, : task.seen_classes])


def _copy_on(device: torch.device, memory: ReplayMemory | None, plan: Plan) -> ReplayMemory | None:
    copy = replace(plan, device=device).new_memory()
    if copy is not None and memory is not None:
        copy.load_state_dict(memory.state_dict())
    return copy


def _softmax_score(accuracy: dict[str, Accuracy]) -> float:
    overall = accuracy["softmax"].overall
    assert overall is not None  # a stream needs test images of every class
    return overall

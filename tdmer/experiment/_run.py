"""A run: the tasks in turn, each trained, added to the memory and scored."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

import torch

from tdmer import ReplayMemory
from tdmer.codecs import JPEG, Codec
from tdmer.codecs._files import Record
from tdmer.data._adaptation import Adaptation
from tdmer.data._dataset import Split
from tdmer.data._images import Shard, TaskImages, must_stream, open_images
from tdmer.data._pool import Pool
from tdmer.experiment._arithmetic import forward_in
from tdmer.experiment._checkpoint import Checkpoint, Position, pack_optimizer, restore_optimizer
from tdmer.experiment._evaluation import evaluate, features_of, normalised
from tdmer.experiment._exemplars import box_finder, mrdc_quality
from tdmer.experiment._first_tasks import FirstTasks, first_task_key
from tdmer.experiment._loop import StageTrainer
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._network import grow, load_weights
from tdmer.experiment._plan import Plan
from tdmer.experiment._results import Results, TaskResult, collect_results
from tdmer.experiment._seeds import derive_seed, seeded
from tdmer.experiment._tasks import as_learner_sees, stages_in_order
from tdmer.experiment._team import Team
from tdmer.experiment._work import Effort, metered
from tdmer.learners._base import Stage, Task
from tdmer.models._classifier import frozen_parts_folded


class Run:
    """Its whole state is what a Checkpoint holds. The leader hands each one to `save`."""

    def __init__(
        self,
        plan: Plan,
        monitor: Monitor | None = None,
        team: Team | None = None,
        save: Callable[[Checkpoint], None] | None = None,
        first_tasks: FirstTasks | None = None,
    ) -> None:
        self.plan, self.monitor, self.team = plan, monitor or Monitor(), team or Team()
        self.learner = plan.new_learner()
        self.memory = plan.new_memory()
        self.finished: list[TaskResult] = []
        self._save, self._first_tasks = save, first_tasks
        self._tests: list[TaskImages] = []
        self._resume_at: tuple[Position, Record] | None = None  # with the optimiser's state
        self._effort = Effort()  # of the current task
        self._task_started = self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        """From a checkpoint of this run, or of the finished one that it starts from."""
        self.finished = list(checkpoint.finished)
        if checkpoint.position and checkpoint.optimizer:
            self._resume_at = checkpoint.position, checkpoint.optimizer
        for task in self.plan.tasks[: len(self.finished) + bool(self._resume_at)]:
            self._grow(task)
        load_weights(self.learner, checkpoint.learner, self.plan.settings.learner)
        self._adopt_memory(checkpoint.memory)
        self.monitor.run_resumed(len(self.finished), checkpoint.position)

    def complete(self) -> Results:
        """Learn all remaining tasks."""
        while len(self.finished) < len(self.plan.tasks):
            self.learn_next_task()
        return collect_results(self.plan, self._codec, self.team.size, self.finished)

    def learn_next_task(self) -> None:
        position = self._resume_at[0] if self._resume_at else None
        self._effort = Effort(position.updates, position.multiply_adds) if position else Effort()
        self._task_started = time.monotonic() - (position.seconds if position else 0)
        task = self._current_task()
        if position is None:
            self._grow(task)
        self.monitor.work_planned(self._remaining_images())

        if self._remaining_stages(task, "mixed") or position is None:
            self._learn_from_new_images(task, is_resumed=position is not None)
        task = self._current_task()
        if self.memory and (stages := self._remaining_stages(task, "memory")):
            self._train(task, stages, self._pool(None))

        result = self._score(task)
        self.finished[-1:] = [earlier.without_confusion() for earlier in self.finished[-1:]]
        self.finished.append(result)
        self._write_checkpoint()
        self.monitor.task_finished(task, result)

    def _current_task(self) -> Task:
        counts = {} if self.memory is None else self.memory.counts()
        return replace(self.plan.tasks[len(self.finished)], exemplars=counts)

    def _grow(self, task: Task) -> None:
        grow(self.learner, task, self.plan.settings.seed, self.plan.device)

    def _learn_from_new_images(self, task: Task, is_resumed: bool) -> None:
        plan = self.plan
        has_old = self.learner.keeps_all_data or task.revisited
        labels = range(task.seen_classes) if has_old else task.labels
        new = self._open(plan.dataset.train, labels, labels)
        if not is_resumed and task.new_classes:
            self._call_hook(self.learner.prepare, task, new)
        if stages := self._remaining_stages(task, "mixed"):
            self._train_mixed(task, stages, new, may_share=task.index == 0 and not is_resumed)
        self._call_hook(self.learner.finish, task, new)
        if self.memory is not None:
            with self._counting():
                self._add_exemplars(task, new)

    def _add_exemplars(self, task: Task, new: TaskImages) -> None:
        plan, team, transform = self.plan, self.team, self.plan.dataset.test_transform
        batches = normalised(new, transform, team.shard)
        features = team.gather(features_of(self.learner, batches))

        def choose_exemplars() -> Record | None:
            if plan.settings.mrdc and task.index == 0 and isinstance(plan.codec, JPEG):
                count = max(1, plan.tasks[-1].nominal_exemplars)
                quality = mrdc_quality(self.learner, new, features, count, transform)
                self.memory = plan.new_memory(JPEG(quality))
            assert self.memory is not None
            new.add_to(self.memory, features, box_finder(plan.codec, self.learner, transform))
            return self.memory._to_record() if team.size > 1 else None

        chosen = team.from_leader(choose_exemplars)
        if not team.leads:
            self._adopt_memory(chosen)

    def _train_mixed(
        self, task: Task, stages: list[Stage], new: TaskImages, may_share: bool
    ) -> None:
        adaptation = self._adaptation(task, new)
        pool = self._pool(new, adaptation)

        def train() -> Effort:
            self._train(task, stages, pool)
            return self._effort

        if self._first_tasks is None or not may_share or len(stages) > 1:
            train()
            return
        length = self._epoch_length(task, stages[0], pool)
        key = first_task_key(self.plan, self.learner, stages[0], new, adaptation, length)
        self._effort = self._first_tasks.train_once(key, self.learner, train)
        self.monitor.work_planned(self._remaining_images(skipped_stages=1))

    def _call_hook(self, hook: Callable[..., None], task: Task, new: TaskImages) -> None:
        plan = self.plan
        images = partial(normalised, new, plan.dataset.test_transform, Shard())
        seed = derive_seed(plan.settings.seed, task.index, hook.__name__)
        self.learner.eval()
        with torch.no_grad(), seeded(seed, plan.device), self._counting():
            self.team.from_leader(lambda: hook(as_learner_sees(task, plan.tasks), images))
        self.team.copy_from_leader(self.learner)

    @contextmanager
    def _counting(self) -> Iterator[None]:
        with metered() as meter:
            yield
        self._effort.count(int(self.team.sum(torch.tensor(meter.multiply_adds))))

    def _adopt_memory(self, record: Record | None) -> None:
        if record is not None:
            self.memory = None  # frees its bytes first
            self.memory = ReplayMemory._from_record(record, self.plan.device)

    def _open(self, split: Split, labels: range, resident_labels: range) -> TaskImages:
        """The images of `labels`, streamed unless those of `resident_labels` fit at once."""
        plan, order = self.plan, self.plan.class_order
        count = int(torch.isin(split.classes, torch.tensor(order)[list(resident_labels)]).sum())
        stream = plan.settings.stream or must_stream(plan.dataset, count, plan.device)
        classes = order[labels.start : labels.stop]
        return open_images(
            split, classes, labels.start, plan.device, stream=stream, workers=plan.workers
        )

    @property
    def _codec(self) -> Codec:
        """MRDC's differs from the plan's."""
        return self.plan.codec if self.memory is None else self.memory.codec

    def _adaptation(self, task: Task, new: TaskImages) -> Adaptation | None:
        plan, codec = self.plan, self._codec
        copies = plan.adaptive_copies(task)
        replaced = round((plan.settings.decoded_share or 0) * len(new))
        if codec.lossless or not (copies or replaced):
            return None
        find_boxes = box_finder(codec, self.learner, plan.dataset.test_transform)
        return Adaptation(codec, copies, replaced, find_boxes)

    def _pool(self, new: TaskImages | None, adaptation: Adaptation | None = None) -> Pool:
        plan = self.plan
        assert plan.settings.augment is not None
        return Pool(
            new,
            self.memory,
            plan.dataset.augment,
            adaptation=adaptation,
            policy=plan.settings.augment,
        )

    def _remaining_stages(self, task: Task, pool: str | None = None) -> list[Stage]:
        """In the order in which they run: all of them, or those on one pool."""
        stages = stages_in_order(self.learner, task, self.plan.tasks)
        if self._resume_at and task.index == len(self.finished):
            stages = stages[[stage.name for stage in stages].index(self._resume_at[0].stage) :]
        return [stage for stage in stages if pool in (None, stage.pool)]

    def _train(self, task: Task, stages: list[Stage], pool: Pool) -> None:
        with frozen_parts_folded(self.learner, partial(forward_in, self.plan.settings.precision)):
            for stage in stages:
                self._train_stage(task, stage, pool)

    def _train_stage(self, task: Task, stage: Stage, pool: Pool) -> None:
        plan, settings = self.plan, self.plan.settings
        self.learner.eval()
        trainer, first_epoch = StageTrainer(task, stage, settings, plan.device, self.team), 0
        if self._resume_at:
            (position, state), self._resume_at = self._resume_at, None
            restore_optimizer(trainer.optimizer, state)
            first_epoch = position.epochs
        length = self._epoch_length(task, stage, pool)
        epoch_cost = length * trainer.image_cost(self.learner, pool, length)
        for epoch in range(first_epoch, trainer.epochs):
            self._effort.updates += trainer.train_epoch(epoch, pool, length, self.monitor)
            self._effort.count(epoch_cost)
            if self.team.from_leader(self._is_save_due):
                spent = asdict(self._effort)
                position = Position(stage.name, epoch + 1, seconds=self._task_seconds(), **spent)
                self._write_checkpoint(position, trainer.optimizer)
        self.team.copy_from_leader(self.learner)  # for its BatchNorm statistics

    def _epoch_length(self, task: Task, stage: Stage, pool: Pool) -> int:
        return (
            self.plan.epoch_length(task, stage) if self.plan.settings.equal_updates else len(pool)
        )

    def _score(self, task: Task) -> TaskResult:
        plan, memory = self.plan, self.memory
        seen, all_labels = plan.tasks[: task.index + 1], range(len(plan.class_order))
        for untested in seen[len(self._tests) :]:
            self._tests.append(self._open(plan.dataset.test, untested.labels, all_labels))
        transform, raw_only = plan.dataset.test_transform, plan.settings.nme_raw_only
        with self._counting():
            tests, team = self._tests, self.team
            accuracy = evaluate(self.learner, memory, tests, seen, transform, team, raw_only)
        return TaskResult(
            classes=task.seen_classes,
            raw=sum(raw for raw, _ in task.exemplars.values()),
            coded=sum(coded for _, coded in task.exemplars.values()),
            bytes=0 if memory is None else memory.nbytes,
            budget_bytes=0 if memory is None else memory.budget_bytes,
            statistics_bytes=self.learner.statistics_bytes(),
            parameters=self.learner.parameter_count(),
            seconds=self._task_seconds(),
            accuracy=accuracy,
            **asdict(self._effort),
        )

    def _task_seconds(self) -> float:
        return round(time.monotonic() - self._task_started, 3)

    def _is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.plan.settings.checkpoint_every

    def _write_checkpoint(
        self, position: Position | None = None, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        if (save := self._save) is None:
            return

        def snapshot() -> Checkpoint:
            return Checkpoint(
                config=self.plan.settings.config(),
                processes=self.team.size,
                inventory=self.plan.inventory,
                finished=list(self.finished),
                learner=self.learner.state_dict(),
                memory=None if self.memory is None else self.memory._to_record(),
                position=position,
                optimizer=None if optimizer is None else pack_optimizer(optimizer),
                lineage=self.plan.lineage,
            )

        self.team.from_leader(lambda: save(snapshot()))
        self._saved_at = time.monotonic()

    def _remaining_images(self, skipped_stages: int = 0) -> int:
        plan = self.plan
        counts = [
            (
                stage.schedule.scaled(plan.settings.epoch_scale).epochs,
                plan.epoch_length(task, stage),
            )
            for task in plan.tasks[len(self.finished) :]
            for stage in self._remaining_stages(task)
        ]
        done = self._resume_at[0].epochs * counts[0][1] if self._resume_at else 0
        return sum(epochs * length for epochs, length in counts[skipped_stages:]) - done

"""A run: the tasks in turn, each trained, added to the memory and scored."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial

import torch

from tdmer.codecs import Record
from tdmer.data import Pool, Shard, TaskImages, Workers
from tdmer.experiment._planning import Plan, as_learner_sees, grow, load_weights
from tdmer.experiment._processes import ProcessGroup
from tdmer.experiment._seeds import derive_seed, seeded
from tdmer.experiment._store import (
    Checkpoint,
    Position,
    Results,
    TaskResult,
    pack_optimizer,
    restore_optimizer,
)
from tdmer.experiment._training._evaluation import evaluate, normalised
from tdmer.experiment._training._exemplars import add_exemplars
from tdmer.experiment._training._first_tasks import FirstTasks, first_task_key
from tdmer.experiment._training._forward import frozen_parts_in
from tdmer.experiment._training._loop import StageTrainer
from tdmer.experiment._training._monitor import Monitor
from tdmer.experiment._training._pools import TaskPools, make_pool, open_labels
from tdmer.experiment._training._summary import collect_results
from tdmer.experiment._training._work import Effort, metered
from tdmer.learners import Stage, Task
from tdmer.memory import ReplayMemory

_PASSES_A_STEP = 3  # a training step costs about as much as three forward passes


class Run:
    """Carries out a plan. A Checkpoint holds its whole state; the leader hands each to `save`."""

    def __init__(
        self,
        plan: Plan,
        monitor: Monitor | None = None,
        processes: ProcessGroup | None = None,
        save: Callable[[Checkpoint], None] | None = None,
        first_tasks: FirstTasks | None = None,
    ) -> None:
        self.plan = plan
        self.monitor = monitor or Monitor()
        self.processes = processes or ProcessGroup()
        self.learner = plan.new_learner()
        self.memory = plan.new_memory()
        self.finished: list[TaskResult] = []
        self._save, self._first_tasks = save, first_tasks
        self._workers = Workers(plan.workers, pins=plan.device.type == "cuda")
        self._tests: list[TaskImages] = []
        self._resume_at: tuple[Position, Record] | None = None  # with the optimiser's state
        self._effort = Effort()  # of the current task
        self._task_started = self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint of this run, or of the finished run that `--from` names."""
        self.finished = list(checkpoint.finished)
        if checkpoint.position and checkpoint.optimizer:
            self._resume_at = checkpoint.position, checkpoint.optimizer
        for task in self.plan.tasks[: len(self.finished) + bool(self._resume_at)]:
            self._grow(task)
        load_weights(self.learner, checkpoint.learner, self.plan.network.learner)
        if checkpoint.memory is not None:
            self.memory = None  # frees its bytes first
            self.memory = ReplayMemory._from_record(checkpoint.memory, self.plan.device)
        self.monitor.run_resumed(len(self.finished), checkpoint.position)

    def complete(self) -> Results:
        """Learn all remaining tasks."""
        with closing(self._workers):
            while len(self.finished) < len(self.plan.tasks):
                self.learn_next_task()
        codec = self.plan.compression.codec if self.memory is None else self.memory.codec
        return collect_results(self.plan, codec, self.processes.size, self.finished)

    def learn_next_task(self) -> None:
        """Train or resume the next task, score it, and save a checkpoint."""
        position = self._resume_at[0] if self._resume_at else None
        self._effort = Effort(position.updates, position.multiply_adds) if position else Effort()
        self._task_started = time.monotonic() - (position.seconds if position else 0)
        task = self._current_task()
        if position is None:
            self._grow(task)
        self.monitor.work_planned(self._remaining_work())

        if position is None or self._remaining_stages(task)[0].pool != "memory":
            self._learn_from_new_images(task, is_resumed=position is not None)
        task = self._current_task()  # now with its new exemplars
        if self.memory and (stages := self._remaining_stages(task, "memory")):
            self._train(task, stages, make_pool(self.plan, None, self.memory))

        result = self._score(task)
        # Only the latest task keeps its confusion matrix.
        self.finished[-1:] = [earlier.without_confusion() for earlier in self.finished[-1:]]
        self.finished.append(result)
        self._write_checkpoint()
        self.monitor.task_finished(task, result)

    def _current_task(self) -> Task:
        counts = {} if self.memory is None else self.memory.counts()
        return replace(self.plan.tasks[len(self.finished)], exemplars=counts)

    def _grow(self, task: Task) -> None:
        grow(self.learner, task, self.plan.training.seed, self.plan.device)

    def _learn_from_new_images(self, task: Task, is_resumed: bool) -> None:
        """The part of a task that needs its images, from `prepare` to the choice of exemplars."""
        plan, learner = self.plan, self.learner
        labels = (
            range(task.seen_classes) if learner.keeps_all_data or task.revisited else task.labels
        )
        new = open_labels(plan, plan.dataset.train, labels, labels, self._workers)
        if not is_resumed and task.new_classes:
            self._call_hook(learner.prepare, task, new)
        pools = TaskPools(plan, task, learner, new, self.memory)
        if stages := self._remaining_stages(task, "mixed"):
            self._train_mixed(task, stages, pools, may_share=task.index == 0 and not is_resumed)
        if pools.holds_out and len(held_out := pools.held_out()):
            if stages := self._remaining_stages(task, "held-out"):
                self._train(task, stages, make_pool(plan, held_out, None))
            self._call_hook(learner.calibrate, task, held_out)
        self._call_hook(learner.finish, task, new)
        if self.memory is not None:
            with self._counting():
                self.memory = add_exemplars(plan, task, learner, new, self.memory, self.processes)
            self.monitor.passes_finished(plan.forward_passes(task)[0] // _PASSES_A_STEP)

    def _train_mixed(
        self, task: Task, stages: list[Stage], pools: TaskPools, may_share: bool
    ) -> None:
        """Train on the mixed pool. In the first task, a sweep's runs may share this training."""
        pool = pools.mixed()

        def train() -> Effort:
            self._train(task, stages, pool)
            return self._effort

        if self._first_tasks is None or not may_share or len(stages) > 1:
            train()
            return
        stage, length = stages[0], self._epoch_length(task, stages[0], pool)
        key = first_task_key(
            self.plan, self.learner, stage, pools.trained, pools.adaptation, length
        )
        self._effort = self._first_tasks.train_once(key, self.learner, train)
        self.monitor.work_planned(self._remaining_work(skipped_stages=1))

    def _call_hook(self, hook: Callable[..., None], task: Task, new: TaskImages) -> None:
        """Run a learner's hook on the leader, and copy the new state to the other processes."""
        plan = self.plan
        images = partial(normalised, new, plan.dataset.test_transform, Shard())
        seed = derive_seed(plan.training.seed, task.index, hook.__name__)
        self.learner.eval()
        with torch.no_grad(), seeded(seed, plan.device), self._counting():
            self.processes.from_leader(lambda: hook(as_learner_sees(task, plan.tasks), images))
        self.processes.copy_from_leader(self.learner)

    @contextmanager
    def _counting(self) -> Iterator[None]:
        """Add the multiply-adds that all processes do in this context to the task's effort."""
        with metered() as meter:
            yield
        self._effort.count(int(self.processes.sum(torch.tensor(meter.multiply_adds))))

    def _remaining_stages(self, task: Task, pool: str | None = None) -> list[Stage]:
        """The task's unfinished stages in running order, or only those on one pool."""
        stages = self.plan.stages(self.learner, task)
        if self._resume_at and task.index == len(self.finished):
            stages = stages[[stage.name for stage in stages].index(self._resume_at[0].stage) :]
        return [stage for stage in stages if pool in (None, stage.pool)]

    def _train(self, task: Task, stages: list[Stage], pool: Pool) -> None:
        with frozen_parts_in(self.plan.training.precision, self.learner):
            for stage in stages:
                self._train_stage(task, stage, pool)

    def _train_stage(self, task: Task, stage: Stage, pool: Pool) -> None:
        plan = self.plan
        self.learner.eval()
        trainer = StageTrainer(task, stage, plan.training, plan.device, self.processes)
        first_epoch = 0
        if self._resume_at:
            (position, state), self._resume_at = self._resume_at, None
            restore_optimizer(trainer.optimizer, state)
            first_epoch = position.epochs
        length = self._epoch_length(task, stage, pool)
        epoch_cost = length * trainer.image_cost(self.learner, pool, length)
        for epoch in range(first_epoch, trainer.epochs):
            self._effort.updates += trainer.train_epoch(epoch, pool, length, self.monitor)
            self._effort.count(epoch_cost)
            if self.processes.from_leader(self._is_save_due):
                spent = asdict(self._effort)
                position = Position(stage.name, epoch + 1, seconds=self._task_seconds(), **spent)
                self._write_checkpoint(position, trainer.optimizer)
        self.processes.copy_from_leader(self.learner)  # for its BatchNorm statistics

    def _epoch_length(self, task: Task, stage: Stage, pool: Pool) -> int:
        if self.plan.training.equal_updates:
            return self.plan.epoch_length(task, stage)
        return len(pool)

    def _score(self, task: Task) -> TaskResult:
        plan, memory = self.plan, self.memory
        seen, all_labels = plan.tasks[: task.index + 1], range(len(plan.class_order))
        for untested in seen[len(self._tests) :]:
            test = open_labels(plan, plan.dataset.test, untested.labels, all_labels, self._workers)
            self._tests.append(test)
        transform, raw_only = plan.dataset.test_transform, plan.request.nme_raw_only
        with self._counting():
            tests, processes = self._tests, self.processes
            accuracy = evaluate(self.learner, memory, tests, seen, transform, processes, raw_only)
        self.monitor.passes_finished(plan.forward_passes(task)[1] // _PASSES_A_STEP)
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
        return time.monotonic() - self._saved_at >= self.plan.request.checkpoint_every

    def _write_checkpoint(
        self, position: Position | None = None, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        if (save := self._save) is None:
            return

        def snapshot() -> Checkpoint:
            return Checkpoint(
                config=self.plan.config,
                processes=self.processes.size,
                inventory=self.plan.inventory,
                finished=list(self.finished),
                learner=self.learner.state_dict(),
                memory=None if self.memory is None else self.memory._to_record(),
                position=position,
                optimizer=None if optimizer is None else pack_optimizer(optimizer),
                lineage=self.plan.lineage,
            )

        self.processes.from_leader(lambda: save(snapshot()))
        self._saved_at = time.monotonic()

    def _remaining_work(self, skipped_stages: int = 0) -> int:
        """The work left, in training images. Herding and scoring count a third per image."""
        plan, tasks = self.plan, self.plan.tasks[len(self.finished) :]
        counts = [
            (stage.schedule.epochs, plan.epoch_length(task, stage))
            for task in tasks
            for stage in self._remaining_stages(task)
        ]
        done = self._resume_at[0].epochs * counts[0][1] if self._resume_at else 0
        passes = sum(x // _PASSES_A_STEP for task in tasks for x in plan.forward_passes(task))
        return sum(epochs * length for epochs, length in counts[skipped_stages:]) - done + passes

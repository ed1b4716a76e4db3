"""A run: the tasks in turn, each trained, added to the memory and scored."""

import time
from dataclasses import replace

import torch

from tdmer import compress
from tdmer.data._dataset import LabelledImages, Split, read_classes
from tdmer.data._pool import Pool
from tdmer.experiment._evaluation import evaluate, infer
from tdmer.experiment._loop import train_stage
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._plan import Plan
from tdmer.experiment._results import Results, TaskResult, collect_results
from tdmer.experiment._seeds import derive_seed, seeded
from tdmer.learners._base import Stage, Task
from tdmer.ops._backends import backend_name


class Run:
    """Between tasks, its whole state is the learner, the memory and the results so far."""

    def __init__(self, plan: Plan, monitor: Monitor | None = None) -> None:
        self.plan = plan
        self.monitor = monitor or Monitor()
        self.learner = plan.new_learner()
        self.memory = plan.new_memory()
        self.finished: list[TaskResult] = []
        self._tests: list[LabelledImages] = []

    def complete(self) -> Results:
        """Learn all remaining tasks."""
        plan = self.plan
        backend = backend_name(plan.device)
        while len(self.finished) < len(plan.tasks):
            self.learn_next_task()
        return collect_results(
            plan.settings, backend, plan.class_order, plan.dataset.class_names, self.finished
        )

    def learn_next_task(self) -> None:
        started = time.perf_counter()
        plan, memory = self.plan, self.memory
        transform = plan.dataset.test_transform
        self.monitor.work_planned(self._remaining_images())
        task = replace(plan.tasks[len(self.finished)], exemplars=self._exemplar_counts())
        new = self._read(plan.dataset.train, task)
        for seen in plan.tasks[len(self._tests) : task.index + 1]:
            self._tests.append(self._read(plan.dataset.test, seen))

        self.grow(task)
        updates = self._train(task, "mixed", self._mixed_pool(task, new))
        self.learner.finish(task)
        if memory is not None:
            memory.add(*new, features=infer(self.learner, new.images, transform).features)
            nothing_new = LabelledImages(new.images[:0], new.labels[:0])
            updates += self._train(task, "memory", Pool(nothing_new, memory, plan.dataset.augment))

        accuracy = evaluate(self.learner, memory, self._tests, transform)
        counts = self._exemplar_counts().values()
        result = TaskResult(
            classes=task.seen_classes,
            raw=sum(raw for raw, _ in counts),
            coded=sum(coded for _, coded in counts),
            bytes=0 if memory is None else memory.nbytes,
            budget_bytes=0 if memory is None else memory.budget_bytes,
            updates=updates,
            seconds=round(time.perf_counter() - started, 3),
            accuracy=accuracy,
        )
        self.finished.append(result)
        self.monitor.task_finished(task, result)

    def grow(self, task: Task) -> None:
        """New weights are drawn on the CPU, so that they are the same for every device."""
        plan = self.plan
        with seeded(derive_seed(plan.settings.seed, task.index, "growth"), plan.device):
            self.learner.grow(task)
        self.learner.to(plan.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _read(self, split: Split, task: Task) -> LabelledImages:
        classes = [self.plan.class_order[label] for label in task.labels]
        images, labels = read_classes(split, classes, task.old_classes)
        return LabelledImages(images.contiguous(), labels).to(self.plan.device)

    def _exemplar_counts(self) -> dict[int, tuple[int, int]]:
        return {} if self.memory is None else self.memory.counts()

    def _mixed_pool(self, task: Task, new: LabelledImages) -> Pool:
        copies = self.plan.adaptive_copies(task)
        codes = compress(new.images, self.plan.codec) if copies else None
        return Pool(new, self.memory, self.plan.dataset.augment, codes, copies)

    def _train(self, task: Task, pool_name: str, pool: Pool) -> int:
        """Run those of the task's stages that use this pool; returns the number of updates."""
        settings, updates = self.plan.settings, 0
        for stage in self.learner.stages(task):
            if stage.pool == pool_name:
                length = self._planned_length(task, stage) if settings.equal_updates else len(pool)
                updates += train_stage(
                    task, stage, pool, length, settings, self.plan.device, self.monitor
                )
        return updates

    def _planned_length(self, task: Task, stage: Stage) -> int:
        """Images in an epoch: exact with equal updates, otherwise as if the memory were full."""
        plan = self.plan
        as_raw = plan.settings.equal_updates
        if stage.pool == "memory":
            return plan.exemplar_limit(task.seen_classes, as_raw)
        copies = 0 if as_raw else plan.adaptive_copies(task)
        return sum(task.class_sizes) + copies + plan.exemplar_limit(task.old_classes, as_raw)

    def _remaining_images(self) -> int:
        scale = self.plan.settings.epoch_scale
        return sum(
            stage.schedule.scaled(scale).epochs * self._planned_length(task, stage)
            for task in self.plan.tasks[len(self.finished) :]
            for stage in self.learner.stages(task)
        )

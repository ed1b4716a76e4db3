"""Lets a learner give up some of a task's new images, and keep their bytes as exemplars."""

from collections.abc import Sequence
from dataclasses import replace

from tdmer.experiment._errors import SettingsError
from tdmer.experiment._settings import Budget
from tdmer.learners import Learner, Task


def exchange_images(
    learner: Learner, tasks: Sequence[Task], budget: Budget, image_bytes: int
) -> tuple[list[Task], Budget, list[int]]:
    """The tasks with the images that they keep, the larger budget, and each class's lost images.

    While a task trains, the memory has the bytes that this task gave up. After the last task it
    keeps its size.
    """
    smaller, forgone, added = [], [], {}
    for task in tasks:
        share = learner.forgone_share(task) if task.index else 0
        if not 0 <= share < 1:
            raise SettingsError(f"the learner's forgone_share must be in [0, 1), not {share}")
        lost = [min(round(share * size), max(0, size - 1)) for size in task.class_sizes]
        if task.new_classes:
            added[task.old_classes] = added[task.seen_classes] = sum(lost) * image_bytes
        sizes = tuple(size - count for size, count in zip(task.class_sizes, lost, strict=True))
        smaller.append(replace(task, class_sizes=sizes))
        forgone += lost
    if not any(forgone):
        return smaller, budget, forgone
    budget = replace(budget, added=added)
    for number, task in enumerate(smaller[1:], 1):
        nominal = budget.class_bytes(task.old_classes) // image_bytes
        smaller[number] = replace(task, nominal_exemplars=nominal)
    return smaller, budget, forgone

"""The images of a task: where they are kept, which are held out, and what each stage draws."""

from functools import cached_property

import torch
from torch import Tensor

from tdmer.data import (
    Adaptation,
    Pool,
    ResidentImages,
    Split,
    TaskImages,
    Workers,
    must_stream,
    open_images,
)
from tdmer.experiment._planning import Plan, held_out_count
from tdmer.experiment._seeds import derive_seed
from tdmer.experiment._training._exemplars import box_finder
from tdmer.learners import Learner, Task
from tdmer.memory import ReplayMemory
from tdmer.ops import KIND_RAW


def open_labels(
    plan: Plan, split: Split, labels: range, resident_labels: range, workers: Workers
) -> TaskImages:
    """The images of `labels`. They are streamed unless those of `resident_labels` fit at once."""
    order = plan.class_order
    count = int(torch.isin(split.classes, torch.tensor(order)[list(resident_labels)]).sum())
    stream = plan.request.stream or must_stream(plan.dataset, count, plan.device)
    classes = order[labels.start : labels.stop]
    return open_images(split, classes, labels.start, plan.device, stream=stream, workers=workers)


def make_pool(
    plan: Plan,
    new: TaskImages | None,
    memory: ReplayMemory | None,
    adaptation: Adaptation | None = None,
    left_out: Tensor | None = None,
) -> Pool:
    return Pool(
        new,
        memory,
        plan.dataset.augment,
        adaptation=adaptation,
        policy=plan.training.augment,
        extras=plan.extras,
        left_out=left_out,
    )


class TaskPools:
    """Divides a task's images and the exemplars between the mixed and the held-out pool."""

    def __init__(
        self, plan: Plan, task: Task, learner: Learner, new: TaskImages, memory: ReplayMemory | None
    ) -> None:
        self._plan, self._task, self._learner = plan, task, learner
        self._new, self._memory = new, memory
        self._codec = plan.compression.codec if memory is None else memory.codec
        wanted = max((stage.held_out for stage in plan.stages(learner, task)), default=0)
        self.holds_out = wanted > 0
        self._held_exemplars, self._held_new = self._choose_held_out(wanted)
        self.trained = new.without(self._held_new) if self.holds_out else new  # the mixed pool's

    @cached_property
    def adaptation(self) -> Adaptation | None:
        """How each epoch adds or substitutes decoded new images. None if it does neither."""
        copies = min(self._plan.adaptive_copies(self._task), len(self.trained))
        replaced = round(self._plan.compression.decoded_share * len(self.trained))
        if self._codec.lossless or not (copies or replaced):
            return None
        return self._adapt(copies, replaced)

    def mixed(self) -> Pool:
        left_out = self._held_exemplars if self.holds_out else None
        return make_pool(self._plan, self.trained, self._memory, self.adaptation, left_out)

    def held_out(self) -> ResidentImages:
        """The held-out exemplars and new images.

        The new images pass through the codec in the same proportion as the exemplars are coded.
        Otherwise the codec's artefacts would mark the old classes.
        """
        device = self._plan.device
        images = self._new.read(self._held_new.numpy()).to(device)
        labels = self._new.labels[self._held_new.to(device)]
        if self._memory is None or not len(self._held_exemplars):
            return ResidentImages(images, labels)
        old_images, old_labels, kinds = self._memory.batch(self._held_exemplars)
        # `totals` rises by one at each new image to decode, so these images are evenly spread.
        totals = (torch.arange(len(images) + 1) * int((kinds != KIND_RAW).sum())) // len(kinds)
        if len(decoded := totals.diff().nonzero()[:, 0].to(device)):
            images[decoded] = self._adapt().round_trip(images[decoded], labels[decoded])
        return ResidentImages(
            torch.cat([old_images, images]).contiguous(), torch.cat([old_labels, labels])
        )

    def _adapt(self, copies: int = 0, replaced: int = 0) -> Adaptation:
        find_boxes = box_finder(self._codec, self._learner, self._plan.dataset.test_transform)
        return Adaptation(self._codec, copies, replaced, find_boxes)

    def _choose_held_out(self, wanted: int) -> tuple[Tensor, Tensor]:
        """The positions to hold out in the memory, raw exemplars first, and in the new images."""
        task, none = self._task, torch.empty(0, dtype=torch.int64)
        if not wanted:
            return none, none
        seed = derive_seed(self._plan.training.seed, task.index, "held-out")
        generator = torch.Generator().manual_seed(seed)
        exemplars, new, start = [none], [none], 0
        for raw, coded in task.exemplars.values():
            orders = [torch.randperm(count, generator=generator) for count in (raw, coded)]
            order = torch.cat([orders[0], raw + orders[1]])
            exemplars.append(start + order[: held_out_count(raw + coded, wanted)])
            start += raw + coded
        labels = self._new.labels.cpu()
        for label in range(task.seen_classes) if self._learner.keeps_all_data else task.labels:
            rows = (labels == label).nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=generator)
            new.append(rows[order[: held_out_count(len(rows), wanted)]])
        return torch.cat(exemplars), torch.cat(new)

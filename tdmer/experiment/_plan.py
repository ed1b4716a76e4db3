"""Settings checked against the data and the machine, and all that follows from them."""

import math
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from tdmer import ReplayMemory
from tdmer.codecs._base import Codec
from tdmer.data._dataset import DataError, DataOptions, Dataset
from tdmer.data._registry import DATASETS, check_images
from tdmer.data._validation import with_validation
from tdmer.experiment._activation_boxes import has_activation_maps
from tdmer.experiment._arithmetic import best_precision
from tdmer.experiment._auto import choose_automatically
from tdmer.experiment._budget import DEFAULT_IMAGES, Budget
from tdmer.experiment._cautions import cautions
from tdmer.experiment._checkpoint import Checkpoint
from tdmer.experiment._codec_choice import (
    Sample,
    check_codec_settings,
    fill_codec_defaults,
    make_codec,
    reach_ratio,
    read_sample,
    usual_code_bytes,
)
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._fingerprint import check_unchanged, take_fingerprint
from tdmer.experiment._finished import read_finished
from tdmer.experiment._heritage import check_parent, extend, relabel
from tdmer.experiment._inventory import (
    Inventory,
    check_revisited,
    count_images,
    find_class_order,
    take_inventory,
)
from tdmer.experiment._lineage import Lineage
from tdmer.experiment._network import make_learner
from tdmer.experiment._settings import AUTO, Settings
from tdmer.experiment._tasks import check_task_sizes, label_spans, make_tasks, revisiting
from tdmer.experiment._team import Team, local_rank
from tdmer.learners._base import Learner, Stage, Task
from tdmer.learners._registry import LEARNERS
from tdmer.memory._quota import plan_quota, saves_bytes

_MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with nothing left to a default that depends on the data or the machine
    dataset: Dataset
    class_order: list[int]  # the data set's class for each label
    inventory: Inventory
    lineage: Lineage
    tasks: list[Task]
    codec: Codec
    code_bytes: float  # what a code usually takes
    budget: Budget | None  # None for a learner without a memory
    device: torch.device
    workers: int
    warnings: tuple[str, ...] = ()  # to show when the run starts

    def new_learner(self) -> Learner:
        return make_learner(self.settings, self.lineage, self.device)

    def new_memory(self, codec: Codec | None = None) -> ReplayMemory | None:
        if self.budget is None:
            return None
        return ReplayMemory(
            budget_bytes=None if self.budget.per_class else self.budget.nbytes,
            bytes_per_class=self.budget.nbytes if self.budget.per_class else None,
            codec=codec or self.codec,
            raw_fraction=self.settings.raw_fraction or 0,
            max_error=self.settings.max_error,
            herd_coded=bool(self.settings.herd_coded),
            seed=self.settings.seed,
            device=self.device,
        )

    def adaptive_copies(self, task: Task) -> int:
        """How many decoded copies of new images join each of the task's epochs."""
        is_smaller = saves_bytes(self.codec, self.dataset.image_shape)
        stores_codes = self.budget is not None and is_smaller and self.settings.raw_fraction != 1
        if self.codec.lossless or not stores_codes:
            return 0
        return round((self.settings.adaptive_share or 0) * task.images)

    def epoch_length(self, task: Task, stage: Stage) -> int:
        """Images in an epoch: exact with equal updates, otherwise as if the memory were full."""
        as_raw = self.settings.equal_updates
        if stage.pool == "memory":
            return self._exemplar_limit(task.seen_classes, as_raw)
        images = task.images
        if LEARNERS[self.settings.learner].keeps_all_data:
            images = sum(self.inventory.class_sizes[: task.seen_classes])
        copies = 0 if as_raw else self.adaptive_copies(task)
        return images + copies + self._exemplar_limit(task.old_classes, as_raw)

    def _exemplar_limit(self, classes: int, as_raw: bool) -> int:
        """The most exemplars of the first `classes` that this memory, or a raw one, can hold."""
        if self.budget is None or classes == 0:
            return 0
        class_bytes, shape = self.budget.class_bytes(classes), self.dataset.image_shape
        if as_raw:
            per_class = max(1, class_bytes // math.prod(shape))
        else:
            raw, room = plan_quota(class_bytes, shape, self.codec, self.settings.raw_fraction or 0)
            per_class = raw + int(room / self.code_bytes)
        return sum(min(size, per_class) for size in self.inventory.class_sizes[:classes])


@dataclass(frozen=True)
class Resolved:
    """Settings with all defaults filled in, and the data set as far as that needed it."""

    settings: Settings
    team: Team
    device: torch.device
    options: DataOptions
    dataset: Dataset
    order: list[int]
    lineage: Lineage
    earlier: Inventory | None  # of the run that is being resumed
    inherited_sizes: list[int]  # by label, when a run starts from another

    def plan(self, tasks_done: int = 0) -> Plan:
        settings, order, device, lineage = self.settings, self.order, self.device, self.lineage
        learner, image_bytes = LEARNERS[settings.learner], math.prod(self.dataset.image_shape)
        budget = Budget.of(settings, image_bytes) if learner.uses_memory else None
        network = make_learner(settings, lineage, device)  # before the slow check of images
        if settings.codec == "cim-cam" and not has_activation_maps(network):
            raise SettingsError("cim-cam needs a network that pools feature maps; use --codec cim")

        warnings = cautions(settings, self.options, self.dataset, lineage, self.team.size)
        warnings += check_task_sizes(settings, lineage)

        left_out = self.earlier.skipped if self.earlier else ()
        dataset, skipped = check_images(self.dataset, order, self.options, left_out)
        counts, fingerprint = count_images(dataset, order), take_fingerprint(dataset, order)
        if not self.team.agree_on([list(dataset.class_names), fingerprint]):
            raise DataError("the machines' copies of the data differ; give each the same files")
        spans = label_spans(settings, lineage)
        tasks_done = max(tasks_done, len(lineage.inherited))
        is_done = tasks_done == len(spans)
        first_needed = 0 if learner.keeps_all_data else spans[min(tasks_done, len(spans) - 1)].start
        revisits = bool(lineage.inherited) and tasks_done == len(lineage.inherited)
        if self.earlier and self.earlier.fingerprint and not is_done:
            before, learnt = self.earlier.fingerprint, 0 if revisits else first_needed
            warnings += check_unchanged(before, fingerprint, lineage.class_names, learnt)
        inventory = take_inventory(
            dataset,
            order,
            skipped,
            fingerprint,
            self.earlier,
            len(order) if is_done else first_needed,
            self.inherited_sizes,
        )
        tasks = make_tasks(spans, inventory.class_sizes, budget, image_bytes)
        if revisits:
            tasks[tasks_done] = revisiting(tasks[tasks_done], *counts)
            check_revisited(inventory, self.inherited_sizes, counts[0])

        # A resumed run may have lost its first task's images, but it has chosen its codec.
        labels = [] if is_done else [*tasks[tasks_done].revisited, *tasks[tasks_done].labels]
        sample = cache(lambda: read_sample(dataset, [order[label] for label in labels]))
        if self.earlier is None:
            settings = _choose_codec(settings, inventory, budget, image_bytes, sample)
        codec = make_codec(settings)
        code_bytes = usual_code_bytes(codec, dataset.image_shape, sample) if labels else 1
        if budget is not None and self.earlier is None:
            _check_budget(budget, len(order), min(code_bytes, image_bytes), settings)
        workers = self.options.workers
        return Plan(
            settings,
            dataset,
            order,
            inventory,
            lineage,
            tasks,
            codec,
            code_bytes,
            budget,
            device,
            workers,
            tuple(warnings) if self.team.leads else (),
        )


def make_plan(settings: Settings, team: Team | None = None) -> Plan:
    """Raises SettingsError or DataError for all that can be known to fail before training."""
    return resolve(settings, team or Team(), None).plan()


def resolve(settings: Settings, team: Team, resumed: Checkpoint | None) -> Resolved:
    device = find_device(settings.device)
    # These mistakes should not have to wait for a download.
    if settings.cuda_graphs and (device.type != "cuda" or team.size > 1):
        raise SettingsError("cuda_graphs needs one process on one GPU; drop it")
    check_codec_settings(settings)
    Budget.of(settings, image_bytes=1)

    earlier = resumed.inventory if resumed else None
    options = _data_options(settings, earlier)
    if settings.from_run is not None:
        return _resolve_taught(settings, team, device, options, resumed)
    dataset = _open_dataset(settings, options, team)
    order = find_class_order(settings.class_order, dataset.class_names)
    settings = _fill_defaults(fill_codec_defaults(settings), dataset, len(order), device)
    order = order[: settings.classes]
    lineage = Lineage.first(settings.dataset, dataset, order)
    return Resolved(settings, team, device, options, dataset, order, lineage, earlier, [])


def _resolve_taught(
    settings: Settings,
    team: Team,
    device: torch.device,
    options: DataOptions,
    resumed: Checkpoint | None,
) -> Resolved:
    """Under `--from`, `classes` and `base` count the new classes alone."""
    parent, lineage = read_finished(str(settings.from_run))
    sizes = parent.inventory.class_sizes
    dataset = _open_dataset(settings, replace(options, learnt=lineage.class_names), team)
    if resumed and resumed.lineage:
        check_parent(parent, resumed, str(settings.from_run))
        lineage = resumed.lineage
    else:
        lineage = replace(lineage, inherited=[task.classes for task in parent.finished])
        lineage = extend(lineage, dataset.class_names, settings)
    dataset, classes = relabel(dataset, lineage), len(lineage.class_names)
    filled = _fill_defaults(settings, dataset, max(1, classes - lineage.inherited_classes), device)
    settings, earlier = (
        replace(filled, classes=settings.classes),
        resumed.inventory if resumed else None,
    )
    return Resolved(
        settings, team, device, options, dataset, list(range(classes)), lineage, earlier, sizes
    )


def find_device(name: str) -> torch.device:
    """Under torchrun, each process takes the GPU of its own number."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SettingsError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is not None and local_rank() is not None:
        raise SettingsError(f"several processes cannot share {name}; use --device cuda")
    index = device.index or local_rank() or 0
    if index >= torch.cuda.device_count():
        raise SettingsError(
            f"there is no device 'cuda:{index}': torch sees {torch.cuda.device_count()} GPUs; "
            "use --device cpu, or see tdmer doctor"
        )
    return torch.device("cuda", index)


def _choose_codec(
    settings: Settings,
    inventory: Inventory,
    budget: Budget | None,
    image_bytes: int,
    sample: Sample,
) -> Settings:
    if settings.codec == AUTO:
        sizes = inventory.class_sizes
        needed = max(sizes) * image_bytes / max(1, budget.class_bytes(len(sizes))) if budget else 0
        settings = fill_codec_defaults(choose_automatically(settings, needed, sample))
    return reach_ratio(settings, sample)


def _data_options(settings: Settings, earlier: Inventory | None) -> DataOptions:
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return DataOptions(
        folder=None if settings.data is None else Path(settings.data).expanduser(),
        image_size=settings.image_size,
        holdout=settings.holdout,
        skip_damaged=settings.skip_damaged,
        workers=min(_MOST_DEFAULT_WORKERS, share) if settings.workers is None else settings.workers,
        class_names=earlier.class_names if earlier else None,
        layout=earlier.layout if earlier else None,
        labels=None if settings.labels is None else Path(settings.labels).expanduser(),
        label_column=None if settings.label_column is None else str(settings.label_column),
        class_depth=settings.class_depth,
        test_split=settings.test_split,
    )


def _open_dataset(settings: Settings, options: DataOptions, team: Team) -> Dataset:
    """The leader goes first, so that one process downloads."""
    opened: list[Dataset] = []
    team.from_leader(lambda: opened.append(DATASETS[settings.dataset](options)))
    dataset = opened[0] if opened else DATASETS[settings.dataset](options)
    return with_validation(dataset, settings.validation) if settings.validation else dataset


def _fill_defaults(
    settings: Settings, dataset: Dataset, available: int, device: torch.device
) -> Settings:
    learner, side = LEARNERS[settings.learner], dataset.image_shape[-1]
    classes = settings.classes or available
    if classes > available:
        raise SettingsError(f"classes is {classes}, but the class order has only {available}")
    if settings.base > classes:
        raise SettingsError(f"base is {settings.base}, but only {classes} classes are learnt")
    if settings.image_size not in (None, side):
        raise SettingsError(
            f"image_size is {settings.image_size}, but {settings.dataset} comes only at {side}"
        )
    own = learner.own_backbone
    if own and (settings.backbone not in (None, own) or settings.pretrained):
        raise SettingsError(
            f"{settings.learner} builds its own {own}; drop backbone and pretrained"
        )
    backbone = own or settings.backbone or ("resnet32" if side <= 32 else "resnet18")
    if settings.stem is not None and backbone != "resnet18":
        raise SettingsError(f"stem is a setting of resnet18, not of {backbone}")
    usual_stem = "3x3" if side <= 32 else "3x3-pool" if side <= 64 else "7x7"
    return replace(
        settings,
        classes=classes,
        image_size=side,
        memory=DEFAULT_IMAGES if settings.memory is settings.memory_per_class else settings.memory,
        backbone=backbone,
        stem=settings.stem or (usual_stem if backbone == "resnet18" else None),
        batch_size=settings.batch_size or learner.default_batch_size,
        augment=settings.augment or learner.default_augment,
        precision=best_precision(device, backbone)
        if settings.precision == AUTO
        else settings.precision,
        device=device.type,  # so that a run may resume on another GPU
    )


def _check_budget(budget: Budget, classes: int, exemplar_bytes: float, settings: Settings) -> None:
    class_bytes = budget.class_bytes(classes)
    if class_bytes < exemplar_bytes:
        flag = "--memory-per-class" if budget.per_class else "--memory"
        remedy = "learn fewer, with --classes" if settings.from_run else f"raise {flag}"
        raise SettingsError(
            f"the memory leaves each of {classes} classes {class_bytes:,} bytes, "
            f"too few for one {settings.codec} exemplar; {remedy}"
        )

"""Settings checked against the data and the machine, and all that follows from them."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tdmer import ReplayMemory
from tdmer.codecs._base import Codec
from tdmer.codecs._registry import CODECS
from tdmer.data._dataset import DataError, Dataset
from tdmer.data._registry import DATASETS
from tdmer.data._splits import shuffled_classes, split_into_tasks
from tdmer.experiment._budget import DEFAULT_IMAGES, Budget
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._seeds import derive_seed, seeded
from tdmer.experiment._settings import Settings
from tdmer.learners._base import Learner, Task
from tdmer.learners._registry import LEARNERS
from tdmer.memory._quota import plan_quota, saves_bytes
from tdmer.models._registry import BackboneFactory, find_backbone


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with nothing left to a default that depends on the data or the machine
    dataset: Dataset
    class_order: list[int]  # the data set's class for each label
    tasks: list[Task]
    backbone: BackboneFactory
    codec: Codec
    budget: Budget | None  # None for a learner without a memory
    device: torch.device
    out: Path

    def new_learner(self) -> Learner:
        make_backbone = partial(self.backbone, self.dataset.image_shape[0])
        with seeded(derive_seed(self.settings.seed, "model"), self.device):
            return LEARNERS[self.settings.learner](make_backbone)

    def new_memory(self) -> ReplayMemory | None:
        if self.budget is None:
            return None
        return ReplayMemory(
            budget_bytes=None if self.budget.per_class else self.budget.nbytes,
            bytes_per_class=self.budget.nbytes if self.budget.per_class else None,
            codec=self.codec,
            raw_fraction=self.settings.raw_fraction,
            max_error=self.settings.max_error,
            seed=self.settings.seed,
            device=self.device,
        )

    def adaptive_copies(self, task: Task) -> int:
        """How many decoded copies of new images join each of the task's epochs."""
        stores_codes = self.settings.raw_fraction < 1 and saves_bytes(
            self.codec, self.dataset.image_shape
        )
        if self.budget is None or self.codec.lossless or not stores_codes:
            return 0
        return round(self.settings.adaptive_share * sum(task.class_sizes))

    def exemplar_limit(self, classes: int, raw_baseline: bool = False) -> int:
        """The most exemplars of the first `classes` that this memory, or a raw one, can hold."""
        if self.budget is None or classes == 0:
            return 0
        class_bytes, shape = self.budget.class_bytes(classes), self.dataset.image_shape
        if raw_baseline:
            per_class = class_bytes // math.prod(shape)
        else:
            quota = plan_quota(class_bytes, shape, self.codec, self.settings.raw_fraction)
            per_class = quota.raw + quota.coded
        sizes = [size for task in self.tasks for size in task.class_sizes]
        return sum(min(size, per_class) for size in sizes[:classes])


def make_plan(settings: Settings) -> Plan:
    """Raises SettingsError or DataError for all that can be known to fail before training."""
    device = _find_device(settings.device)
    try:
        backbone = find_backbone(settings.backbone)
        codec = _make_codec(settings)
    except ValueError as error:
        raise SettingsError(str(error)) from error
    Budget.of(settings, image_bytes=1)  # a misspelt size should not have to wait for a download

    folder = None if settings.data is None else Path(settings.data).expanduser()
    dataset = DATASETS[settings.dataset](folder)
    settings = _resolve(settings, dataset, device)
    order = shuffled_classes(len(dataset.class_names), settings.class_order)[: settings.classes]

    budget = None
    if LEARNERS[settings.learner].uses_memory:
        budget = Budget.of(settings, math.prod(dataset.image_shape))
        _check_budget(budget, len(order), dataset, codec, settings)
    tasks = _make_tasks(settings, dataset, order)
    out = Path(settings.out or _default_out(settings)).expanduser()
    return Plan(settings, dataset, order, tasks, backbone, codec, budget, device, out)


def _find_device(name: str) -> torch.device:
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
    if (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"there is no device {name!r}: torch sees {torch.cuda.device_count()} GPUs; "
            "use --device cpu, or see tdmer doctor"
        )
    return torch.device("cuda", device.index or 0)


def _make_codec(settings: Settings) -> Codec:
    """Each of the codec's parameters comes from the setting of the same name."""
    codec: Any = CODECS[settings.codec]
    names = [parameter.name for parameter in fields(codec) if hasattr(settings, parameter.name)]
    return codec(**{name: getattr(settings, name) for name in names})


def _resolve(settings: Settings, dataset: Dataset, device: torch.device) -> Settings:
    available, side = len(dataset.class_names), dataset.image_shape[-1]
    classes = settings.classes or available
    if classes > available:
        raise SettingsError(f"classes is {classes}, but {settings.dataset} has only {available}")
    if settings.base > classes:
        raise SettingsError(f"base is {settings.base}, but only {classes} classes are learnt")
    if settings.image_size not in (None, side):
        raise SettingsError(
            f"image_size is {settings.image_size}, but {settings.dataset} comes only at {side}"
        )
    if settings.memory is None and settings.memory_per_class is None:
        settings = replace(settings, memory=DEFAULT_IMAGES)
    return replace(settings, classes=classes, image_size=side, device=str(device))


def _check_budget(
    budget: Budget, classes: int, dataset: Dataset, codec: Codec, settings: Settings
) -> None:
    class_bytes = budget.class_bytes(classes)
    try:
        plan_quota(class_bytes, dataset.image_shape, codec, settings.raw_fraction)
    except ValueError as error:
        flag = "--memory-per-class" if budget.per_class else "--memory"
        raise SettingsError(
            f"the memory leaves each of {classes} classes {class_bytes:,} bytes, "
            f"too few for one {settings.codec} exemplar; raise {flag}"
        ) from error


def _make_tasks(settings: Settings, dataset: Dataset, order: list[int]) -> list[Task]:
    train_sizes, test_sizes = (
        torch.bincount(split.classes, minlength=len(dataset.class_names))[order].tolist()
        for split in (dataset.train, dataset.test)
    )
    for kind, sizes in (("training", train_sizes), ("test", test_sizes)):
        if 0 in sizes:
            name = dataset.class_names[order[sizes.index(0)]]
            raise DataError(f"class {name!r} has no {kind} images; is the data set complete?")
    return [
        Task(index, labels.start, tuple(train_sizes[labels.start : labels.stop]))
        for index, labels in enumerate(
            split_into_tasks(len(order), settings.base, settings.increment)
        )
    ]


def _default_out(settings: Settings) -> str:
    split = f"{settings.dataset}-b{settings.base}-inc{settings.increment}"
    return f"runs/{split}-{settings.learner}-{settings.codec}-seed{settings.seed}"

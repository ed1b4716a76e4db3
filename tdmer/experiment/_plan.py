"""A request (`Settings` with gaps and `auto`), its data and any parent run become a plan.

`make_plan` lists the data. `_complete` then fills in the defaults, builds the learner, reads the
images and has `_compression` choose the codec. What a request may not ask for is in `_refusals`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdmer.codecs import Codec
from tdmer.data import ORIGIN_BYTES, WHOLE_PHOTO, Dataset
from tdmer.experiment._checkpoint import Checkpoint, Inventory, Lineage
from tdmer.experiment._compression import (
    at_given_ratio,
    auto_choices,
    fill_codec_defaults,
    read_sample,
    usual_code_bytes,
)
from tdmer.experiment._data import (
    PreparedData,
    RunData,
    as_learner_sees,
    exchange_images,
    held_out_count,
    open_data,
)
from tdmer.experiment._device import best_precision, default_workers, find_device
from tdmer.experiment._errors import require_known
from tdmer.experiment._inputs import Inputs, choose_inputs
from tdmer.experiment._migrations import pools_every_codec, thaws_gently
from tdmer.experiment._network import (
    apply_recipe,
    blank_extras,
    build_learner,
    pretrained_side,
    with_own_normalisation,
    with_weights_named,
)
from tdmer.experiment._paths import path_to_store
from tdmer.experiment._processes import ProcessGroup
from tdmer.experiment._refusals import (
    check_budget,
    check_effects,
    check_learner,
    check_request,
    check_sizes,
    check_stage,
)
from tdmer.experiment._settings import (
    AUTO,
    DEFAULT_IMAGES,
    Budget,
    Resolved,
    Role,
    Settings,
    names_with,
    tunes_pretrained,
)
from tdmer.experiment._store import read_finished
from tdmer.learners import LEARNERS, POOLS, Learner, Stage, Task
from tdmer.memory import ReplayMemory, expected_counts, plan_quota, saves_bytes


@dataclass(frozen=True)
class Plan:
    """All that a run will do. A label is a class's place in the order of learning."""

    settings: Resolved  # the request, with every gap filled
    stored_paths: dict[str, str]  # the settings that are paths, as the run stores them
    dataset: Dataset
    class_order: list[int]  # the data set's class for each label
    inventory: Inventory  # what the data held when the run began
    lineage: Lineage  # the classes by label, and how images are prepared; `--from` hands it on
    tasks: list[Task]
    class_sizes: list[int]  # by label, the training images, less any that RMM trades for memory
    codec: Codec
    code_bytes: float  # the mean size of a coded (compressed) exemplar; 1 if no image is left
    budget: Budget | None  # None for a learner without a memory
    extras: dict[str, Tensor]  # a row of zeros for each tensor kept with an exemplar, like logits
    inputs: Inputs  # makes the network's batches: of images, or of a frozen front's feature maps
    device: torch.device
    loads_weights: bool  # whether a new learner gets its backbone's pretrained weights
    warnings: tuple[str, ...]  # to show when the run starts
    _prebuilt: list[Learner] = field(repr=False)  # planning's learner, until `new_learner` takes it

    @property
    def config(self) -> dict[str, Any]:
        """The settings as the run stores them."""
        device = self.device.type  # so that a run may resume on another GPU
        return self.settings.config() | self.stored_paths | {"device": device}

    @property
    def own_tasks(self) -> list[Task]:
        """The tasks that were not learnt by the run that `--from` names."""
        return self.tasks[len(self.lineage.inherited) :]

    @property
    def extra_bytes(self) -> int:
        """What the learner's extras, and an archive's file name, add to each exemplar."""
        name_bytes = ORIGIN_BYTES if self.settings.archive else 0
        return sum(row.nbytes for row in self.extras.values()) + name_bytes

    @property
    def fits_heads(self) -> bool:
        """Whether nearest-mean and ridge heads are fitted to the exemplars, and scored too."""
        has_own_fit = LEARNERS[self.settings.learner].fit_to_extras is not Learner.fit_to_extras
        return self.settings.heads and not (has_own_fit or self.settings.archive)

    def new_learner(self) -> Learner:
        """One without classes. Planning built the first, so the weights load only once."""
        if self._prebuilt:
            return self._prebuilt.pop()
        return build_learner(self.settings, self.lineage, self.device, self.loads_weights)

    def new_memory(self, codec: Codec | None = None) -> ReplayMemory | None:
        if self.budget is None:
            return None
        return ReplayMemory(
            **self.budget.keywords(),
            codec=codec or self.codec,
            raw_fraction=self.settings.raw_fraction,
            max_error=self.settings.max_error,
            herd_coded=self.settings.herd_coded,
            seed=self.settings.seed,
            device=self.device,
        )

    def for_learner(self, task: Task) -> Task:
        """The task to show the learner. One without new classes repeats the last that had some."""
        return self.inputs.for_learner(task, as_learner_sees(task, self.tasks))

    def stages(self, learner: Learner, task: Task) -> list[Stage]:
        """The learner's stages for the task, in running order, under `--epochs`, `--lr`, etc."""
        stages = apply_recipe(self.settings, learner.stages(self.for_learner(task)))
        for stage in stages:
            require_known("pool", stage.pool, POOLS)
            self.inputs.check_stage(task, stage)
            check_stage(stage, self.settings, self.codec)
        held_out = max((stage.held_out for stage in stages), default=0)  # one split serves them all
        stages = [replace(stage, held_out=held_out) for stage in stages]
        return sorted(stages, key=lambda stage: POOLS.index(stage.pool))

    def adaptive_copies(self, task: Task) -> int:
        """How many new images each epoch adds again, decoded, so artefacts mark no old class."""
        codec, settings = self.codec, self.settings
        if self.budget is None or settings.raw_fraction == 1 or not self.inputs.suit_codec(task):
            return 0
        has_artefacts = not codec.lossless and saves_bytes(codec, self.inputs.exemplar_shape)
        return round(settings.adaptive_share * task.images) if has_artefacts else 0

    def epoch_length(self, task: Task, stage: Stage) -> int:
        """The images in an epoch, if the memory is full. `--equal-updates` draws exactly these."""
        as_raw = self.settings.equal_updates  # as many as an uncompressed memory would give
        if stage.pool == "memory":
            return sum(map(sum, self.expected_exemplars(task.seen_classes, as_raw)))
        sizes = [*map(sum, self.expected_exemplars(task.old_classes, as_raw)), *task.class_sizes]
        revisited = sum(task.revisited.values())  # the new images of old classes, under `--from`
        if LEARNERS[self.settings.learner].keeps_all_data:
            sizes, revisited = sizes + self.inventory.class_sizes[: task.old_classes], 0
        held_out = sum(held_out_count(size, stage.held_out) for size in sizes)
        if stage.pool == "held-out":
            return held_out
        return sum(sizes) + revisited - held_out + (0 if as_raw else self.adaptive_copies(task))

    def updates(self, task: Task, stages: list[Stage]) -> int:
        size = self.settings.batch_size
        return sum(x.schedule.epochs * math.ceil(self.epoch_length(task, x) / size) for x in stages)

    def expected_exemplars(self, classes: int, as_raw: bool = False) -> list[tuple[int, int]]:
        """Each class's (raw, coded) exemplar counts, when the memory holds `classes` classes.

        With `as_raw`, the counts are for an uncompressed memory with the same budget.
        """
        if self.budget is None or classes == 0:
            return [(0, 0)] * classes
        budget, sizes, extra = self.budget, self.class_sizes[:classes], self.extra_bytes
        class_bytes = budget.class_bytes(classes)
        if as_raw:
            raw = max(1, class_bytes // (math.prod(self.dataset.image_shape) + extra))
            return [(min(size, raw), 0) for size in sizes]
        codec, shape = self.codec, self.inputs.exemplar_shape
        quota = plan_quota(class_bytes, shape, codec, self.settings.raw_fraction, extra)
        # Under some codecs, large classes get the bytes that small ones leave.
        shares = codec.pools_bytes and saves_bytes(codec, shape) and not budget.per_class
        shares = shares and (codec.is_graded or pools_every_codec(self.settings.edition))
        exemplar_bytes = codec.raw_exemplar_bytes(shape) + extra, self.code_bytes + extra
        shared_bytes = budget.size(classes) if shares else None
        return expected_counts(sizes, quota, exemplar_bytes, shared_bytes)

    def forward_passes(self, task: Task) -> tuple[int, int]:
        """About how many images the network sees for herding, and how many for scoring."""
        exemplars = sum(map(sum, self.expected_exemplars(task.seen_classes)))
        tests = self.test_count(range(task.seen_classes))
        herded = task.images if self.budget else 0
        return herded, self.inputs.exemplar_views * exemplars * self.fits_heads + tests

    def test_count(self, labels: range) -> int:
        classes = torch.tensor(self.class_order[labels.start : labels.stop])
        return int(torch.isin(self.dataset.test.classes, classes).sum())


def make_plan(
    request: Settings,
    processes: ProcessGroup | None = None,
    parent: Checkpoint | None = None,
    resumed: Checkpoint | None = None,
) -> Plan:
    """Raises SettingsError or DataError for each fault that shows before training.

    `parent` is the run that `--from` names, read here if need be. `resumed` is this run's own.
    """
    processes, device = processes or ProcessGroup(), find_device(request.device)
    check_request(request, device, processes.size)  # first, since the data may need a download
    if request.from_run is not None:
        parent = parent or read_finished(request.from_run)[0]
    data = open_data(request, processes, parent, resumed)

    if parent is None:
        request = replace(request, classes=request.classes or len(data.order))
    elif _has_untouched_weights(parent.config) and thaws_gently(request.edition):
        # The parent never trained its pretrained weights, so they still need a low learning rate.
        request = replace(request, gentle_rate=_gentle_rate(replace(request, pretrained=True)))
    return _complete(request, data, device, loads_weights=request.pretrained)


def plan_prepared(
    request: Settings, dataset: Dataset, lineage: Lineage, inventory: Inventory, has_weights: bool
) -> Plan:
    """For `tdmer learn`, which has checked its images, if any, and numbered them by label.

    The inventory also counts the memory's images. Unless the run `has_weights` to start from, the
    backbone loads its published ones.
    """
    if not has_weights:
        augment = with_own_normalisation(lineage.augment, request, lineage.image_shape[0])
        lineage = replace(lineage, augment=augment)
    if request.image_size is None and lineage.short_side == WHOLE_PHOTO:
        side = pretrained_side(request)  # photos up to 256/224 of it are cropped, as for ImageNet
        has_margin = side and side < lineage.view.size <= round(side * 256 / 224)
        request = replace(request, input_size=side if has_margin else None)
    dataset = replace(dataset, class_names=lineage.class_names, augment=lineage.augment)
    data = PreparedData(dataset, list(range(len(lineage.class_names))), lineage, inventory)
    request = replace(fill_codec_defaults(request), classes=request.classes or len(data.order))
    loads_weights = request.pretrained and not has_weights
    return _complete(request, data, find_device(request.device), loads_weights)


def fill_defaults(request: Settings, side: int) -> Settings:
    """The request, with each default that follows from its learner, its codec and the images' side.

    Only the precision, the number of classes and what `auto` or a ratio chooses stay open.
    """
    learner = LEARNERS[request.learner]
    usual_backbone = "resnet32" if side <= 32 else "resnet18"
    backbone = request.backbone or learner.own_backbone or usual_backbone
    usual_stem = "3x3" if side <= 32 else "3x3-pool" if side <= 64 else "7x7"
    input_size = request.input_size
    if request.image_size is None and input_size is None:
        expected = pretrained_side(request)  # small images are enlarged to what the weights expect
        input_size = expected if expected and expected > side else None
    has_budget = request.memory is not None or request.memory_per_class is not None
    return replace(
        request if request.from_run else fill_codec_defaults(request),  # a memory keeps its codec
        image_size=request.image_size or side,
        input_size=input_size,
        gentle_rate=_gentle_rate(request),
        memory=request.memory if has_budget else DEFAULT_IMAGES,
        backbone=backbone,
        stem=request.stem or (usual_stem if backbone == "resnet18" else None),
        batch_size=request.batch_size or learner.default_batch_size,
        augment=request.augment or learner.default_augment,
    )


def _gentle_rate(settings: Settings) -> bool | None:
    """Whether to cap the learning rate, to spare pretrained weights. A stored choice stays."""
    if settings.gentle_rate is None and tunes_pretrained(vars(settings)):
        return True
    return settings.gentle_rate


def _has_untouched_weights(config: Mapping[str, Any]) -> bool:
    """Whether a run's backbone is still as it was published."""
    return bool(config["freeze"] and (config["pretrained"] or config["weights_hash"]))


def _complete(request: Settings, data: RunData, device: torch.device, loads_weights: bool) -> Plan:
    lineage, image_shape = data.lineage, data.dataset.image_shape
    settings = fill_defaults(request, image_shape[-1])
    check_sizes(settings, data)

    # The learner comes before the slow check of the images, so that its faults show at once.
    learner = build_learner(settings, lineage, device, loads_weights)
    if loads_weights and not data.resumed:
        settings = with_weights_named(settings)

    budget = Budget.of(settings, math.prod(image_shape)) if learner.uses_memory else None
    dataset, inventory, tasks, data_warnings = data.read(settings, budget)
    sizes = inventory.class_sizes
    if budget is not None:  # RMM gives up some new images, for room in the memory
        tasks, budget, forgone = exchange_images(learner, tasks, budget, math.prod(image_shape))
        sizes = [size - lost for size, lost in zip(sizes, forgone, strict=True)]

    # The codec is tried on `sample()`, from the next task: the images of learnt ones may be gone.
    labels = [x for task in tasks[data.tasks_done :][:1] for x in (*task.revisited, *task.labels)]
    classes, inputs = [data.order[x] for x in labels], choose_inputs(learner, settings, dataset)
    sample = inputs.for_codec(cache(partial(read_sample, dataset, classes)))
    shape, has_sample = inputs.exemplar_shape, labels and len(dataset.train.classes)
    if settings.codec == AUTO:
        settings = fill_codec_defaults(auto_choices(settings, sizes, budget, shape, sample))
    if data.is_new:  # a resumed run has stored what its ratio chose
        settings = at_given_ratio(settings, sample)
    codec = settings.make_codec()
    check_learner(learner, settings, codec)

    folder = request.folder()
    paths = {x: y for x, y in request.config().items() if y and x in names_with(Role.PATH)}
    plan = Plan(
        settings=_for_machine(settings, device, folder),
        stored_paths={name: path_to_store(path, folder) for name, path in paths.items()},
        dataset=dataset,
        class_order=data.order,
        inventory=inventory,
        lineage=lineage,
        tasks=tasks,
        class_sizes=sizes,
        codec=codec,
        code_bytes=usual_code_bytes(codec, shape, sample) if has_sample else 1,
        budget=budget,
        extras=blank_extras(settings, tasks, lineage, device),
        inputs=inputs,
        device=device,
        loads_weights=loads_weights,
        warnings=(),
        _prebuilt=[learner],
    )
    if type(learner) is not LEARNERS[settings.learner]:  # a flag such as --duplets has mixed in
        plan.stages(learner, tasks[0])  # a method, and this raises unless the two suit each other
    if budget is not None and data.is_new:
        smallest = min(plan.code_bytes, codec.raw_exemplar_bytes(shape)) + plan.extra_bytes
        check_budget(budget, len(data.order), smallest, codec)
    stages = (learner.stages(plan.for_learner(task)) for task in plan.own_tasks)
    warnings = (*dataset.found.warnings, *check_effects(request, data, stages), *data_warnings)
    return replace(plan, warnings=warnings) if data.processes.leads else plan


def _for_machine(settings: Settings, device: torch.device, folder: Path) -> Resolved:
    """The last defaults, which depend on where the run takes place."""
    final: dict[str, Any] = vars(settings) | {"out": str(folder)}
    if settings.precision == AUTO:
        final["precision"] = best_precision(device, final["backbone"], final["image_size"])
    if settings.workers is None:
        final["workers"] = default_workers()
    if not settings.has_built_in_learner():
        final["cuda_graphs"] = bool(settings.cuda_graphs)  # replays would skip a user's Python code
    return Resolved(**final)

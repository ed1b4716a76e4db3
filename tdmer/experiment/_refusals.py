"""Requests that make no sense. Each check raises SettingsError for the first fault it finds."""

from collections.abc import Iterable

import torch

from tdmer.codecs import CIM, Codec
from tdmer.data import LAYOUT_OPTIONS, DataOptions, EncodedSplit
from tdmer.experiment._compression import check_codec_settings
from tdmer.experiment._data import RunData
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._mrdc import check_mrdc
from tdmer.experiment._settings import Budget, Role, Settings, names_with
from tdmer.learners import LEARNERS, Learner, Stage, boundary_hook, overrides
from tdmer.models import has_activation_maps

_OF_TRAINING = (*names_with(Role.SCHEDULE), "epoch_scale", "batch_size", "augment", "average_steps")


def check_request(request: Settings, device: torch.device, processes: int) -> None:
    """The faults that show without the data."""
    if request.cuda_graphs and (device.type != "cuda" or processes > 1):
        raise SettingsError("cuda_graphs needs one process on one GPU; drop it")
    if request.archive and processes > 1:
        raise SettingsError("archive needs a single process; drop it, or run without torchrun")
    if request.online:
        _check_online(request, processes)
    if not (request.pretrained or request.from_run):
        if request.freeze:
            raise SettingsError("freeze would keep random weights; add --pretrained, or drop it")
        if request.weights_revision:
            raise SettingsError(
                "weights_revision names pretrained weights; add --pretrained, or drop it"
            )
    own = LEARNERS[request.learner].own_backbone
    if own and (request.backbone not in (None, own) or request.pretrained):
        raise SettingsError(f"{request.learner} builds its own {own}; drop backbone and pretrained")
    if own and request.freeze:
        raise SettingsError(
            f"{request.learner} builds its own backbone, which cannot be frozen; drop freeze"
        )
    if request.mrdc:
        check_mrdc(request)
    check_codec_settings(request)
    Budget.of(request, image_bytes=1)  # only to check the size's syntax


def _check_online(request: Settings, processes: int) -> None:
    if hook := boundary_hook(request.learner_type()):
        raise SettingsError(
            f"{request.learner} needs task boundaries for {hook}, but a stream has none; "
            "give --learner replay, er-ace, der++ or brisk"
        )
    if refused := [name for name in names_with(Role.NEEDS_TASKS) if getattr(request, name)]:
        raise SettingsError(f"{refused[0]} needs whole tasks, but a stream has none; drop it")
    if processes > 1:
        raise SettingsError("online needs a single process; run without torchrun")


def check_sizes(settings: Settings, data: RunData) -> None:
    """The settings must suit the images' side, and leave each task enough classes."""
    lineage, side = data.lineage, data.dataset.image_shape[-1]
    available = max(1, len(data.order) - (lineage.inherited_classes if data.parent else 0))
    classes = settings.classes or available
    if classes > available:
        raise SettingsError(f"classes is {classes}, but the class order has only {available}")
    if settings.base > classes:
        raise SettingsError(f"base is {settings.base}, but only {classes} classes are learnt")
    if settings.image_size != side:
        raise SettingsError(
            f"image_size is {settings.image_size}, but {settings.dataset} comes only at {side}"
        )
    if settings.stem is not None and settings.backbone != "resnet18":
        raise SettingsError(f"stem is a setting of resnet18, not of {settings.backbone}")
    if not data.is_new:
        return
    if len(lineage.class_names) == 1 and settings.from_run is None:
        raise SettingsError(
            f"the run has a single class, {lineage.class_names[0]!r}, so it can learn nothing; "
            "give at least two"
        )
    fewest, spans = LEARNERS[settings.learner].fewest_new_classes, data.label_spans(settings)
    for number, span in enumerate(spans, 1):
        if len(span) < fewest and number > len(lineage.inherited) and len(spans) > 1:
            raise SettingsError(
                f"{settings.learner} learns a task's classes only against each other, so each task "
                f"needs at least {fewest} new ones, but task {number} has {len(span)}; "
                "change --increment, --base or --classes"
            )


def check_learner(learner: Learner, settings: Settings, codec: Codec) -> None:
    """The learner must suit the codec and the settings, which have their final values."""
    if codec.wants_boxes and not has_activation_maps(learner):
        raise SettingsError(
            f"{codec.name} needs a network that pools feature maps; use --codec {CIM.name}"
        )
    if fault := learner.objection(settings.config()):
        raise SettingsError(fault)
    if codec.wants_boxes and not learner.herds_exemplars:
        raise SettingsError(
            f"{codec.name} needs a trained network, but {settings.learner} chooses its exemplars "
            "without one; give another --codec"
        )
    if codec.stores_parts and not overrides(learner, Learner.restore_exemplars):
        plain = Learner.restore_exemplars
        able = " or ".join(x for x, y in LEARNERS.items() if y.restore_exemplars is not plain)
        raise SettingsError(
            f"{codec.name} stores a part of each image, which {settings.learner} cannot restore; "
            f"give --learner {able}, or another --codec"
        )


def check_stage(stage: Stage, settings: Settings, codec: Codec) -> None:
    """The run must be able to serve the stage's `paired`."""
    if stage.paired and (settings.adaptive_share or settings.decoded_share) and not codec.lossless:
        raise SettingsError(
            "each new image is already paired with its decoded copy; "
            "give --adaptive-share 0 --decoded-share 0"
        )


def check_budget(budget: Budget, classes: int, exemplar_bytes: float, codec: Codec) -> None:
    if (class_bytes := budget.class_bytes(classes)) < exemplar_bytes:
        flag = "--memory-per-class" if budget.per_class else "--memory"
        raise SettingsError(
            f"the memory leaves each of {classes} classes {class_bytes:,} bytes, "
            f"too few for one {codec.name} exemplar; raise {flag}"
        )


def check_effects(request: Settings, data: RunData, stages: Iterable[list[Stage]]) -> list[str]:
    """Refuse a flag that can have no effect, and return a warning for each such other setting.

    `stages` has those of each task. A run that has begun goes on with the flags that it began with.
    """
    found, train = data.dataset.found, data.dataset.train
    idle = {
        name: f"on data with {found.layout}"
        for name in LAYOUT_OPTIONS
        if name not in found.used and getattr(data.options, name) != getattr(DataOptions, name)
    }
    if not isinstance(train, EncodedSplit) or train.trusted:
        idle["skip_damaged"] = f"on {request.dataset}, whose images are not checked one by one"
    if request.online:
        idle |= dict.fromkeys(("epochs", "epoch_scale", "equal_updates"), "on a stream")
    if not request.heads:
        idle["nme_raw_only"] = "with --no-heads"
    if data.processes.size == 1:
        idle["sync_bn"] = "in a single process"
    typed = [name for name in _OF_TRAINING if name in request.flagged]  # a preset's need no note
    if typed and not any(stages):
        idle |= dict.fromkeys(typed, f"here, where {request.learner} takes no training step")

    faults = {
        name: f"--{name.replace('_', '-')} has no effect {where}"
        for name, where in idle.items()
        if getattr(request, name) != getattr(Settings, name)
    }
    if data.is_new and (refused := [x for name, x in faults.items() if name in request.flagged]):
        raise SettingsError(f"{refused[0]}; drop it")
    return list(faults.values())

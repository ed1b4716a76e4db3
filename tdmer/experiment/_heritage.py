"""`--from`: what a run takes over from a finished one."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from tdmer.data._dataset import DataError, Dataset
from tdmer.data._encoded import EncodedSplit
from tdmer.experiment._checkpoint import Checkpoint
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._finished import read_finished
from tdmer.experiment._folder import START_AGAIN
from tdmer.experiment._inventory import find_class_order
from tdmer.experiment._lineage import Lineage
from tdmer.experiment._paths import run_folder, user_path
from tdmer.experiment._settings import AUTO, Settings
from tdmer.learners._registry import LEARNERS

# They describe the new data or the machine, or have done their work in the earlier run.
_NOT_INHERITED = (
    *("dataset", "data", "classes", "base", "class_order", "holdout", "skip_damaged", "stream"),
    *("labels", "label_column", "class_depth", "test_split"),
    *("device", "precision", "ratio", "pretrained"),
)
# The stored network and memory depend on these.
_FIXED = (
    *("learner", "backbone", "stem", "pretrained", "image_size", "expansion", "acil_gamma"),
    *("podnet_nme", "dytox_width", "dytox_heads", "dytox_depth", "patch_size", "validation"),
    *(setting.name for setting in fields(Settings) if setting.metadata["group"] == "Memory"),
)


def inherited_settings(from_run: str, given: Mapping[str, object]) -> dict[str, object]:
    """The layer below the file and the flags, which together are `given`."""
    folder, config = run_folder(from_run), read_finished(from_run)[0].config
    learner = LEARNERS.get(config["learner"])
    if learner is not None and learner.keeps_all_data:
        raise SettingsError(
            f"{config['learner']} trains on all old images, so it cannot go on without them; "
            "start a new run on all the data"
        )
    _refuse_changes(folder, config, given)
    dataset = given.get("dataset") or "folder"
    source = user_path(str(given.get("data") or dataset)).resolve()
    beside = folder.resolve().with_name(f"{folder.resolve().name}-{source.name}")
    if user_path(str(given.get("out") or beside)).resolve() == folder.resolve():
        raise SettingsError(
            f"--out would replace the run that --from names, {folder}; choose another"
        )
    kept = {name: value for name, value in config.items() if name not in _NOT_INHERITED}
    return kept | {"dataset": "folder", "out": str(beside)}


def without_inherited(layer: Mapping[str, object]) -> dict[str, object]:
    """Repeating the earlier run's `auto` or ratio must not choose its codec anew."""
    return {name: value for name, value in layer.items() if name not in _FIXED}


def _refuse_changes(folder: Path, config: Mapping[str, Any], given: Mapping[str, object]) -> None:
    for name in _FIXED:
        value, before = given.get(name), config.get(name)
        was_auto = value == AUTO and config.get("left_to_auto")
        if value not in (None, before) and str(value) != str(before) and not was_auto:
            raise SettingsError(
                f"{name} comes from the run in {folder}, where it is {before!r}; drop it"
            )


def check_parent(parent: Checkpoint, child: Checkpoint, folder: str) -> None:
    """Timings tell even a repeat of the same settings apart."""
    own = child.finished[: len(child.lineage.inherited) if child.lineage else 0]
    if [x.without_confusion() for x in own] != [x.without_confusion() for x in parent.finished]:
        raise SettingsError(
            f"{folder} no longer holds the run that this one began from; {START_AGAIN}"
        )


def extend(lineage: Lineage, arriving: Sequence[str], settings: Settings) -> Lineage:
    """With the unknown names of `arriving` as further classes, in the order of the settings."""
    known, order = set(lineage.class_names), settings.class_order
    alike = {name.strip().casefold(): name for name in known}
    new = [name for name in arriving if name not in known]
    if isinstance(order, list):
        order = [entry for entry in order if entry not in known]
    numbers = find_class_order(order, new) if new and order != [] else []
    new = [new[number] for number in numbers[: settings.classes]]
    for name in new:
        if twin := alike.get(name.strip().casefold()):
            raise DataError(
                f"the new class {name!r} differs from the learnt {twin!r} only in case or spaces; "
                "give it that name to add to it, or a clearly different one"
            )
    return replace(lineage, class_names=[*lineage.class_names, *new])


def relabel(dataset: Dataset, lineage: Lineage) -> Dataset:
    """The data set with each class numbered by its label, and prepared as the first run's was."""
    if dataset.image_shape != lineage.image_shape:
        raise DataError(
            f"the run learnt images of shape {lineage.image_shape}, but these have "
            f"{dataset.image_shape}; put them in a folder per class, whose images are resized"
        )
    names = list(dict.fromkeys([*lineage.class_names, *dataset.class_names]))
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = torch.tensor([numbers[name] for name in dataset.class_names])

    def adapted(split: Any) -> Any:
        if isinstance(split, EncodedSplit) and split.view.short_side:
            split = replace(split, view=lineage.view)
        return replace(split, classes=renumbered[split.classes])

    train, test = adapted(dataset.train), adapted(dataset.test)
    return replace(dataset, class_names=names, augment=lineage.augment, train=train, test=test)

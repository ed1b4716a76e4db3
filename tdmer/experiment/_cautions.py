"""Warnings about a run that can go ahead, but is unlikely to be what its user meant."""

from dataclasses import fields

from tdmer.data._dataset import DataOptions, Dataset, unused_options
from tdmer.data._encoded import EncodedSplit
from tdmer.experiment._lineage import Lineage
from tdmer.experiment._settings import Settings


def cautions(
    settings: Settings, options: DataOptions, dataset: Dataset, lineage: Lineage, processes: int
) -> list[str]:
    warnings = [*dataset.found.warnings, *unused_options(options, dataset.found)]
    if len(lineage.class_names) == 1:
        warnings.append(
            f"the run has a single class, {lineage.class_names[0]!r}, so every accuracy will be "
            "100% and means nothing"
        )
    taken = settings.learner_arguments()
    in_vain = {
        setting.name: f"on the learner {settings.learner}"
        for setting in fields(Settings)
        if setting.metadata["group"] == "Learner" and setting.name not in taken
    }
    if not isinstance(dataset.train, EncodedSplit) or dataset.train.trusted:
        in_vain["skip_damaged"] = f"on {settings.dataset}, whose images are not checked one by one"
    if processes == 1:
        in_vain["sync_bn"] = "in a single process"
    return warnings + [
        f"--{name.replace('_', '-')} has no effect {where}"
        for name, where in in_vain.items()
        if getattr(settings, name) != getattr(Settings, name)
    ]

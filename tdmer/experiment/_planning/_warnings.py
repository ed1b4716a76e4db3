"""Warnings about a run that can go ahead, but is unlikely to be what its user meant."""

from tdmer.data import DataOptions, Dataset, EncodedSplit, unused_options
from tdmer.experiment._settings import Role, Settings, names_with
from tdmer.experiment._store import Lineage


def warnings_about(
    settings: Settings, options: DataOptions, dataset: Dataset, lineage: Lineage, processes: int
) -> list[str]:
    warnings = [*dataset.found.warnings, *unused_options(options, dataset.found)]
    if len(lineage.class_names) == 1:
        warnings.append(
            f"the run has a single class, {lineage.class_names[0]!r}, so every accuracy will be "
            "100% and means nothing"
        )
    taken = settings.learner_arguments()
    ignored = {
        name: f"on the learner {settings.learner}"
        for name in names_with(Role.LEARNER_OPTION)
        if name not in taken
    }
    if not isinstance(dataset.train, EncodedSplit) or dataset.train.trusted:
        ignored["skip_damaged"] = f"on {settings.dataset}, whose images are not checked one by one"
    if processes == 1:
        ignored["sync_bn"] = "in a single process"
    return warnings + [
        f"--{name.replace('_', '-')} has no effect {where}"
        for name, where in ignored.items()
        if getattr(settings, name) != getattr(Settings, name)
    ]

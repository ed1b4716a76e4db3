"""The test images that a run got wrong with the most confidence, from its archive."""

from contextlib import suppress

import torch

from tdmer._report._gallery import Sample, to_png
from tdmer._report._groups import Group
from tdmer.data import FILE, file_names, labels_of
from tdmer.experiment import GUESS, SCORE, RunFolder, SettingsError
from tdmer.memory import ReplayMemory

_SHOWN = 12


def worst_mistakes(group: Group) -> list[Sample]:
    """Those of the group's first run. There are none without a readable archive."""
    run, checkpoint = next(iter(group.runs.values())), None
    with suppress(SettingsError, OSError):
        checkpoint = RunFolder(run.folder).read_checkpoint() if run.config.get("archive") else None
    if checkpoint is None or checkpoint.archive is None:
        return []
    archive = ReplayMemory._from_record(checkpoint.archive, torch.device("cpu"))
    if not archive:
        return []
    extras, labels = archive.get_extras(range(len(archive))), labels_of(archive)
    surest = extras[SCORE].argsort(descending=True, stable=True)
    worst = surest[(extras[GUESS] != labels)[surest]][:_SHOWN]
    names, samples = run.class_names, []
    for position, file in zip(worst.tolist(), file_names(extras[FILE][worst]), strict=True):
        title = f"{names[labels[position]]} taken for {names[extras[GUESS][position]]}"
        picture = to_png(archive.batch([position])[0][0])
        samples.append(Sample(title, None, picture, f"{extras[SCORE][position]:.0%} sure. {file}"))
    return samples

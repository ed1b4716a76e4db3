"""Makes a new run from a finished one's memory and archive alone, with changes."""

from dataclasses import replace
from typing import Any, cast

import torch

from tdmer.experiment._changes import Changes, remove_files, renumber
from tdmer.experiment._device import running_on
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._launch import Watch
from tdmer.experiment._planning import plan_on_memory
from tdmer.experiment._settings import Settings
from tdmer.experiment._store import START_AGAIN, Checkpoint, Results, RunFolder, read_finished
from tdmer.experiment._training import Revision
from tdmer.memory import ReplayMemory


def revise(
    request: Settings, changes: Changes, network: dict[str, Any], watch: Watch, overwrite: bool
) -> Results:
    """`request` goes on from a run with an archive. The new run has all classes in one task.

    If `network` gives a `learner` or a `backbone`, the new run starts from published weights.
    """
    folder = RunFolder(request.folder())
    if not overwrite and folder.holds_run:
        raise SettingsError(f"{folder.path} already holds a run; {START_AGAIN}")
    parent, lineage = read_finished(cast(str, request.from_run))
    memory, archive = _memories(parent)
    new_names = changes.new_names(lineage.class_names)
    names = [name for name in dict.fromkeys(new_names) if name is not None]
    labels = [None if name is None else names.index(name) for name in new_names]
    remove_files([memory, archive], changes.remove)
    for each in (memory, archive):
        renumber(each, labels)
    if emptied := [name for label, name in enumerate(names) if label not in memory.counts()]:
        raise SettingsError(f"that leaves {emptied[0]!r} nothing to learn from; --forget the class")
    if not archive:
        raise SettingsError("that leaves no held-out image to score on; first add more photos")

    lineage = replace(lineage, class_names=names, inherited=[], first_classes=None)
    plan = plan_on_memory(replace(request, **network), lineage, memory, keeps_weights=not network)
    with running_on(plan.device, request.deterministic):
        folder.claim()
        try:
            folder.overwrite()
            with watch(plan) as monitor:
                run = Revision(plan, monitor, save=folder.write_checkpoint)
                weights = None if network else parent.learner
                run.start_from(memory, archive, weights, is_stale=changes.moves_images)
                results = run.complete()
            folder.write_results(results)
        finally:
            folder.release()
    return results


def _memories(parent: Checkpoint) -> tuple[ReplayMemory, ReplayMemory]:
    assert parent.memory and parent.archive
    memory, archive = (
        ReplayMemory._from_record(x, torch.device("cpu")) for x in (parent.memory, parent.archive)
    )
    return memory, archive

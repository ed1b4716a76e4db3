"""From settings to results: start a run, resume it, or find that it has finished."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdmer.data._dataset import DataError
from tdmer.experiment._checkpoint import Checkpoint
from tdmer.experiment._codec_choice import as_chosen_earlier
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._finished import read_finished
from tdmer.experiment._first_tasks import FirstTasks
from tdmer.experiment._folder import START_AGAIN, RunFolder
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._plan import Plan, make_plan, resolve
from tdmer.experiment._results import Results
from tdmer.experiment._run import Run
from tdmer.experiment._settings import AUTO, Settings
from tdmer.experiment._team import Team
from tdmer.experiment._tensorboard import logging_to_tensorboard

Watch = Callable[[Plan], AbstractContextManager[Monitor]]


def launch(
    settings: Settings,
    team: Team,
    watch: Watch,
    overwrite: bool = False,
    first_tasks: Path | None = None,
) -> Results:
    """Only the leader touches the folder, so the other machines need not share it.

    Runs that name one folder as `first_tasks` train an identical first task once.
    """
    folder = RunFolder(settings.folder())
    # A mistake in the settings must neither make a folder nor cost an earlier run.
    is_fresh = overwrite or not team.from_leader(folder.path.is_dir)
    plan = make_plan(settings, team) if is_fresh else None
    team.from_leader(folder.claim)
    try:
        checkpoint = None
        if overwrite:
            team.from_leader(folder.overwrite)
        elif earlier := team.from_leader(folder.read_results):
            _check_finished(settings, team, folder, earlier["config"])
            return earlier
        elif checkpoint := team.from_leader(folder.read_checkpoint):
            plan = _plan_resumed(settings, team, checkpoint)
        plan = plan or make_plan(settings, team)
        if checkpoint is None and settings.from_run is not None:
            checkpoint = read_finished(settings.from_run)[0]
        with watch(plan) as shown, logging_to_tensorboard(plan, team, folder, shown) as monitor:
            shared = FirstTasks(first_tasks) if first_tasks and team.size == 1 else None
            run = Run(plan, monitor, team, folder.write_checkpoint, shared)
            if checkpoint:
                run.restore(checkpoint)
            del checkpoint  # its tensors are as large as the model
            results = run.complete()
        team.from_leader(lambda: folder.write_results(results))
        return results
    finally:
        folder.release()


def _check_finished(
    settings: Settings, team: Team, folder: RunFolder, earlier: Mapping[str, Any]
) -> None:
    """The results stand without the checkpoint, the data or the device that gave them."""
    settings = _continuing(replace(settings, device="cpu"), earlier)
    checkpoint = None
    with suppress(SettingsError):
        checkpoint = team.from_leader(folder.read_checkpoint)
    with suppress(DataError):
        resolved = resolve(settings, team, checkpoint).settings
        _refuse_changes(settings, resolved.config(), {**earlier, "device": resolved.device})


def _plan_resumed(settings: Settings, team: Team, checkpoint: Checkpoint) -> Plan:
    settings = _continuing(settings, checkpoint.config)
    _refuse_changes(settings, {"processes": team.size}, {"processes": checkpoint.processes})
    resolved = resolve(settings, team, checkpoint)
    _refuse_changes(settings, resolved.settings.config(), checkpoint.config)
    return resolved.plan(len(checkpoint.finished))


def _continuing(settings: Settings, earlier: Mapping[str, Any]) -> Settings:
    """Compares what is known without the data, which might not fit changed settings.

    A folder's usual image size comes from a sample of files that may have gone, so it is kept.
    """
    settings = as_chosen_earlier(settings, earlier)
    if settings.precision == AUTO:
        settings = replace(settings, precision=_with_defaults(earlier)["precision"])
    given = {name: x for name, x in settings.config().items() if x is not None and name != "device"}
    _refuse_changes(settings, given, earlier)
    return replace(settings, image_size=earlier.get("image_size"))


def _with_defaults(earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that an earlier release lacked has the value that does what that release did."""
    return {**Settings(decoded_share=0, herd_coded=False, precision="fp32").config(), **earlier}


def _refuse_changes(settings: Settings, now: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    before = _with_defaults(earlier)
    changes = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in now.items()
        if before[name] != value
    ]
    if changes:
        raise SettingsError(
            f"{settings.folder()} holds a run with other settings: {'; '.join(changes)}. "
            f"Restore them, {START_AGAIN}"
        )

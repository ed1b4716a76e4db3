"""From settings to results: start a run, resume it, or find that it has finished."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from tdmer.experiment._checkpoint import Checkpoint
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._folder import START_AGAIN, RunFolder
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._plan import Plan, make_plan
from tdmer.experiment._results import Results
from tdmer.experiment._run import Run
from tdmer.experiment._settings import Settings
from tdmer.experiment._team import Team

Watch = Callable[[Plan], AbstractContextManager[Monitor]]


def launch(settings: Settings, team: Team, watch: Watch, overwrite: bool = False) -> Results:
    """Only the leader touches the folder, so the other machines need not share it."""
    folder = RunFolder(settings.folder())
    # A mistake in the settings must neither make a folder nor cost an earlier run.
    is_fresh = overwrite or not team.from_leader(folder.path.is_dir)
    plan = make_plan(settings, team) if is_fresh else None
    team.from_leader(folder.claim)
    try:
        if overwrite:
            team.from_leader(folder.clear)
        checkpoint = team.from_leader(folder.read_checkpoint)
        results = team.from_leader(folder.read_results)
        if plan is None or checkpoint or results:
            plan = _plan_again(settings, team, checkpoint, results)
        if results is None:
            with watch(plan) as monitor:
                run = Run(plan, monitor, team, folder.write_checkpoint)
                if checkpoint:
                    run.restore(checkpoint)
                    checkpoint = None  # its tensors are as large as the model
                finished = run.complete()
            team.from_leader(lambda: folder.write_results(finished))
            return finished
        return results
    finally:
        folder.release()


def _plan_again(
    settings: Settings, team: Team, checkpoint: Checkpoint | None, results: Results | None
) -> Plan:
    """The plan for a folder that may hold a run, which must then be this one."""
    earlier = checkpoint.config if checkpoint else results["config"] if results else None
    if earlier is None:
        return make_plan(settings, team)
    # Settings that are known without the data come first: the data may not fit the others.
    given = {name: x for name, x in settings.config().items() if x is not None and name != "device"}
    _refuse_changes(settings, given, earlier)
    # A folder's usual image size comes from a sample of its files, which may since have gone.
    settings = replace(settings, image_size=earlier.get("image_size"))
    if checkpoint is None:
        plan = make_plan(settings, team)
    else:
        if results is None:
            _refuse_changes(settings, {"processes": team.size}, {"processes": checkpoint.processes})
        classes_done = checkpoint.finished[-1].classes if checkpoint.finished else 0
        plan = make_plan(
            settings,
            team,
            checkpoint.inventory,
            classes_done,
            check=lambda resolved: _refuse_changes(settings, resolved.config(), earlier),
        )
    _refuse_changes(settings, plan.settings.config(), earlier)
    return plan


def _refuse_changes(settings: Settings, now: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {earlier[name]!r} and is now {value!r}"
        for name, value in now.items()
        if earlier.get(name, value) != value
    ]
    if changes:
        raise SettingsError(
            f"{settings.folder()} holds a run with other settings: {'; '.join(changes)}. "
            f"Restore them, {START_AGAIN}"
        )

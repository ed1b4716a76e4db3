"""A run and what it prints, for `tdmer run` and `tdmer.run` alike."""

from contextlib import AbstractContextManager
from pathlib import Path

from rich.console import Console

from tdmer.cli._display import make_console, print_forecast, print_summary, show_progress
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._folder import CHECKPOINT_FILE, RESULTS_FILE
from tdmer.experiment._forecast import Forecast, forecast, refuse_download
from tdmer.experiment._launch import launch
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._plan import Plan, find_device, make_plan
from tdmer.experiment._results import Results
from tdmer.experiment._settings import Settings
from tdmer.experiment._team import Team, join_team
from tdmer.tools._output import printable


def perform(settings: Settings, *, overwrite: bool, dry_run: bool, quiet: bool = False) -> Results:
    _check_folder(settings.folder())
    with join_team(find_device(settings.device)) as team:
        console = make_console(quiet=quiet or not team.leads)
        if dry_run:
            return _rehearse(console, settings, team)
        return _train(console, settings, team, overwrite)


def _check_folder(folder: Path) -> None:
    """What can be known without writing, and so before the data is read."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        fault = None if nearest.is_dir() else f"{nearest} is a file"
    except OSError as error:
        fault = error.strerror
    if fault:
        raise SettingsError(f"cannot write to the folder {folder}: {fault}; choose another --out")


def _train(console: Console, settings: Settings, team: Team, overwrite: bool) -> Results:
    has_started = False

    def watch(plan: Plan) -> AbstractContextManager[Monitor]:
        nonlocal has_started
        has_started = True
        return show_progress(console, plan)

    results = launch(settings, team, watch, overwrite)
    if not has_started:
        console.print("This run had already finished; --overwrite trains it again.")
    print_summary(console, results)
    console.print(
        printable(f"The results are in {settings.folder() / RESULTS_FILE}"), soft_wrap=True
    )
    return results


def _rehearse(console: Console, settings: Settings, team: Team) -> Forecast:
    refuse_download(settings)
    plan, folder = make_plan(settings, team), settings.folder()
    expected = forecast(plan)
    print_forecast(console, plan, expected)
    is_taken = any((folder / name).exists() for name in (RESULTS_FILE, CHECKPOINT_FILE))
    note = ", which already holds a run" if is_taken else ""
    console.print(
        printable(f"Nothing was written. The results would go to {folder}{note}"), soft_wrap=True
    )
    return expected

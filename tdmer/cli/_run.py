"""`tdmer run`."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from tdmer.cli._display import make_console, print_heading, print_summary, show_progress
from tdmer.experiment._layers import load_settings
from tdmer.experiment._plan import make_plan
from tdmer.experiment._presets import PRESETS
from tdmer.experiment._results import prepare_folder, write_results
from tdmer.experiment._run import Run
from tdmer.experiment._settings import Settings, value_types

_METAVARS = {int: "N", float: "X", str: "TEXT"}


def _flag(setting: Field[Any]) -> inspect.Parameter:
    """A setting's flag. It defaults to None, so that only a typed flag overrides anything."""
    types = value_types(setting)
    kind = str if str in types else types[0]
    description = setting.metadata["description"]
    if setting.metadata["among"] is not None:
        description += ": " + ", ".join(setting.metadata["among"])
    option = typer.Option(
        None,
        help=description + ".",
        metavar=_METAVARS.get(kind),
        show_default=False if setting.default is None else str(setting.default).lower(),
        rich_help_panel=setting.metadata["group"],
    )
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None
    )


def _with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer one option per setting in place of the command's `**flags`."""
    signature = inspect.signature(command)
    *named, _ = signature.parameters.values()
    parameters = [*named, *map(_flag, fields(Settings))]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_with_setting_flags
def run(
    file: Annotated[
        Path | None, typer.Argument(help="TOML file of settings.", show_default=False)
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help=f"Start from a preset: {', '.join(PRESETS)}.", metavar="NAME")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing results.json.")
    ] = False,
    **flags: object,
) -> None:
    """Learn a sequence of tasks and write results.json.

    Flags override the file, which overrides the preset.
    """
    typed = {name: value for name, value in flags.items() if value is not None}
    plan = make_plan(load_settings(preset, file, typed))
    prepare_folder(plan.out, overwrite)
    console = make_console()
    print_heading(console, plan)
    with show_progress(console, len(plan.tasks)) as monitor:
        results = Run(plan, monitor).complete()
    print_summary(console, results)
    console.print(f"Wrote {write_results(results, plan.out, overwrite)}", soft_wrap=True)

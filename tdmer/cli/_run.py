"""`tdmer run`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tdmer._api import make_console, make_table, perform
from tdmer._sweep import as_flags
from tdmer.experiment import (
    DECLARATIONS,
    LEARNER_CHANGES,
    PRESETS,
    PUBLISHED,
    PUBLISHED_RIVALS,
    Settings,
    Values,
    load_settings,
    value_types,
)

_METAVARS = {int: "N", float: "X", str: "TEXT"}


def _flag(setting: Field[Any]) -> inspect.Parameter:
    """A setting's flag. It defaults to None, so that only a typed flag overrides anything."""
    types, declared = value_types(setting), DECLARATIONS[setting.name]
    kind: Any = str if str in types else list[str] if types[0] in (list, dict) else types[0]
    flag, metavar = declared.flag or (None, _METAVARS.get(kind))
    description = declared.description
    if declared.among is not None:
        description += ": " + ", ".join(declared.among)
    if setting.default is not None and setting.default is not False:
        description += f" (default: {'on' if setting.default is True else setting.default})"
    option = typer.Option(
        None,
        *([flag] if flag else []),
        help=description + ".",
        metavar=metavar,
        show_default=False,
        rich_help_panel=declared.panel,
    )
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None
    )


def with_setting_flags(
    command: Callable[..., None], names: Collection[str] = DECLARATIONS
) -> Callable[..., None]:
    """Show typer one option for each named setting in place of the command's `**flags`."""
    signature = inspect.signature(command)
    *named, _ = signature.parameters.values()
    shown = (x for x in fields(Settings) if x.name in names and DECLARATIONS[x.name].panel)
    parameters = [*named, *map(_flag, shown)]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@with_setting_flags
def run(
    file: Annotated[
        Path | None,
        typer.Argument(help="TOML file of settings, or PyCIL's JSON.", show_default=False),
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(help="Start from a preset, such as quick; see --list.", metavar="NAME"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, replacing the folder's run.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Show the settings, exemplars and time; write nothing."),
    ] = False,
    list_presets: Annotated[
        bool, typer.Option("--list", help="Show the presets and their published figures.")
    ] = False,
    **flags: object,
) -> None:
    """Learn a sequence of tasks and write results.json.

    Flags override the file, which overrides the preset. The same command resumes a broken run.

    A folder is refused and left unchanged if another process is using it, or if its results or
    checkpoint are damaged. Incomplete results are written again from the checkpoint. --overwrite
    needs room for both the old and the new checkpoint. If the system kills the main process for
    lack of memory, no error is printed.

    The last task may have fewer classes than --increment. finetune and lwf need at least two new
    classes in each task. Numbers in --class-order count from 0, but are read as names if every
    entry names a class. CIFAR and photos come at only one --image-size. --epoch-scale rounds the
    epochs, and leaves a stage at least one, except for brisk's stage on small images.

    The budget must hold one exemplar of each class after the last task. A learner without a memory
    ignores the budget, and uses the codec only for --decoded-share. --codec raw ignores --rank,
    --quality and the like. --seed does not change the class order. The built-in ResNets cannot be
    --pretrained. --freeze needs --pretrained or --from. --ratio is measured on up to 1,000 images.
    A ratio well beyond the codec's range is refused, and a warning says if no setting comes near
    it.

    With --from, --class-order, --classes and --base apply only to the new classes. If there are
    none, the network does not grow, and trains as in its last task.

    --archive compresses with sparse-tucker, at the run's fixed quality or else at 50. A later run
    refuses a stored image that comes with another label.

    A dry run marks estimates with ~. They rest on the codes of about 32 images, and assume that
    every image passes --max-error and that several processes divide the work perfectly.
    """
    if list_presets:
        print_presets(make_console())
        return
    typed = {name: value for name, value in flags.items() if value is not None}
    perform(load_settings(preset, file, typed), overwrite=overwrite, dry_run=dry_run)


# `tdmer run --list`.


def print_presets(console: Console) -> None:
    for name, values in PRESETS.items():
        console.print(name, style="bold")
        console.print(_describe(values))
        for (preset, learner), changes in LEARNER_CHANGES.items():
            if preset == name:
                console.print(f"for {learner}: {_describe(changes)}")
        table = make_table(["Learner", "Raw or no memory", "CP", "Published in"])
        for row in PUBLISHED.get(name, []):
            table.add_row(row.learner, _figures(row.raw), _figures(row.cp or ()), row.source)
        console.print(table if table.rows else "")
        for rival in PUBLISHED_RIVALS.get(name, []):
            flags = " ".join(as_flags(rival.flags))
            console.print(f"{flags}: {_figures(rival.figures)} in {rival.source}")
    console.print(
        "Figures are Avg / Last in percent, as published. Each learner has its own schedule."
    )


def _describe(values: Values) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)


def _figures(figures: tuple[float | None, ...]) -> str:
    return " / ".join(f"{figure:.2f}" for figure in figures if figure is not None)

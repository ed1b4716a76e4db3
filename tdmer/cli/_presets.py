"""`tdmer run --list`."""

from rich.console import Console

from tdmer._api import make_table
from tdmer._sweep import as_flags
from tdmer.experiment import LEARNER_CHANGES, PRESETS, PUBLISHED, PUBLISHED_RIVALS, Values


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

"""`tdmer demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tdmer._api import make_console, make_table, show_progress
from tdmer.experiment import RESULTS_FILE, ProcessGroup, Results, launch


def demo(
    out: Annotated[
        Path, typer.Option(help="Folder for the picture and the results.", metavar="DIR")
    ] = Path("tdmer-demo"),
    seed: Annotated[int, typer.Option(help="Seed of both runs.", metavar="N")] = 1,
    device: Annotated[
        str, typer.Option(help="cpu, cuda, or auto for a GPU if there is one.")
    ] = "auto",
) -> None:
    """Compare raw and CP exemplars in the same bytes. Needs no download."""
    from tdmer._report import PICTURE_FILE, plan_demo, save_picture  # loads matplotlib

    plans = plan_demo(out, seed, device)
    console = make_console()
    if any((plan.request.folder() / RESULTS_FILE).exists() for plan in plans.values()):
        console.print(f"Replacing the earlier demo in {out}", soft_wrap=True)

    results = {}
    for codec, plan in plans.items():
        watch = partial(show_progress, console, brief=True)
        results[codec] = launch(plan.request, ProcessGroup(), watch, overwrite=True)
        console.print()

    _print_comparison(console, results)
    save_picture(plans["cp"], results, out / PICTURE_FILE)
    console.print(f"Wrote {out / PICTURE_FILE}, and each run's results beside it", soft_wrap=True)


def _print_comparison(console: Console, results: dict[str, Results]) -> None:
    table = make_table(
        ["Memory", "Images", "Bytes", "Updates", "Avg", "Last", "NME Avg", "NME Last"],
        "Accuracy in percent, by softmax and by nearest mean (NME)",
    )
    for codec, run in results.items():
        end = run["tasks"][-1]
        table.add_row(
            codec,
            f"{end['raw'] + end['coded']:,}",
            f"{end['bytes']:,}",
            f"{sum(task['updates'] for task in run['tasks']):,}",
            *(f"{run[name][key]:.1f}" for name in ("softmax", "nme") for key in ("avg", "last")),
        )
    console.print(table)
    gain = results["cp"]["softmax"]["last"] - results["raw"]["softmax"]["last"]
    console.print(f"CP against raw, in the same budget: {gain:+.1f} points after the last task.")

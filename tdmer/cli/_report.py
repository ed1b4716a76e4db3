"""`tdmer report` and `tdmer demo`, which compare runs."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len
from rich.console import Console

from tdmer._api import make_console, make_table, show_progress
from tdmer.experiment import RESULTS_FILE, ProcessGroup, Results, launch, require_known

if TYPE_CHECKING:
    from tdmer._report import Table

_WIDTH_OF_A_LOG = 10_000  # so that a row in a file or a pipe is one line
_GAP = 2  # between columns


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            help="Folders to search for finished runs, or results.json files.",
            metavar="RUN_OR_DIR...",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            help="Folder for the HTML page, CSV, Markdown, LaTeX and plots.", metavar="DIR"
        ),
    ] = None,
    classifier: Annotated[
        str | None,
        typer.Option(
            help="Classifier of the plots: softmax, nme, ridge or student. Tables have them all.",
            metavar="NAME",
            show_default="softmax",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            help="Row to compare all others with: its name, or a folder of its runs.",
            metavar="ROW",
            show_default="each row's own settings with raw exemplars",
        ),
    ] = None,
    name: Annotated[
        list[str] | None,
        typer.Option(help="Rename a row in tables and plots; may be repeated.", metavar="ROW=NAME"),
    ] = None,
    average_orders: Annotated[
        bool,
        typer.Option("--average-orders", help="Average over class orders as well as over seeds."),
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace files that were edited, or are not a report's."),
    ] = False,
) -> None:
    """Compare finished runs: mean ± deviation over seeds, and the gain over a baseline.

    Runs are averaged if they differ only in the seed or, with --average-orders, the class order.
    Hidden sub-folders are not searched. Two paths count as the same data if their files have the
    same names and sizes or, where a path is missing, if their last parts are equal. Runs made with
    --from are averaged if the runs that they continue match. Data with the same name but other
    images is marked #2.

    Unfinished and unreadable runs are left out, and named in the notes. It is an error if no run
    remains. If a run's data is missing, or its codec needs a network, photos.html shows stored
    exemplars without their originals. No file holds an absolute path. In the CSV file, text that
    would start a formula gets an apostrophe.

    --baseline applies only to rows with the same data and tasks. A published figure needs the
    preset's class order and no skipped image, but allows any precision, number of processes,
    --sync-bn and --stream.

    With --average-orders, every run counts once, so an order with more seeds weighs more. Curves
    are averaged by task number, although a task holds different classes in each order. The
    confusion matrix matches classes by name, and shows only the first order if the orders learnt
    different classes.
    """
    from tdmer._report import (  # is slow
        PAGE,
        PHOTO_PAGE,
        gather,
        make_notes,
        make_tables,
        with_choices,
        write_report,
    )

    study = with_choices(gather(runs, average_orders), name or (), baseline)
    classifier = classifier or study.classifiers[0]
    require_known("classifier in these runs:", classifier, study.classifiers)
    console = make_console()
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_LOG
    console.print(study.headline, style="bold")
    tables = make_tables(study)
    for table in tables:
        _print_table(console, table)
    console.print()
    sentences = (x for table in tables for x in re.split(r"(?<=\.) ", table.caption))
    for line in (*dict.fromkeys(sentences), *make_notes(study)):
        console.print(line, soft_wrap=True)
    if study.is_split_by_order:
        hint = "Some rows differ only in the class order; --average-orders averages them."
        console.print(hint, soft_wrap=True)
    if out is not None:
        files = write_report(study, classifier, out, overwrite)
        console.print(
            f"\nThe report is in {out / PAGE}, beside its tables and plots", soft_wrap=True
        )
        if PHOTO_PAGE in files:
            line = (
                f"Images from the data are only in {out / PHOTO_PAGE}; leave it out to share none"
            )
            console.print(line, soft_wrap=True)


def _print_table(console: Console, table: "Table") -> None:
    """In several parts where the terminal is narrow, so that no figure is cut or folded."""
    rows = [table.headers, *table.rows]
    widths = [max(map(cell_len, column)) + _GAP for column in zip(*rows, strict=True)]
    room = console.width - min(widths[0], console.width // 2) - _GAP
    parts: list[list[int]] = [[]]
    for column in range(1, len(widths)):
        if parts[-1] and sum(widths[x] for x in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    console.print(f"\n{table.title}", style="bold")
    for part in parts:
        shown = make_table([table.headers[x] for x in (0, *part)])
        shown.padding, shown.show_edge = (0, 0, 0, 1), False
        for figures in shown.columns[1:]:
            figures.no_wrap = True
        for row in table.rows:
            shown.add_row(*(row[x] for x in (0, *part)))
        console.print(shown)


def demo(
    out: Annotated[
        Path, typer.Option(help="Folder for the picture and the results.", metavar="DIR")
    ] = Path("tdmer-demo"),
    seed: Annotated[int, typer.Option(help="Seed of both runs.", metavar="N")] = 1,
    device: Annotated[
        str, typer.Option(help="cpu, cuda, or auto for a GPU if there is one.")
    ] = "auto",
) -> None:
    """Compare raw and CP exemplars in the same bytes. Needs no download.

    Both runs have the same initial weights and number of updates. The demo is not a benchmark. Its
    budget was chosen from four candidates on these same photos, and its runs are so short that
    another processor or number of threads gives other figures. A new demo replaces an earlier one,
    but never a run on another data set.
    """
    from tdmer._report import PICTURE_FILE, plan_demo, save_picture  # loads matplotlib

    plans = plan_demo(out, seed, device)
    console = make_console()
    if any((plan.settings.folder() / RESULTS_FILE).exists() for plan in plans.values()):
        console.print(f"Replacing the earlier demo in {out}", soft_wrap=True)

    results = {}
    for codec, plan in plans.items():
        watch = partial(show_progress, console, brief=True)
        results[codec] = launch(plan.settings, ProcessGroup(), watch, overwrite=True)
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

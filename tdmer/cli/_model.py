"""`tdmer predict`, `evaluate` and `export`: the commands that use a trained model."""

import csv
import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress
from torch import Tensor

from tdmer import _api
from tdmer._api import make_console
from tdmer.cli._failures import one_line
from tdmer.cli._run import with_setting_flags
from tdmer.data import GROUP, DataError, find_images
from tdmer.experiment import Model, SettingsError, load_model, load_plugins, user_path
from tdmer.tools import for_spreadsheet, printable

_SHOWN_CLASSES = 3
_COLUMNS = ("file", "class", "score", "runner_up", "runner_up_score", "familiarity", "error")
_Classifier = Annotated[
    str | None,
    typer.Option(
        help="One that the run scored, such as softmax, nme or ridge.",
        show_default="the learner's own",
    ),
]
_Plugins = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Python file that registers the run's learner or codec."),
]


def predict(
    run: Annotated[Path, typer.Argument(help="Folder of a finished run.", show_default=False)],
    images: Annotated[
        list[str], typer.Argument(help="Image files, or folders of them.", show_default=False)
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print {file: {class name: score}}.")
    ] = False,
    table: Annotated[
        Path | None,
        typer.Option("--csv", metavar="FILE", help="Write a row for each image to this table."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Classes to give for each image; 3, or all with --json."
        ),
    ] = None,
    classifier: _Classifier = None,
    reject: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help='Answer "none of these" for what looks less familiar than this share of the '
            "test images, such as 0.05.",
        ),
    ] = 0.0,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, or auto.")] = "auto",
    plugin: _Plugins = None,
) -> None:
    """Name the classes of images with a finished run's network.

    An unreadable image is reported, and the others are still scored.

    In the --csv table, a rejected image has no class, and text that would start a formula gets an
    apostrophe. With few test images, the threshold of --reject is imprecise. A run from tdmer learn
    has only the classifier softmax.
    """
    if table is not None and (as_json or top):
        raise SettingsError("--csv has fixed columns; drop --json and --top")
    if table is not None and table.suffix.lower() != ".csv":  # it might be a photo, by a slip
        raise SettingsError(f"the file after --csv must end in .csv, unlike {table}")
    files = list(dict.fromkeys(_expand(images)))
    load_plugins(plugin)
    model = load_model(run, classifier=classifier, device=device)
    if table is not None:
        raise typer.Exit(2 * _write_table(model, files, reject, user_path(table)))
    read, rows = [], []
    for names, pixels, faults in _batches(model, files):
        read += [name for name in names if name not in faults]
        rows += model.predict(pixels, reject=reject)
    count = top or (None if as_json else _SHOWN_CLASSES)
    scores = {file: dict(islice(row.items(), count)) for file, row in zip(read, rows, strict=True)}
    if as_json:
        print(json.dumps(scores, indent=1))
    else:
        for file, row in scores.items():
            best = ", ".join(f"{_plain(name)} {score:.1%}" for name, score in row.items())
            print(f"{_plain(file)}: {best or 'none of these'}")
    if len(read) < len(files):
        raise typer.Exit(2)


def _expand(typed: Sequence[str]) -> Iterator[str]:
    for text in typed:
        path = os.path.expanduser(text)  # noqa: PTH111  # Path's raise on odd names
        found = list(find_images(Path(path))) if os.path.isdir(path) else []  # noqa: PTH112
        yield from [f"{text.rstrip('/')}/{name}" for name in found] or [text]


def _batches(
    model: Model, files: Sequence[str]
) -> Iterator[tuple[Sequence[str], Tensor, dict[str, str]]]:
    """Some files at a time, the pixels of those that can be read, and the others' faults."""
    for start in range(0, len(files), GROUP):
        names, faults = files[start : start + GROUP], {}
        pixels = [torch.empty(0, *model.image_shape, dtype=torch.uint8)]
        for name in names:
            try:
                pixels.append(model.pixels(name)[None])
            except DataError as error:
                faults[name] = one_line(error)
                print("error:", faults[name], file=sys.stderr)
        yield names, torch.cat(pixels), faults


def _write_table(model: Model, files: Sequence[str], reject: float, path: Path) -> bool:
    """A row for each file, which is written at once. Returns whether any was unreadable."""
    if reject:
        model.predict([], reject=reject)  # refuses a run that cannot tell familiarity
    has_faults, console = False, make_console()
    bar = Progress(console=console, transient=True, disable=not console.is_interactive)
    with path.open("w", encoding="utf-8-sig", newline="") as file, bar:
        writer, task = csv.DictWriter(file, _COLUMNS), bar.add_task("predicting", total=len(files))
        writer.writeheader()
        for names, pixels, faults in _batches(model, files):
            scores, familiarity = model.assess(pixels)
            shares = [None] * len(scores) if familiarity is None else familiarity.tolist()
            cells = (_cells(model, *row, reject) for row in zip(scores, shares, strict=True))
            for name in names:
                row = {"error": for_spreadsheet(faults[name])} if name in faults else next(cells)
                writer.writerow({"file": for_spreadsheet(name)} | row)
            file.flush()
            bar.advance(task, len(names))
            has_faults |= bool(faults)
    print(f"Wrote {len(files):,} rows to {_plain(str(path))}")
    return has_faults


def _cells(
    model: Model, scores: Tensor, familiarity: float | None, reject: float
) -> dict[str, str]:
    cells = {} if familiarity is None else {"familiarity": f"{familiarity:.4f}"}
    if (familiarity or 0) >= reject:
        best, names = scores.argsort(descending=True, stable=True).tolist(), model.class_names
        for columns, label in zip((_COLUMNS[1:3], _COLUMNS[3:5]), best, strict=False):
            values = for_spreadsheet(names[label]), f"{scores[label]:.4f}"
            cells |= zip(columns, values, strict=True)
    return cells


def _plain(text: str) -> str:
    """A name must not move the terminal's cursor or start a line."""
    return text if text.isprintable() else repr(text)


def evaluate(
    run: Annotated[Path, typer.Argument(help="Folder of a finished run.", show_default=False)],
    data: Annotated[Path, typer.Argument(help="Folder of labelled photos.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Write a run whose scores and --reject are calibrated on these photos."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run in --out.")] = False,
    classifier: _Classifier = None,
    plugin: _Plugins = None,
    **flags: Any,
) -> None:
    """Score a finished run on labelled photos, without learning them.

    Photos that the run has stored are left out, and classes that it lacks are counted apart.
    """
    load_plugins(plugin)
    evaluation = _api.evaluate(
        run, data, classifier=classifier, out=out, overwrite=overwrite, quiet=as_json, **flags
    )
    if as_json:
        print(json.dumps(evaluation, indent=1))


with_setting_flags(evaluate, _api.EVALUATE_SETTINGS)


def export(
    run: Annotated[Path, typer.Argument(help="Folder of a finished run.", show_default=False)],
    file: Annotated[
        Path, typer.Argument(help="File to write, ending in .pt2 or .onnx.", show_default=False)
    ],
    classifier: _Classifier = None,
    plugin: _Plugins = None,
    fixed_size: Annotated[
        bool,
        typer.Option("--fixed-size", help="Take only pixels that are resized already, for OpenCV."),
    ] = False,
    familiarity: Annotated[
        bool,
        typer.Option(
            "--familiarity",
            help="Give the familiarity as a second output, as ONNX for any size always does.",
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
) -> None:
    """Write a finished run's classifier to a file that runs without tdmer.

    The file rejects no image; to reject some, compare the familiarity with a threshold.
    """
    if file.expanduser().exists() and not overwrite:
        raise SettingsError(f"{file} already exists; pass --overwrite, or choose another name")
    load_plugins(plugin)
    model = load_model(run, classifier=classifier)
    outputs = model.export(file, fixed_size=fixed_size, familiarity=familiarity)
    channels, *sides = model.image_shape
    shape = ", ".join(map(str, ["N", channels, *(sides if fixed_size else "HW")]))
    sizes = {"scores": f"(N, {len(model.class_names)})", "familiarity": "(N,)"}
    print(
        printable(f"Wrote {file}."),
        f"It takes uint8 pixels ({shape}){'' if fixed_size else ' of any size'}",
        f"and gives {' and '.join(f'{name} {sizes[name]}' for name in outputs)}.",
    )

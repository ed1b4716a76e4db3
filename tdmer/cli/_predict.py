"""`tdmer predict`."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from tdmer.cli._failures import one_line
from tdmer.data import DataError, decode, find_images, typed_source
from tdmer.experiment import load_model, load_plugins

_SHOWN_CLASSES = 3


def predict(
    run: Annotated[Path, typer.Argument(help="Folder of a finished run.", show_default=False)],
    images: Annotated[
        list[str], typer.Argument(help="Image files, or folders of them.", show_default=False)
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print {file: {class name: score}}.")
    ] = False,
    top: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Classes to give for each image; 3, or all with --json."
        ),
    ] = None,
    classifier: Annotated[
        str, typer.Option(help="softmax, or another that the run scored, such as nme or ridge.")
    ] = "softmax",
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
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Python file that registers the run's learner or codec."),
    ] = None,
) -> None:
    """Name the classes of images with a finished run's network.

    An unreadable image is reported, and the others are still scored.
    """
    files = list(dict.fromkeys(_expand(images)))
    load_plugins(plugin)
    model = load_model(run, classifier=classifier, device=device)
    read: list[str] = []
    rows = model.predict(_readable(files, read), reject=reject)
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


def _readable(files: Sequence[str], read: list[str]) -> Iterator[Image.Image]:
    """Notes in `read` each file that it yields."""
    for file in files:
        try:
            image = decode(typed_source(file))
        except DataError as error:
            print("error:", one_line(error), file=sys.stderr)
            continue
        read.append(file)
        yield image


def _plain(text: str) -> str:
    """A name must not move the terminal's cursor or start a line."""
    return text if text.isprintable() else repr(text)

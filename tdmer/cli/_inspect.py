"""`tdmer inspect`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from tdmer import _photos
from tdmer._api import make_console, make_table, print_summary
from tdmer.experiment import (
    CHECKPOINT_FILE,
    RESULTS_FILE,
    UnusableResults,
    find_class_order,
    read_results_file,
    user_path,
)
from tdmer.memory import ReplayMemory
from tdmer.tools import (
    DEFAULT_IMAGES,
    MOST_IMAGES,
    Contents,
    Tile,
    ToolError,
    check_output,
    describe_codec,
    draw_sheet,
    draw_tiles,
    output_named_after,
    printable,
    read_contents,
)


def inspect(
    file: Annotated[Path, typer.Argument(help="A run's folder, saved codes or a saved memory.")],
    out: Annotated[
        Path | None, typer.Option(help="The contact sheet; NAME-sheet.png.", metavar="FILE")
    ] = None,
    images: Annotated[
        int, typer.Option(help="Most images on the sheet.", metavar="N", min=0, max=MOST_IMAGES)
    ] = DEFAULT_IMAGES,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the sheet if it exists.")
    ] = False,
    suspects: Annotated[
        int | None,
        typer.Option(
            help="List and draw the photos whose labels look most wrong.", metavar="N", min=1
        ),
    ] = None,
    extract: Annotated[
        Path | None,
        typer.Option(
            help="Write the run's photos, with a folder for each class.", metavar="FOLDER"
        ),
    ] = None,
) -> None:
    """Describe a run or a file that tdmer wrote, and draw some of its images.

    The sheet samples the classes evenly. Raw exemplars have blue frames, and coded ones orange. A
    caption ends with the image's position. Feature maps get no sheet. An existing sheet is kept
    unless you give --overwrite. An image with two channels shows its first in grey, and one with
    more than three shows the first three as RGB.
    """
    file, console = user_path(file), make_console()
    if file.name == RESULTS_FILE and file.is_file():
        file = file.parent
    if extract is not None:
        _extract(console, file, user_path(extract))
        if suspects is None:
            return
    sheet = out or output_named_after(file, "-suspects.png" if suspects else "-sheet.png")
    sheet = sheet.expanduser()
    keep = out is None and sheet.exists() and not overwrite  # a second look is no mistake
    if images and not keep:
        check_output(sheet, file, overwrite, (".png",))
    kept = f"Kept the existing {sheet}; pass --overwrite to draw it anew"
    if suspects is not None:
        _show_suspects(console, file, suspects, sheet, images * (not keep))
        if images:
            console.print(printable(kept if keep else f"Wrote {sheet}"), soft_wrap=True)
        return
    if file.is_dir():
        _print_run(console, file)
        file /= CHECKPOINT_FILE
        if not file.exists():
            console.print(f"There is no {CHECKPOINT_FILE}, so there is no memory to describe")
            return
    contents = read_contents(file, _names_by_label)
    _print_facts(console, _facts(contents))
    _print_classes(console, contents)
    if not images:
        return
    if not contents.store:
        outcome = "There are no images to draw"
    elif contents.store.codec.stores_maps:
        outcome = "These are feature maps, so there are no images to draw"
    elif keep:
        outcome = kept
    else:
        outcome = f"Wrote {sheet}, with {draw_sheet(contents, images, sheet)} of the images"
    console.print(printable(outcome), soft_wrap=True)


def _extract(console: Console, run: Path, folder: Path) -> None:
    count, renamed = _photos.extract(run, folder)
    lines = [f"The class {name!r} is in the folder {home}" for name, home in renamed.items()]
    for line in (*lines, f"Wrote {count:,} photos to {folder}"):
        console.print(printable(line), soft_wrap=True)


def _show_suspects(console: Console, run: Path, count: int, sheet: Path, drawn: int) -> None:
    album, ranked = _photos.find_suspects(run)
    names = _photos.shown_names(album)
    tiles: list[Tile] = []
    for photo, likelier, lead in ranked[:count]:
        verdict = "looks like" if lead > 0 else "probably right; next best is"
        line = f"{names[photo]}: labelled {photo.name}, {verdict} {likelier} ({lead:+.2f})"
        console.print(printable(line), soft_wrap=True)
        if len(tiles) < drawn:
            lines = (Path(photo.file).name, photo.name, f"or {likelier}?")
            tiles.append(Tile(album.pixels(photo), lines))
    if tiles:
        draw_tiles(run.name, "The likeliest wrong label comes first", tiles, sheet)


def _print_run(console: Console, folder: Path) -> None:
    """What a folder tells besides its checkpoint: whether the run has finished, and how well."""
    if not any((folder / name).exists() for name in (RESULTS_FILE, CHECKPOINT_FILE)):
        raise ToolError(
            f"cannot read {folder}: it has neither {RESULTS_FILE} nor {CHECKPOINT_FILE}; "
            "give the folder of one run, or a file that tdmer saved"
        )
    results = None
    try:
        results = read_results_file(folder / RESULTS_FILE)
        config, tasks = results["config"], results["tasks"]
        state = (
            f"finished: {config['learner']} on {config['dataset']}, "
            f"classes: {tasks[-1]['classes']:,}, tasks: {len(tasks):,}"
        )
    except FileNotFoundError:
        state = "not finished; repeat its command to resume it"
    except UnusableResults as fault:
        state = f"{RESULTS_FILE} {fault}"
    _print_facts(console, [("Folder", str(folder)), ("State", state)])
    if results is not None:
        print_summary(console, results)


def _print_facts(console: Console, facts: Iterable[tuple[str, str]]) -> None:
    for name, value in facts:
        console.print(f"{name:<16}{printable(value)}", soft_wrap=True)


def _names_by_label(run: dict[str, Any]) -> list[str]:
    """The earliest checkpoints have no lineage, but none of those comes from `--from`."""
    if "lineage" in run:
        return run["lineage"]["class_names"]
    names = run["inventory"]["class_names"]
    return [names[number] for number in find_class_order(run["config"]["class_order"], names)]


def _facts(contents: Contents) -> Iterator[tuple[str, str]]:
    yield "File", f"{contents.path}, {contents.path.stat().st_size:,} bytes"
    yield "Kind", contents.kind
    yield "Format", str(contents.format)
    if (run := contents.run) is not None:
        learner, dataset = run["config"]["learner"], run["config"]["dataset"]
        yield "Run", f"{learner} on {dataset}, finished tasks: {len(run['finished'])}"
    if (store := contents.store) is None:
        yield "Memory", "none"
        return
    yield "Codec", describe_codec(store.codec)
    if store.image_shape is not None:
        yield "Image shape", "×".join(map(str, store.image_shape))
    raw = sum(len(row.raw) for row in contents.classes)
    kinds = f": {raw:,} raw + {len(store) - raw:,} coded" * isinstance(store, ReplayMemory)
    yield "Images", f"{len(store):,}{kinds}"
    yield "Classes", f"{len(contents.classes):,}" if _has_labels(contents) else "no labels"
    yield "Bytes", f"{store.nbytes:,}"
    if len(store) and store.image_shape is not None:
        yield "Bytes an image", f"{store.nbytes / len(store):,.1f}"
        yield (
            "Ratio",
            f"{len(store) * store.codec.raw_exemplar_bytes(store.image_shape) / store.nbytes:.2f}",
        )
    if isinstance(store, ReplayMemory):
        share = "" if store.bytes_per_class is None else f" ({store.bytes_per_class:,} a class)"
        used = f", {store.nbytes / store.budget_bytes:.1%} used" if store.budget_bytes else ""
        yield "Budget", f"{store.budget_bytes:,} bytes{share}{used}"
        yield "Raw fraction", f"{store.raw_fraction:g}"
        yield "Max error", "no limit" if store.max_error is None else f"{store.max_error:g}"


def _has_labels(contents: Contents) -> bool:
    return all(row.label is not None for row in contents.classes)


def _print_classes(console: Console, contents: Contents) -> None:
    if not contents.classes or not _has_labels(contents):
        return
    names, is_memory = contents.class_names, isinstance(contents.store, ReplayMemory)
    counted = ["Raw", "Coded"] if is_memory else ["Images"]
    table = make_table([*["Class"] * (names is not None), "Label", *counted, "Bytes", "An image"])
    for label, raw, coded, nbytes in contents.classes:
        counts = [len(raw), len(coded)] if is_memory else [len(coded)]
        table.add_row(
            *([] if names is None or label is None else [printable(names[label])]),
            str(label),
            *(f"{count:,}" for count in (*counts, nbytes)),
            f"{nbytes / sum(counts):,.1f}" if sum(counts) else "",
        )
    console.print(table)

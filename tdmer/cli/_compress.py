"""`tdmer compress`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf, prod
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from tdmer._api import describe_remainder, make_console, make_table
from tdmer.codecs import Codes, image_codecs
from tdmer.data import DataOptions
from tdmer.experiment import default_workers, find_device, parse_options, require_known
from tdmer.ops import backend_name
from tdmer.tools import (
    COMMON_PSNRS,
    LAYOUTS,
    SECONDS_A_CODEC,
    SPEED_PSNR,
    SPLITS,
    Comparison,
    ImageSet,
    Point,
    ToolError,
    bytes_at_psnr,
    check_output,
    codec_from_flags,
    compare_codecs,
    compress_set,
    default_sample_size,
    describe_codec,
    fit_codec,
    nearest_point,
    open_image_set,
    output_named_after,
    plot_curves,
    printable,
)

DEFAULT_CODEC = "sparse-tucker"
_DEFAULT_WORKERS = default_workers()


def _flag(panel: str, description: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=description + ".", rich_help_panel=panel, **options)


def compress(
    path: Annotated[Path, typer.Argument(help="An image, a folder of images or a data set.")],
    dataset: Annotated[
        str | None, _flag("Data", "Layout, where it is not evident: " + ", ".join(LAYOUTS))
    ] = None,
    split: Annotated[
        str | None, _flag("Data", "train (the default), val or test, if the data has splits")
    ] = None,
    labels: Annotated[
        Path | None, _flag("Data", "Table that gives each image file's label", metavar="FILE")
    ] = None,
    label_column: Annotated[
        str | None, _flag("Data", "Name or number of the labels' column", metavar="NAME")
    ] = None,
    label_from_name: Annotated[
        bool, _flag("Data", "Take each label from the file's name", "--label-from-name")
    ] = False,
    class_depth: Annotated[
        int | None,
        _flag(
            "Data", "Level of nested folders that names the classes", metavar="N", min=1, max=100
        ),
    ] = None,
    image_size: Annotated[
        int | None, _flag("Data", "Side of an image in pixels; by the data", metavar="N")
    ] = None,
    skip_damaged: Annotated[
        bool, _flag("Data", "Leave out damaged images instead of stopping", "--skip-damaged")
    ] = False,
    codec: Annotated[
        str | None, _flag("Codec", ", ".join(image_codecs()), show_default=DEFAULT_CODEC)
    ] = None,
    quality: Annotated[
        float | None, _flag("Codec", "Quality, for a codec that has one", metavar="X")
    ] = None,
    rank: Annotated[
        int | None, _flag("Codec", "Rank, for a codec that has one", metavar="N")
    ] = None,
    side: Annotated[
        int | None, _flag("Codec", "Stored side, for a codec that downsamples", metavar="N")
    ] = None,
    ratio: Annotated[
        float | None,
        _flag("Codec", "Choose the quality, rank or side for this compression ratio", metavar="X"),
    ] = None,
    option: Annotated[
        list[str] | None,
        _flag("Codec", "Any other parameter of the codec; may be repeated", metavar="NAME=VALUE"),
    ] = None,
    compare: Annotated[
        bool, _flag("Comparing", "Measure and plot every codec instead of storing", "--compare")
    ] = False,
    images: Annotated[
        int | None, _flag("Comparing", "Images to measure; by their size", metavar="N", min=1)
    ] = None,
    out: Annotated[
        Path | None,
        _flag("Run", "NAME.tdmer, or with --compare NAME-codecs.png or a .pdf", metavar="FILE"),
    ] = None,
    overwrite: Annotated[
        bool, _flag("Run", "Replace the file if it exists", "--overwrite")
    ] = False,
    device: Annotated[
        str, _flag("Run", "cpu, cuda, cuda:1, or auto for a GPU if there is one")
    ] = "auto",
    workers: Annotated[
        int, _flag("Run", "Processes that read image files", metavar="N", min=0, max=1024)
    ] = _DEFAULT_WORKERS,
) -> None:
    """Compress images into a .tdmer file, or compare the codecs on them.

    Images are stored as square RGB centre crops, in the order of their classes and file names.
    Names sort by code point, so 10.png comes before 9.png. CIFAR, Parquet files and Tiny-ImageNet's
    validation images keep their own order. Above size 64, the short side is first resized to
    256/224 of the size, so even an image of the right size loses its borders.

    Give --dataset for ImageNet, or if a folder fits two layouts. The codecs float-cp, patches and
    cim-learnt cannot be used here.

    Data without splits is stored whole. If the data lacks the test split that --split names, the
    one that a run would test on is stored. --dataset images takes every image at any depth, without
    labels. --ratio is measured on up to 1,000 images. The mean PSNR scores an exactly restored
    image as if one value were off by one.

    --compare measures up to eight settings of each codec, and interpolates between them. A codec
    that would need over 25 seconds is measured at fewer settings, unless you give --images. The
    speed is the best of three calls that decode the whole sample, so on a GPU a small sample
    understates it. A small sample can rank the codecs, but predicts the size of a whole data set
    poorly.
    """
    dials = {"quality": quality, "rank": rank, "side": side}
    for kind, name, known in (
        ("dataset", dataset, LAYOUTS),
        ("split", split, SPLITS),
        ("codec", codec if compare else codec or DEFAULT_CODEC, image_codecs()),
    ):
        if name is not None:
            require_known(kind, name, known)
    target, console = find_device(device), make_console()
    path = path.expanduser()
    out = (out or output_named_after(path, "-codecs.png" if compare else ".tdmer")).expanduser()
    options = DataOptions(
        path,
        image_size,
        skip_damaged=skip_damaged,
        workers=workers,
        labels=labels and labels.expanduser(),
        label_column=label_column,
        label_from_name=label_from_name,
        class_depth=class_depth,
    )
    open_images = partial(open_image_set, options, dataset, split)

    if compare:
        for flag, value in {
            "codec": codec,
            "ratio": ratio,
            "option": option or None,
            **dials,
        }.items():
            if value is not None:
                raise ToolError(f"--compare tries every codec and setting; leave out --{flag}")
        check_output(out, path, overwrite, (".png", ".pdf"))
        _compare(console, path, open_images(), images, skip_damaged, target, out)
        return

    if images is not None:
        raise ToolError("--images is the size of the sample for --compare; give both or neither")
    typed = {flag: value for flag, value in dials.items() if value is not None}
    chosen = codec_from_flags(codec or DEFAULT_CODEC, typed, ratio, parse_options(option or []))
    check_output(out, path, overwrite)
    found = open_images()
    chosen = fit_codec(chosen, found, ratio, target)
    with console.status("Checking the images"):
        found, complaints = found.without_damaged(skip_damaged)
    _print_source(console, path, found, complaints)
    console.print(f"Codec: {describe_codec(chosen)}, on {target} ({backend_name(target)})")
    with _progress(console, "Encoding", len(found)) as advance:
        codes, psnr = compress_set(found, chosen, target, advance)
    check_output(out, path, overwrite)  # again, since encoding can take hours
    codes.save(out)
    _print_result(console, codes, psnr, out)


def _compare(
    console: Console,
    path: Path,
    found: ImageSet,
    count: int | None,
    skip_damaged: bool,
    device: torch.device,
    out: Path,
) -> None:
    sample, complaints = found.sample(count or default_sample_size(found.shape), skip_damaged)
    _print_source(console, path, found, complaints)
    place = f"{device} ({backend_name(device)}), threads: {torch.get_num_threads()}"
    console.print(f"Measuring every codec on the same {len(sample):,} of them, on {place}")
    with _progress(console, "Measuring", len(image_codecs())) as advance:
        comparison = compare_codecs(sample.to(device), inf if count else SECONDS_A_CODEC, advance)
    print_comparison(console, comparison, prod(found.shape))
    shape = "×".join(map(str, found.shape))
    title = f"{path.resolve().name}: {len(sample):,} images of {shape}, on {place}"
    plot_curves(comparison.curves, title, out)
    console.print(printable(f"Wrote {out}"), soft_wrap=True)


@contextmanager
def _progress(console: Console, what: str, total: int) -> Iterator[Callable[[int], None]]:
    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))


def _print_source(console: Console, path: Path, found: ImageSet, complaints: Sequence[str]) -> None:
    side, split = found.shape[-1], f", {found.split} split only" if found.split else ""
    classes = "no labels" if found.class_names is None else f"classes: {len(found.class_names):,}"
    lines = [f"{path}: read as {found.layout}{split}; images: {len(found):,}, {classes}"]
    if found.found is not None:
        lines += [f"Found {found.found.layout}", *describe_remainder(found.found)]
    lines += [f"Skipping: {complaint}" for complaint in complaints]
    view = "" if found.short_side is None else f", the centre at a short side of {found.short_side}"
    lines.append(f"Size: {side}×{side} RGB{view}")
    console.print("\n".join(map(printable, lines)), soft_wrap=True)


def _print_result(console: Console, codes: Codes, psnr: float | None, out: Path) -> None:
    each = codes.nbytes / len(codes)
    order = "that of the data set's rows"
    if (names := codes.file_names) is not None:
        order = f"that of the file_names in the file, from {names[0]} to {names[-1]}"
    lines = [
        f"{len(codes):,} images in {codes.nbytes:,} bytes: {each:,.1f} an image, "
        f"ratio {prod(codes.image_shape) / each:.2f}, "
        + ("exact" if psnr is None else f"mean PSNR {psnr:.2f} dB"),
        f"Order: {order}",
        f"Wrote {out}: {out.stat().st_size:,} bytes with the header, labels and names",
    ]
    console.print("\n".join(map(printable, lines)), soft_wrap=True)


def print_comparison(console: Console, comparison: Comparison, raw_bytes: int) -> None:
    points = make_table(["Codec", "Setting", "Bytes", "Ratio", "PSNR, dB", "Decoded/s"])
    summary = make_table(
        ["Codec", *(f"{psnr:g} dB" for psnr in COMMON_PSNRS), "Decoded/s"],
        "Bytes an image, interpolated",
    )
    for name, curve in comparison.curves.items():
        for point in curve:
            points.add_row(
                name,
                point.setting,
                f"{point.nbytes:,.0f}",
                f"{raw_bytes / point.nbytes:.2f}",
                "exact" if point.psnr is None else f"{point.psnr:.2f}",
                f"{point.speed:,.0f}",
            )
        points.add_section()
        sizes = (_bytes_cell(curve, psnr) for psnr in COMMON_PSNRS)
        summary.add_row(name, *sizes, f"{nearest_point(curve, SPEED_PSNR).speed:,.0f}")
    console.print(points)
    console.print(summary)
    console.print(
        "≤: the smallest size measured that does better. -: no setting measured does.\n"
        f"Decoded/s: images a second, at the setting nearest {SPEED_PSNR:g} dB."
    )
    for name, curve in comparison.curves.items():
        if curve[0].codec.wants_boxes:
            console.print(f"{name} keeps the centre here; in a run, the network chooses its box.")
    for name, reason in comparison.skipped.items():
        console.print(f"Skipped {name}: {reason}", soft_wrap=True)


def _bytes_cell(curve: list[Point], psnr: float) -> str:
    if (nbytes := bytes_at_psnr(curve, psnr)) is not None:
        return f"{nbytes:,.0f}"
    better = [point.nbytes for point in curve if point.psnr is None or point.psnr > psnr]
    return f"≤ {min(better):,.0f}" if better else "-"

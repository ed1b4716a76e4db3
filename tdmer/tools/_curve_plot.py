"""The picture of a comparison of codecs."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from tdmer.codecs import CODECS
from tdmer.tools._curves import COMMON_PSNRS, USEFUL_PSNRS, Point, nearest_point
from tdmer.tools._output import printable, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SPEED_PSNR = COMMON_PSNRS[1]
_COLOURS = (
    *("#6b7280", "#d9480f", "#111111", "#1f77b4", "#2ca02c", "#9467bd"),
    *("#e0a800", "#17becf", "#8c564b", "#e377c2", "#8a9a1b", "#b2182b"),
)
_MARKERS = "osD^vP<>Xh*"
_LINES = ("-", "--")  # dashes lie on top, so that neighbours with one curve both show
_MARGIN_DB = 4

Curves = Mapping[str, Sequence[Point]]
Styles = Mapping[str, tuple[str, str, str]]


def plot_curves(curves: Curves, title: str, path: Path) -> None:
    """Quality against bytes beside the speeds of decoding, as PNG or PDF by the suffix."""
    from matplotlib.figure import Figure  # slow to import

    # A codec keeps its look whichever others are there.
    looks = zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_LINES))
    styles = dict(zip(CODECS, looks, strict=False))
    figure = Figure(figsize=(13, 7.5), dpi=120, layout="constrained")
    figure.suptitle(printable(title), weight="bold", parse_math=False)
    quality, speed = figure.subplots(1, 2, width_ratios=(5, 2))
    _draw_quality(quality, curves, styles)
    _draw_speeds(speed, curves, styles)
    for axes in (quality, speed):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, handlelength=3)
    save_figure(figure, path)


def _draw_quality(axes: "Axes", curves: Curves, styles: Styles) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    for name, curve in curves.items():
        colour, marker, line = styles[name]
        if lossy := [(point.nbytes, point.psnr) for point in curve if point.psnr is not None]:
            sizes, psnrs = zip(*lossy, strict=True)
            layer = 2 + _LINES.index(line)
            axes.plot(
                sizes,
                psnrs,
                marker + line,
                color=colour,
                fillstyle="none",
                label=name,
                zorder=layer,
            )
        else:
            axes.axvline(curve[0].nbytes, color=colour, linestyle=":", label=f"{name} (exact)")
    axes.set(xscale="log", xlabel="Bytes an image", ylabel="Mean PSNR (dB)")
    axes.set_title("Quality against size: up and left is better")
    bottom, top = axes.get_ylim()
    if bottom < USEFUL_PSNRS[1]:  # nearly exact settings would squeeze the others together
        axes.set_ylim(bottom, min(top, USEFUL_PSNRS[1] + _MARGIN_DB))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _draw_speeds(axes: "Axes", curves: Curves, styles: Styles) -> None:
    speeds = {name: nearest_point(curve, SPEED_PSNR).speed for name, curve in curves.items()}
    names = sorted(speeds, key=speeds.__getitem__)
    bars = axes.barh(
        names, [speeds[name] for name in names], 0.6, color=[styles[name][0] for name in names]
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xscale="log", xlabel="Images a second")
    axes.set_xlim(min(speeds.values()) / 3, max(speeds.values()) * 10)
    axes.set_title(f"Decoding, nearest {SPEED_PSNR:g} dB")
    axes.grid(axis="x", alpha=0.3)

"""What the plots share: their style, their panels and their files."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

GREY = "#6b7280"
MARKERS = "osD^vP<>Xh"
# Okabe and Ito's colours, which stay distinct for the colour-blind, and then two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#111111", "#8c564b")
_CODEC_COLOURS = {"raw": GREY, "auto": COLOURS[0], "cp": COLOURS[1]}
_DPI = 200
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 11,
    "axes.titlesize": 10.5,
    "axes.titlecolor": "#4b5563",
    "axes.titlelocation": "left",
    "axes.edgecolor": "#9ca3af",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "xtick.color": "#9ca3af",
    "ytick.color": "#9ca3af",
    "xtick.labelcolor": "#374151",
    "ytick.labelcolor": "#374151",
    "legend.frameon": False,
    "legend.fontsize": 10,
}


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    caption: str
    png: bytes
    pdf: bytes
    is_wide: bool


@contextmanager
def report_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter of a name
        yield


def finish(figure: Figure, name: str, caption: str, dpi: int = _DPI) -> Plot:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi)
    figure.set_layout_engine("none")  # the layout is done, and is most of the work
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(name, caption, png.getvalue(), pdf.getvalue(), bool(figure.get_figwidth() > 9))


def panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """In two columns, or more where those would be very long."""
    columns = 1 if count == 1 else max(2, math.isqrt(count // 2))
    rows = math.ceil(count / columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)  # type: ignore[union-attr,call-arg]
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def looks(codecs: Sequence[str | None]) -> list[dict[str, Any]]:
    """A colour and a marker for each line. The first raw, CP and auto always get the same."""
    fixed = {codecs.index(x): colour for x, colour in _CODEC_COLOURS.items() if x in codecs}
    spare = cycle(x for x in COLOURS if x not in fixed.values())
    return [
        {"color": fixed.get(n) or next(spare), "marker": MARKERS[n % len(MARKERS)]}
        for n in range(len(codecs))
    ]


def wrapped(text: str, width: int) -> str:
    """Broken after commas and colons where possible, and cut after three lines."""
    glued = re.sub("(?<![,:]) ", "\N{NO-BREAK SPACE}", text)
    lines = textwrap.fill(glued, width, max_lines=3, placeholder=" …", break_on_hyphens=False)
    return lines.replace("\N{NO-BREAK SPACE}", " ")


def legend_below(axes: Axes, lines: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """At a distance in points: one in shares of the axes would keep the layout from settling."""
    below = axes.transAxes + ScaledTranslation(0, -0.5, axes.figure.dpi_scale_trans)
    columns = max(1, min(3, 60 // (max(map(len, labels)) + 6)))
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}
    axes.legend(lines, labels, ncols=columns, fontsize=9, **place, **options)

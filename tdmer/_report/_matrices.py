"""A group's task matrix and confusion matrix, over all its seeds."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.ticker import MaxNLocator

from tdmer._report._drawing import Plot, finish, panels, wrapped
from tdmer._report._groups import Group
from tdmer._report._text import plain, shorten

_MOST_WRITTEN = 12  # tasks whose accuracies fit in their cells
_MOST_NAMED = 40  # classes whose names fit on an axis
_MOST_CELLS = 100  # on a side; smaller ones cannot be seen
_MOST_BORDERS = 26
_LONGEST_NAME = 18
_MOST_MISTAKES = 5


def plot_matrices(group: Group, number: int, classifier: str) -> list[Plot]:
    plots = []
    matrices = [x.matrix for x in group.scores(classifier).values() if x.matrix is not None]
    if matrices:
        mean = np.ma.masked_invalid(np.stack(matrices)).mean(axis=0).filled(np.nan)
        figure, (axes,) = panels(1, 5.4, 4.9)
        _draw_tasks(axes, mean)
        axes.set_title(wrapped(f"{group.label} ({plain(classifier)})", 52))
        caption = "Accuracy on each task's classes after each task. A blank has no test images."
        plots.append(finish(figure, f"tasks-{number}", caption, dpi=130))
    if (shares := _confusion(group, classifier)) is not None:
        figure, (axes,) = panels(1, 6.4, 5.8)
        _draw_confusion(axes, shares, group)
        axes.set_title(wrapped(f"{group.label} ({plain(classifier)})", 52))
        caption = "Where each class's test images went after the last task. Lines part the tasks."
        caption += " A grey row has none." * bool(np.isnan(shares).any())
        plots.append(finish(figure, f"confusion-{number}", caption, dpi=130))
    return plots


def commonest_mistakes(group: Group, classifier: str) -> list[tuple[str, str, float]]:
    """The true class, the predicted one, and the percentage of the first's images."""
    shares = _confusion(group, classifier)
    if shares is None:
        return []
    shares, names = np.nan_to_num(shares), _names(group, len(shares))
    np.fill_diagonal(shares, 0)
    cells = (divmod(x, len(shares)) for x in np.argsort(-shares, axis=None)[:_MOST_MISTAKES])
    return [(names[i], names[j], float(shares[i, j])) for i, j in cells if shares[i, j]]


def _confusion(group: Group, classifier: str) -> np.ndarray | None:
    """In percent of each row, which is NaN for a class without test images."""
    counts = [x.confusion for x in group.scores(classifier).values() if x.confusion is not None]
    return _row_percentages(np.sum(counts, axis=0)) if counts else None


def in_blocks(shares: np.ndarray, size: int) -> np.ndarray:
    """The share of each `size` classes' images that went to each `size` classes."""
    starts = np.arange(0, len(shares), size)
    sums = np.add.reduceat(np.add.reduceat(np.nan_to_num(shares), starts, 0), starts, 1)
    return _row_percentages(sums)


def _row_percentages(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(axis=1, keepdims=True)
    return 100 * counts / np.where(totals > 0, totals, np.nan)


def _names(group: Group, count: int) -> list[str]:
    names = group.first.class_names
    return [plain(name) for name in (names if len(names) == count else range(count))]


def _draw_tasks(axes: Axes, matrix: np.ndarray) -> None:
    count = len(matrix)
    _draw_cells(axes, matrix, 0.5, 1, Normalize(0, 100), "Accuracy (%)")
    axes.set(xlabel="Classes of task", ylabel="After task")
    if count > _MOST_WRITTEN:
        return
    axes.set(xticks=range(1, count + 1), yticks=range(1, count + 1))
    for row, column in np.argwhere(~np.isnan(matrix)):
        value = matrix[row, column]
        text, colour = f"{value:.{int(count <= 6)}f}", "white" if value > 60 else "black"
        size = 11 if count <= 6 else 9
        axes.text(column + 1, row + 1, text, ha="center", va="center", color=colour, size=size)


def _draw_confusion(axes: Axes, shares: np.ndarray, group: Group) -> None:
    count = len(shares)
    # Mistakes are spread over many classes, and would vanish on a linear scale.
    norm, block = PowerNorm(0.5, 0, 100), math.ceil(count / _MOST_CELLS)
    cells = in_blocks(shares, block)
    _draw_cells(axes, cells, -0.5, block, norm, "Share of the true class (%)")
    unit = f", in blocks of {block}" * (block > 1)
    axes.set(xlabel=f"Predicted class{unit}", ylabel=f"True class{unit}", facecolor="#d1d5db")
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    if count <= _MOST_NAMED:
        names = [shorten(name, _LONGEST_NAME) for name in _names(group, count)]
        size = min(10, 220 / count)
        axes.set_xticks(range(count), names, rotation=90, size=size)
        axes.set_yticks(range(count), names, size=size)
    borders = {task["classes"] - 0.5 for task in group.first.tasks if 0 < task["classes"] < count}
    for border in sorted(borders) if len(borders) <= _MOST_BORDERS else ():
        axes.axhline(border, color="#9ca3af", lw=0.5)
        axes.axvline(border, color="#9ca3af", lw=0.5)


def _draw_cells(
    axes: Axes, values: np.ndarray, start: float, step: int, norm: Normalize, unit: str
) -> None:
    stop = start + step * len(values)
    extent = (start, stop, stop, start)
    image = axes.imshow(values, "Blues", norm, interpolation="none", extent=extent)
    axes.figure.colorbar(image, label=unit, shrink=0.7).outline.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))

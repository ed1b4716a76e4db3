"""A group's task matrix and confusion matrix, over its runs."""

import math
from typing import NamedTuple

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


class Confusion(NamedTuple):
    shares: np.ndarray  # in percent of each row, which is NaN for a class without test images
    names: list[str]
    task_ends: list[int]  # empty where the runs' tasks hold different classes
    scope: str  # which runs it covers, where the group has several class orders


def plot_matrices(group: Group, number: int, classifier: str) -> list[Plot]:
    plots = []
    matrices = [x.matrix for x in group.scores(classifier).values() if x.matrix is not None]
    if matrices:
        mean = np.ma.masked_invalid(np.stack(matrices)).mean(axis=0).filled(np.nan)
        figure, (axes,) = panels(1, 5.4, 4.9)
        _draw_tasks(axes, mean)
        axes.set_title(wrapped(f"{group.label} ({plain(classifier)})", 52))
        caption = "Accuracy on each task's classes after each task. A blank has no test images."
        if (orders := group.orders(classifier)) > 1:
            caption += f" A task holds other classes in each of the {orders} class orders."
        plots.append(finish(figure, f"tasks-{number}", caption, dpi=130))
    if confusion := pooled_confusion(group, classifier):
        figure, (axes,) = panels(1, 6.4, 5.8)
        _draw_confusion(axes, confusion)
        scope = f", {confusion.scope}" * bool(confusion.scope)
        axes.set_title(wrapped(f"{group.label} ({plain(classifier)}{scope})", 52))
        caption = f"Where each class's test images went after the last task{scope}."
        if confusion.task_ends:
            caption += " Lines part the tasks."
        else:
            caption += " Classes are matched by name, and placed as in the first order."
        caption += " A grey row has none." * bool(np.isnan(confusion.shares).any())
        plots.append(finish(figure, f"confusion-{number}", caption, dpi=130))
    return plots


def commonest_mistakes(group: Group, classifier: str) -> list[tuple[str, str, float]]:
    """The true class, the predicted one, and the percentage of the first's images."""
    confusion = pooled_confusion(group, classifier)
    if confusion is None:
        return []
    shares, names = np.nan_to_num(confusion.shares), confusion.names
    np.fill_diagonal(shares, 0)
    cells = (divmod(x, len(shares)) for x in np.argsort(-shares, axis=None)[:_MOST_MISTAKES])
    return [(names[i], names[j], float(shares[i, j])) for i, j in cells if shares[i, j]]


def pooled_confusion(group: Group, classifier: str) -> Confusion | None:
    """Over all class orders if their classes can be matched by name, and else over the first."""
    scores = group.scores(classifier)
    counts = {trial: x.confusion for trial, x in scores.items() if x.confusion is not None}
    if not counts:
        return None
    first = next(iter(counts))
    names, size = first.order, len(counts[first])
    orders = {trial.order for trial in counts}
    are_matched = len(set(names)) == size and all(sorted(x) == sorted(names) for x in orders)
    if len(orders) > 1 and are_matched:
        pooled = [_relabelled(x, trial.order, names) for trial, x in counts.items()]
        task_ends, scope = [], f"in {len(orders)} class orders"
    else:
        pooled = [x for trial, x in counts.items() if trial.order == names]
        task_ends = [task["classes"] for task in group.runs[first].tasks]
        scope = f"in {group.order_names[names]} only" * (len(group.order_names) > 1)
    shown = [plain(name) for name in (names if len(names) == size else range(size))]
    return Confusion(_row_percentages(np.sum(pooled, axis=0)), shown, task_ends, scope)


def _relabelled(counts: np.ndarray, order: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
    labels = {name: label for label, name in enumerate(order)}
    places = [labels[name] for name in wanted]
    return counts[np.ix_(places, places)]


def in_blocks(shares: np.ndarray, size: int) -> np.ndarray:
    """The share of each `size` classes' images that went to each `size` classes."""
    starts = np.arange(0, len(shares), size)
    sums = np.add.reduceat(np.add.reduceat(np.nan_to_num(shares), starts, 0), starts, 1)
    return _row_percentages(sums)


def _row_percentages(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(axis=1, keepdims=True)
    return 100 * counts / np.where(totals > 0, totals, np.nan)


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


def _draw_confusion(axes: Axes, confusion: Confusion) -> None:
    count = len(confusion.shares)
    # Mistakes are spread over many classes, and would vanish on a linear scale.
    norm, block = PowerNorm(0.5, 0, 100), math.ceil(count / _MOST_CELLS)
    cells = in_blocks(confusion.shares, block)
    _draw_cells(axes, cells, -0.5, block, norm, "Share of the true class (%)")
    unit = f", in blocks of {block}" * (block > 1)
    axes.set(xlabel=f"Predicted class{unit}", ylabel=f"True class{unit}", facecolor="#d1d5db")
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    if count <= _MOST_NAMED:
        names = [shorten(name, _LONGEST_NAME) for name in confusion.names]
        size = min(10, 220 / count)
        axes.set_xticks(range(count), names, rotation=90, size=size)
        axes.set_yticks(range(count), names, size=size)
    borders = {end - 0.5 for end in confusion.task_ends if 0 < end < count}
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

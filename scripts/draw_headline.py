"""Draws CIFAR-100's stored runs beside published figures: python scripts/draw_headline.py"""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdmer.experiment import PUBLISHED

ROOT = Path(__file__).parents[1]
RUNS = ("cifar100-long", "cifar100-fast")
CLASSES = range(10, 101, 10)
# With 2,000 raw exemplars. iCaRL's is the log at https://github.com/LAMDA-CL/PyCIL/issues/50. The
# others were read by eye from PyCIL's resources/cifar100.png.
CURVES = {
    "FOSTER, with AutoAugment": (90.9, 83.2, 79.8, 74.6, 72.5, 70.1, 68.7, 65.1, 62.4, 61.7),
    "DER, ten networks": (90.0, 79.0, 76.0, 71.8, 69.3, 66.7, 65.1, 61.8, 60.3, 58.8),
    "iCaRL, nearest mean": (89.8, 79.1, 74.27, 68.75, 64.44, 60.77, 58.09, 54.55, 51.34, 49.4),
}
# The best final accuracy at each total of MiB, read by eye from resources/AUC.png in
# zhoudw-zdw/CIL_Survey.
MEMORY_ALIGNED = {7.6: 53.0, 12.4: 57.0, 16.0: 59.5, 19.8: 61.7}
GREY = "0.4"


def draw_curves(axes: Axes, runs: dict[str, Any]) -> None:
    for name, results in runs.items():
        axes.plot(CLASSES, results["softmax"]["curve"], "o-", label=name, zorder=3)
    for (name, curve), style in zip(CURVES.items(), ("-", "--", ":"), strict=True):
        axes.plot(CLASSES, curve, style, color=GREY, linewidth=1, label=f"PyCIL: {name}")
    paper = {row.learner: row.cp for row in PUBLISHED["cifar100-b0-inc10"] if row.cp}
    for name, marker in (("DER", "^"), ("iCaRL", "s")):
        last = paper[name.lower()][1]
        label = f"TDMER: {name} with CP"
        axes.plot(CLASSES[-1], last, marker, color="black", ms=11, mfc="none", label=label)
    axes.set(xlabel="Classes learnt", ylabel="Test accuracy, %", xticks=CLASSES, ylim=(40, 95))
    axes.set_title("ResNet-32 and a memory of 6,144,000 bytes")
    axes.legend(loc="lower left", fontsize="small")


def draw_totals(axes: Axes, runs: dict[str, Any]) -> None:
    for name, results in runs.items():
        task = results["tasks"][-1]
        total = task["bytes"] + 4 * task["parameters"]
        axes.plot(total / 2**20, results["softmax"]["last"], "o", label=name)
    totals, accuracies = zip(*MEMORY_ALIGNED.items(), strict=True)
    axes.plot(totals, accuracies, "v-", color=GREY, linewidth=1, label="Best in Zhou et al.")
    axes.set(xlabel="Exemplars and networks, MiB", ylabel="Final test accuracy, %", ylim=(45, 70))
    axes.set_title("Counting the networks too")
    axes.legend(loc="lower right", fontsize="small")


def main() -> None:
    runs = {x: json.loads((ROOT / "results" / x / "results.json").read_bytes()) for x in RUNS}
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(5, 3))
    draw_curves(left, runs)
    draw_totals(right, runs)
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs" / "accuracy.png", dpi=100)


if __name__ == "__main__":
    main()

"""Draws the README's picture from the stored results: python scripts/draw_headline.py"""

import json
from pathlib import Path

from matplotlib.figure import Figure

from tdmer.experiment import PUBLISHED

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results" / "cifar100-fast" / "results.json"


def main() -> None:
    results = json.loads(RESULTS.read_text("utf-8"))
    classes = [task["classes"] for task in results["tasks"]]
    paper = {row.learner: row for row in PUBLISHED["cifar100-b0-inc10"]}
    icarl, der = paper["icarl"], paper["der"]
    assert icarl.cp and der.cp and icarl.raw[1]

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    curve = results["ridge"]["curve"]
    axes.plot(classes, curve, "o-", label=f"cifar100-fast, one network: {curve[-1]:.1f}")
    published = [
        ("DER with CP, ten networks", der.cp[1], "^"),
        ("iCaRL with CP", icarl.cp[1], "s"),
        ("iCaRL with raw exemplars", icarl.raw[1], "v"),
    ]
    for name, last, marker in published:
        axes.plot([classes[-1]], [last], marker, color="0.35", label=f"Paper, {name}: {last:.1f}")
    axes.set(xlabel="Classes learnt", ylabel="Test accuracy, %", xticks=classes, ylim=(35, 95))
    axes.set_title("CIFAR-100 in ten tasks, with ResNet-32 and a memory of 6,144,000 bytes")
    axes.legend(title="Accuracy after the last task", loc="lower left", alignment="left")
    axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs" / "accuracy.png", dpi=110)


if __name__ == "__main__":
    main()

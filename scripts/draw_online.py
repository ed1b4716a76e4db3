"""Plots online runs' accuracy against bytes: python scripts/draw_online.py [RUNS [PICTURE]]"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
IMAGE_BYTES = 3 * 32 * 32
# By the buffer's raw images. Those up to 1,000 are from Table 1 of PDFK (Zhou et al., AAAI 2026).
# The others are from OTC (CVPR 2026) and S6MOD, and are quoted second-hand.
PUBLISHED = {
    "Best published figure found": {500: 31.63, 1000: 39.87, 2000: 48.5, 5000: 56.5},
    "Published plain replay": {500: 16.55, 1000: 25.12, 5000: 39.41},
}
PROTOCOL = {
    "dataset": "cifar100",
    "classes": 100,
    "increment": 10,
    "validation": None,
    "online": True,
    "overlap": 0,
    "batch_size": 10,
    "replay_size": 64,
    "updates_per_step": 1,
}


def read_curves(folder: Path) -> dict[str, dict[int, float]]:
    """Each method's final accuracy by budget, as a mean over seeds. Other protocols are skipped."""
    runs: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(folder.rglob("results.json")):
        results = json.loads(path.read_text("utf-8"))
        config = results["config"]
        if all(config.get(name) == value for name, value in PROTOCOL.items()):
            method = ", ".join(config[name] for name in ("learner", "backbone", "codec"))
            method += ", distilled" if config["average_distill"] else ""
            runs[method][results["tasks"][-1]["budget_bytes"]].append(results)
    if not runs:
        raise SystemExit(f"{folder} holds no run of the usual online protocol on test images")
    return {
        method: {size: _mean_over_seeds(method, alike) for size, alike in sorted(sizes.items())}
        for method, sizes in sorted(runs.items())
    }


def _mean_over_seeds(method: str, runs: list[Any]) -> float:
    if len({run["seed"] for run in runs}) < len(runs):
        raise SystemExit(f"two runs of {method} have the same budget and seed; keep one of them")
    return fmean(run["softmax"]["last"] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=ROOT / "results" / "online")
    parser.add_argument("picture", nargs="?", type=Path, default=ROOT / "docs" / "online.png")
    arguments = parser.parse_args()

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for method, curve in read_curves(arguments.runs).items():
        style = "o--" if ", raw" in method else "o-"
        axes.plot(list(curve), list(curve.values()), style, label=method)
    for (name, figures), marker in zip(PUBLISHED.items(), "^v", strict=True):
        sizes = [images * IMAGE_BYTES for images in figures]
        axes.plot(sizes, list(figures.values()), f"{marker}:", color="0.35", label=name)
    buffers = sorted({images for figures in PUBLISHED.values() for images in figures})
    axes.set(xscale="log", xlabel="Bytes of the memory", ylabel="Final test accuracy, %")
    names = [f"{x * IMAGE_BYTES / 1e6:.1f} MB\n{x:,} raw images" for x in buffers]
    axes.set_xticks([x * IMAGE_BYTES for x in buffers], names)
    axes.minorticks_off()
    axes.set_title("CIFAR-100 in one pass, at equal bytes and not equal counts")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()

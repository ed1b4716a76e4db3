"""Scores finished CIFAR-100 runs on clean test images, and on the same images after CP.

A network that takes CP's artefacts for a sign of an old class scores the two differently.
"""

import argparse
from pathlib import Path

import tdmer
from tdmer.data import DATASETS, DataOptions, read_classes
from tdmer.experiment import RESULTS_FILE, read_results_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of CIFAR-100")
    parser.add_argument("runs", type=Path, nargs="+", help="their folders, with the checkpoints")
    parser.add_argument("--rank", type=int, default=12)
    flags = parser.parse_args()

    test = DATASETS["cifar100"](DataOptions(folder=flags.data)).test
    for run in flags.runs:
        results = read_results_file(run / RESULTS_FILE)
        model = tdmer.load_model(run, classifier="softmax")
        clean, labels = read_classes(test, results["class_order"])
        decoded = tdmer.compress(clean, tdmer.CP(rank=flags.rank)).decode()
        is_old = labels < results["tasks"][-2]["classes"]
        print(run)
        for name, images in (("clean", clean), ("decoded", decoded)):
            hits = 100.0 * (model.scores(images).argmax(1) == labels)
            old, new = hits[is_old].mean(), hits[~is_old].mean()
            print(f"  {name}: all classes {hits.mean():.2f}, old {old:.1f}, new {new:.1f}")


if __name__ == "__main__":
    main()

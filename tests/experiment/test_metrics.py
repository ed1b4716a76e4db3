import json

import pytest
import torch

from tdmer.experiment._evaluation import Accuracy, nearest_mean, score
from tdmer.experiment._results import summarise, write_results


def test_accuracy_counts_images_and_not_tasks():
    labels = [torch.tensor([0, 1, 1]), torch.tensor([2])]
    assert score(torch.tensor([0, 1, 1, 0]), labels) == Accuracy(75.0, [100.0, 0.0])


def test_avg_last_and_forgetting():
    history = [Accuracy(80, [80]), Accuracy(70, [90, 50]), Accuracy(45, [30, 60, 45])]
    metrics = summarise(history)
    assert (metrics["avg"], metrics["last"], metrics["curve"]) == (65, 45, [80, 70, 45])
    assert metrics["forgetting"] == 30  # the first task fell from 90 to 30; the second only rose
    assert summarise(history[:1])["forgetting"] == 0


@pytest.mark.parametrize(("degrees", "label"), [(30, 3), (24, 3), (20, 8)])
def test_prototypes_are_normalised_before_and_after_averaging(degrees, label):
    # Class 3's prototype lies at 45° and class 8's at 0°, so the boundary is at 22.5°.
    exemplars = torch.tensor([[1.0, 0.0], [0.0, 100.0], [5.0, 0.0]])
    angle = torch.tensor(float(degrees)).deg2rad()
    features = 3 * torch.stack([angle.cos(), angle.sin()])[None]
    assert nearest_mean(features, exemplars, torch.tensor([3, 3, 8])).item() == label


def test_two_runs_that_end_in_one_folder_both_keep_their_results(tmp_path):
    paths = [write_results({"run": run}, tmp_path, overwrite=False) for run in range(2)]
    assert [json.loads(path.read_text())["run"] for path in paths] == [0, 1]
    assert sorted(tmp_path.iterdir()) == sorted(paths)

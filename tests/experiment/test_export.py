"""Exported classifiers agree with `predict`, and need no tdmer."""

import json
import subprocess
import sys

import onnxruntime
import pytest
import torch

import tdmer
from tdmer.learners import LEARNERS
from tests.experiment.test_learn import QUIET, TINY, command, offline, photos  # noqa: F401
from tests.experiment.tiny import colour_patches, run_in

PLAIN_TORCH = """
import sys, torch
files = {"tdmer.json": ""}
classify = torch.export.load("model.pt2", extra_files=files).module()
torch.save(classify(torch.load("pixels.pt")), "scores.pt")
assert "tdmer" not in sys.modules
print(files["tdmer.json"])
"""


def by_onnxruntime(path, pixels):
    session = onnxruntime.InferenceSession(path)
    (scores,) = session.run(["scores"], {"pixels": pixels.numpy()})
    facts = json.loads(session.get_modelmeta().custom_metadata_map["tdmer.json"])
    return torch.from_numpy(scores), facts


@pytest.mark.exhaustive
def test_both_formats_agree_with_predict(capsys):
    tdmer.learn(photos("pets", red=10, green=10, blue=10), **TINY, **QUIET)
    model = tdmer.load_model("runs/pets")
    pixels = torch.randint(256, (5, 3, 1, 1), dtype=torch.uint8).repeat(1, 1, 32, 32)
    expected = torch.tensor([[row[x] for x in model.class_names] for row in model.predict(pixels)])
    facts = {"class_names": ["blue", "green", "red"], "image_shape": [3, 32, 32], "short_side": 32}
    for file in ("model.onnx", "model.pt2"):
        assert "(N, 3, 32, 32)" in command(capsys, "export", "runs/pets", file)

    for count in (5, 1):
        scores, found = by_onnxruntime("model.onnx", pixels[:count])
        torch.testing.assert_close(scores, expected[:count], atol=1e-3, rtol=0)
    torch.save(pixels, "pixels.pt")
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_TORCH], text=True)
    torch.testing.assert_close(torch.load("scores.pt"), expected, atol=1e-3, rtol=0)
    assert json.loads(printed) == found == facts


@pytest.mark.parametrize(
    ("learner", "classifier"),
    [("icarl", "nme"), ("icarl", "ridge")]
    + [pytest.param(x, "softmax", marks=pytest.mark.exhaustive) for x in LEARNERS],
)
def test_every_learner_and_head_is_exported(learner, classifier, tmp_path):
    run_in(tmp_path / "run", learner=learner, classes=4, epoch_scale=0.001)
    model, pixels = tdmer.load_model("run", classifier=classifier), colour_patches().test.images[:7]
    model.export("model.pt2")
    classify = torch.export.load("model.pt2").module()
    for part in (pixels, pixels[:1]):
        torch.testing.assert_close(classify(part), model.scores(part), atol=1e-3, rtol=0)


def test_unused_statistics_stay_out_of_the_file(tmp_path):
    run_in(tmp_path / "run", learner="acil", classes=2, expansion=1024, epoch_scale=0.001)
    tdmer.load_model("run").export("model.pt2")
    assert (tmp_path / "model.pt2").stat().st_size < 1024**2 * 8 / 3


def test_the_network_itself_can_be_saved(tmp_path):
    run_in(tmp_path / "run", classes=2, epoch_scale=0.001)
    network, images = tdmer.load_model("run").network, torch.randn(2, 3, 8, 8)
    torch.export.save(torch.export.export(network, (images,)), "network.pt2")
    outputs = torch.export.load("network.pt2").module()(images)
    torch.testing.assert_close(outputs.logits, network(images).logits)


def test_other_file_types_are_refused(tmp_path, capsys):
    run_in(tmp_path / "run", classes=2, epoch_scale=0.001)
    assert ".pt2 or .onnx" in command(capsys, "export", "run", "model.h5", status=2)
    assert "Create the folder" in command(capsys, "export", "run", "no/model.pt2", status=1)


def test_an_existing_file_is_replaced_only_on_request(tmp_path, capsys):
    run_in(tmp_path / "run", classes=2, epoch_scale=0.001)
    (file := tmp_path / "model.pt2").write_text("mine")
    assert "--overwrite" in command(capsys, "export", "run", "model.pt2", status=2)
    assert file.read_text() == "mine"
    command(capsys, "export", "run", "model.pt2", "--overwrite")
    assert file.stat().st_size > 1000

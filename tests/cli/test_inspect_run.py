"""`tdmer inspect` and `tdmer.load`, given a run."""

import json
import shutil
from pathlib import Path

import pytest

import tdmer
from tests.cli.command_line import rows
from tests.experiment.tiny import run_in, write_patches


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """It learnt f and b, and then a, c, d and e from a second run."""
    folder = tmp_path_factory.mktemp("runs")
    data = str(write_patches(folder / "data"))
    run_in(folder / "first", dataset="folder", data=data, image_size=8, class_order=["f", "b"])
    tdmer.run(from_run=folder / "first", data=data, out=folder / "more", workers=0, quiet=True)
    return folder / "more"


@pytest.fixture
def run(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "run")


def test_classes_keep_their_names_after_from(cli, run):
    names = tdmer.load_model(run).class_names
    lines = rows(cli("inspect run/checkpoint.safetensors --images 0")[1])
    assert names[:2] == ["f", "b"]
    assert [line.split()[0] for line in lines if line[1:2] == " "] == names


@pytest.mark.parametrize("path", ["run", "run/results.json"])
def test_a_finished_run_is_described_with_its_accuracy(cli, run, path):
    softmax = json.loads((run / "results.json").read_text())["softmax"]
    status, output, _ = cli(f"inspect {path} --images 2")
    assert status == 0
    expected = {"State finished: icarl on folder, classes: 6, tasks: 3", "Kind checkpoint"}
    assert expected <= set(rows(output))
    assert f"softmax {softmax['avg']:.2f} {softmax['last']:.2f}" in " ".join(output.split())
    assert Path("run-sheet.png").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: (run / "results.json").unlink(), "not finished"),
        (lambda run: (run / "results.json").write_text('{"format": 1}'), "has no valid 'config'"),
        (lambda run: (run / "checkpoint.safetensors").unlink(), "no memory to describe"),
    ],
)
def test_a_run_with_one_usable_file_is_described(cli, run, change, words):
    change(run)
    status, output, _ = cli("inspect run --images 0")
    assert status == 0
    assert words in output


def test_load_points_a_run_to_load_model(run):
    with pytest.raises(ValueError, match=r"a run's checkpoint.*load_model") as caught:
        tdmer.load(run / "checkpoint.safetensors")
    assert "upgrade" not in str(caught.value)
    with pytest.raises(IsADirectoryError, match="load_model"):
        tdmer.load(run)

"""A sweep finds its runs by their stored settings, whatever their folders are called."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tdmer._sweep import list_runs, read_sweep_file
from tdmer._sweep._folders import record_request
from tdmer.experiment import RunFolder, SettingsError, read_results_file
from tests.report.made_up import DEFAULTS, write_run

REQUEST_1 = Path(__file__).parents[1] / "fixtures" / "sweep-request-1.json"  # never regenerate it
SHARED = DEFAULTS | {"image_size": None, "precision": None, "classes": None}


@pytest.fixture
def runs_of(tmp_path):
    """The runs of a grid of these inline tables. By default they leave some settings open."""

    def call(*choices):
        lines = [f"{name} = {value!r}" for name, value in SHARED.items() if value is not None]
        tables = ", ".join(f"{{ {choice} }}" for choice in choices)
        (tmp_path / "s.toml").write_text("\n".join([*lines, "[grid]", f"x = [{tables}]"]))
        return list_runs(read_sweep_file(tmp_path / "s.toml"), {}, tmp_path)

    return call


def found(runs):
    return [run.folder.name if run.folder.exists() else None for run in runs]


def of_more_classes(results):
    results["class_order"] = [7, 2, 0, 1]


@pytest.mark.parametrize(
    ("stored", "same", "other"),
    [
        ({}, "", "seed = 2"),
        ({"lr": 0.01}, "lr = 0.01", ""),
        ({"lambda1": 2}, "lambda1 = 2", ""),
        ({"codec": "cp", "rank": 8}, 'codec = "cp", rank = 8', 'codec = "cp"'),
        ({"edit": of_more_classes}, "classes = 4", ""),
        ({"equal_updates": True, "device": "cuda"}, "", 'codec = "cp"'),
        ({"data": "a"}, 'data = "./a"', 'data = "b"'),
    ],
)
def test_results_alone_tell_which_request_they_answer(tmp_path, runs_of, stored, same, other):
    write_run(tmp_path / "old", **stored)
    assert found(runs_of(same)) == ["old"]
    assert found(runs_of(other)) == [None]


@pytest.mark.parametrize(("available", "folder"), [(4, "old"), (5, None)])
def test_a_checkpoint_tells_whether_a_run_left_out_the_highest_class(
    tmp_path, runs_of, monkeypatch, available, folder
):
    results = read_results_file(write_run(tmp_path / "old") / "results.json")
    assert sorted(results["class_order"]) == [0, 1, 2, 3]
    inventory = SimpleNamespace(class_names=list("abcde")[:available])
    checkpoint = SimpleNamespace(config=results["config"], inventory=inventory)
    monkeypatch.setattr(RunFolder, "read_checkpoint", lambda _: checkpoint)
    assert found(runs_of("")) == [folder]


@pytest.mark.parametrize("given", ["image_size = 32", 'precision = "fp32"'])
def test_a_request_with_a_gap_leaves_a_run_to_the_one_that_names_its_value(
    tmp_path, runs_of, given
):
    write_run(tmp_path / "old")
    assert found(runs_of("", given)) == [None, "old"]


def test_a_stored_request_tells_a_given_value_from_a_gap(tmp_path, runs_of):
    (run,) = runs_of("image_size = 32")
    record_request(tmp_path / "new", run.settings)
    write_run(tmp_path / "new")
    assert found(runs_of("image_size = 32")) == ["new"]
    assert found(runs_of("")) == [None]


def test_a_request_of_format_1_is_found(tmp_path, runs_of):
    (tmp_path / "queued").mkdir()
    shutil.copy(REQUEST_1, tmp_path / "queued" / ".request.json")
    assert found(runs_of("", 'learner = "der++", codec = "auto"')) == [None, "queued"]


def test_a_damaged_request_gives_way_to_the_results(tmp_path, runs_of):
    (write_run(tmp_path / "run") / ".request.json").write_text("{")
    assert found(runs_of("")) == ["run"]


def test_another_run_under_the_same_name_is_not_taken_for_this_one(runs_of):
    (run,) = runs_of("")
    write_run(run.folder, lr=0.5)
    with pytest.raises(SettingsError, match="holds a run with other settings; rename it"):
        runs_of("")

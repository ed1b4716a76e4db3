"""Which requests mean the same run."""

from pathlib import Path

import pytest

from tdmer import SettingsError
from tdmer.data import DATASETS
from tdmer.experiment import changed_settings, differences, fill_defaults
from tests.experiment.tiny import Stop, StopAtEpoch, assert_same_outcome, run_in, tiny_settings

RAW = {"codec": "raw", "rank": None}
AUTO = {"codec": "auto", "rank": None, "max_error": None}


@pytest.mark.parametrize(
    ("both", "second", "expected"),
    [
        ({}, {"base": 2, "augment": "none", "workers": 3, "raw_fraction": 0.2}, []),
        (RAW, {"lambda2": 3, "raw_fraction": 0.5}, []),
        ({"learner": "lwf"}, {"memory": 9, "rank": 3}, []),
        ({}, {"lambda2": 3, "seed": 2}, ["lambda2", "seed"]),
        ({"learner": "lwf", "decoded_share": 1}, {"memory": 9, "rank": 3}, ["rank"]),
        ({"learner": "acil"}, {"options": {"acil_gamma": 1}}, ["options"]),
    ],
)
def test_only_settings_with_an_effect_tell_runs_apart(both, second, expected):
    configs = (fill_defaults(tiny_settings(**x), 8).config() for x in (both, both | second))
    assert differences(*configs) == expected


def test_a_request_is_compared_without_its_data(plan, monkeypatch):
    stored = plan(**AUTO, classes=4).config
    monkeypatch.setitem(DATASETS, "patches", None)

    def changes(class_count=None, **changes):
        return changed_settings(tiny_settings(**AUTO | changes), stored, Path(), class_count)

    assert changes() == changes(4) == changes(precision="auto", device="cuda") == {}
    assert changes(6) == {"classes": 6}
    assert changes(batch_size=None) == {"batch_size": 128}
    assert changes(codec="cp").keys() == {"codec"}  # and not all that follows from it


def test_a_run_resumes_with_its_stored_settings(tmp_path):
    settings = RAW | {"classes": 2, "checkpoint_every": 0}
    run_in(tmp_path / "whole", **settings)
    with pytest.raises(Stop):
        run_in(tmp_path / "broken", StopAtEpoch(2), **settings)
    with pytest.raises(SettingsError, match=r"lambda1 was 1\.0 and is now 3\.0"):
        run_in(tmp_path / "broken", **settings, lambda1=3)
    assert run_in(tmp_path / "broken", **settings, lambda2=3)["config"]["lambda2"] == 1
    assert_same_outcome(tmp_path / "whole", tmp_path / "broken")


def test_a_finished_run_without_its_checkpoint_still_counts_its_classes(tmp_path):
    results = run_in(tmp_path, classes=2)
    (tmp_path / "checkpoint.safetensors").unlink()
    assert run_in(tmp_path, classes=2)["softmax"] == results["softmax"]
    with pytest.raises(SettingsError, match="classes was 2 and is now 6"):
        run_in(tmp_path)


@pytest.mark.parametrize("roomy", [{"memory": 1000}, {"learner": "lwf"}])
def test_what_would_turn_auto_from_raw_makes_another_run(plan, roomy):
    request = AUTO | roomy | {"decoded_share": 0}
    stored = plan(**request).config
    assert stored["codec"] == "raw" != plan(**request | {"decoded_share": 0.5}).config["codec"]

    def changes(**changes):
        return changed_settings(tiny_settings(**request | changes), stored, Path())

    assert changes() == changes(lambda2=3) == {}
    assert changes(decoded_share=0.5) == {"decoded_share": 0.5}
    assert changes(quality=50)["quality"] == 50


def test_a_listed_order_counts_its_own_classes(plan):
    stored = plan(class_order="d,c,b,a", classes=2).config
    assert changed_settings(tiny_settings(class_order="d,c,b,a"), stored, Path()) == {"classes": 4}


def test_no_request_means_a_run_with_a_later_releases_setting(plan):
    with pytest.raises(SettingsError, match=r"unknown settings \['later'\]"):
        changed_settings(tiny_settings(), plan().config | {"later": 1}, Path())

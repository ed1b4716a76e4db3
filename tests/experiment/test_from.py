"""`--from`, `load_model` and `tdmer predict`."""

import json
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from PIL import Image

from tdmer.cli import main
from tdmer.data import DataError
from tdmer.experiment import (
    CHECKPOINT_FILE,
    Monitor,
    ProcessGroup,
    RunFolder,
    SettingsError,
    launch,
    load_model,
    load_settings,
)
from tdmer.experiment._monitors import Effort
from tdmer.learners import LEARNERS
from tests.cli.conftest import cli  # noqa: F401
from tests.experiment.tiny import (
    ADDED_METHODS,
    Stop,
    StopAtEpoch,
    assert_same_outcome,
    colour_patches,
    run_in,
    write_patches,
)
from tests.marks import mostly_exhaustive

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("patches"))


def folder_of(files, folder, train, test=None):
    for split, names in (("train", train), ("test", train if test is None else test)):
        for name in names:
            shutil.copytree(files / split / name, folder / split / name)
    return folder


def first_run(folder, **changes):
    scale = 0.002 if changes.get("learner", "").startswith("dytox") else 0.005
    return run_in(
        folder, **{"class_order": list("ba"), "batch_size": 64, "epoch_scale": scale} | changes
    )


def teach(run, data, out=None, monitor=None, **flags):
    flags = {
        "from_run": str(run),
        "data": str(data),
        "device": "cpu",
        "precision": "fp32",
        "workers": 0,
    } | flags
    settings = load_settings(flags=flags | ({"out": str(out)} if out else {}))
    return launch(settings, ProcessGroup(), lambda _: nullcontext(monitor or Monitor()))


def test_a_run_learns_new_classes_and_keeps_the_old_ones_without_their_images(tmp_path, files):
    first_run(tmp_path / "run", batch_size=16, epoch_scale=0.03)
    before = (tmp_path / "run" / CHECKPOINT_FILE).read_bytes()
    results = teach(tmp_path / "run", folder_of(files, tmp_path / "new", "cd"), class_order="d,c")
    assert results["class_names"] == list("badc")
    assert results["softmax"]["matrix"][1][0] is results["softmax"]["old"][1] is None
    assert results["softmax"]["curve"][1] is results["softmax"]["top5"][1] is None
    assert [results["softmax"][x] for x in ("avg", "last", "forgetting")] == [None] * 3
    assert results["nme"]["new"][1] == 100
    assert (tmp_path / "run" / CHECKPOINT_FILE).read_bytes() == before

    model = load_model(tmp_path / "run-new", classifier="nme")
    pictures = [next((files / "test" / name).iterdir()) for name in "abcd"]
    assert [next(iter(row)) for row in model.predict(pictures)] == list("abcd")


def test_no_overall_figure_leaves_a_class_out_and_no_file_holds_an_absolute_path(
    tmp_path,
    files,
    cli,  # noqa: F811
):
    (data := folder_of(files, tmp_path / "data", "ab")).joinpath("train/a/cut.png").write_text("")
    first_run(tmp_path / "run", dataset="folder", data=str(data), skip_damaged=True)
    more = folder_of(files, tmp_path / "new", "cd", "acd")
    line = f"run --from {tmp_path}/run --data {more} --out {tmp_path}/more --workers 0"
    for _ in ("trains", "has finished"):
        status, output, _ = cli(line)
        assert status == 0 and "no accuracy on all classes" in output
    scores = RunFolder(tmp_path / "more").read_results()["softmax"]
    assert scores["last"] is scores["old"][1] is None and scores["matrix"][1][0] is not None

    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished" / ".lock").touch()
    status, output, _ = cli(f"report {tmp_path} --out report")
    assert status == 0 and "from a run on data" in output and "photos.html" in output
    for file in (x for name in ("run", "more", "report") for x in (tmp_path / name).iterdir()):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    page, photos = (Path("report", x).read_text() for x in ("report.html", "photos.html"))
    assert ', original"' in photos and ', original"' not in page and ', decoded"' not in page

    Path("deeper").mkdir()
    Path("more").rename("deeper/moved")
    assert cli(line.replace("/more ", "/deeper/moved "))[0] == 0


def test_a_model_predicts_with_its_learners_classifier(tmp_path):
    images = colour_patches().test.images[:4]
    for learner, classifier in (("icarl", "ridge"), ("brisk", "softmax"), ("lwf", "softmax")):
        first_run(run := tmp_path / learner, learner=learner)
        assert torch.equal(load_model(run)(images), load_model(run, classifier=classifier)(images))


def test_forgetting_compares_only_scores_on_the_same_test_images(tmp_path, files):
    first_run(tmp_path / "run")
    data = folder_of(files, tmp_path / "new", "cdef", "abcdef")
    for split, name, other in (("test", "a", "x"), ("test", "b", "a"), ("test", "x", "b")):
        (data / split / name).rename(data / split / other)  # a and b now score 0
    results = teach(tmp_path / "run", data, increment=2)["nme"]
    assert [row[0] for row in results["matrix"]] == [100, 0, 0]
    assert results["forgetting"] < 10
    results = teach(tmp_path / "run", data, tmp_path / "once", increment=4)["nme"]
    assert results["forgetting"] is None


@pytest.mark.parametrize(
    "learner",
    mostly_exhaustive(
        [x for x in LEARNERS if x not in ("joint", "finetune", "lwf")],
        but=("brisk", "icarl", "bic", "der", "foster", "lucir", "der++", "probe"),
    ),
)
def test_every_learner_takes_new_and_repeated_names(tmp_path, files, learner):
    first_run(tmp_path / "0", learner=learner)
    for number, names in enumerate(["a", "bc", "c"]):
        data = folder_of(files, tmp_path / names, names)
        results = teach(tmp_path / str(number), data, tmp_path / str(number + 1))
    assert [task["classes"] for task in results["tasks"]] == [2, 2, 3, 3]
    checkpoint = RunFolder(tmp_path / "3").read_checkpoint()
    assert checkpoint.inventory.class_sizes == [60, 60, 40]
    assert all(tensor.isfinite().all() for tensor in checkpoint.learner.values())
    assert load_model(tmp_path / "3").scores(data / "test" / "c" / "2.png").shape == (1, 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ADDED_METHODS)
def test_every_added_method_takes_new_and_repeated_names(tmp_path, files, method):
    first_run(tmp_path / "0", **ADDED_METHODS[method])
    for number, names in enumerate(["a", "bc", "c"]):
        data = folder_of(files, tmp_path / names, names)
        results = teach(tmp_path / str(number), data, tmp_path / str(number + 1))
    assert [task["classes"] for task in results["tasks"]] == [2, 2, 3, 3]
    assert all(0 < task["bytes"] <= task["budget_bytes"] for task in results["tasks"])


def test_a_repeated_name_adds_exemplars_and_an_old_class_may_be_tested_alone(tmp_path, files):
    earlier = first_run(tmp_path / "run", codec="raw", memory=1000)
    results = teach(tmp_path / "run", folder_of(files, tmp_path / "new", "ac", "abc"))
    assert results["tasks"][-1]["raw"] == earlier["tasks"][-1]["raw"] + 40
    assert [sum(row) for row in results["softmax"]["confusion"]] == [10, 10, 10]


def test_a_taught_run_resumes_exactly(tmp_path, files):
    first_run(tmp_path / "run", epoch_scale=0.01)
    data = folder_of(files, tmp_path / "new", "acde")
    results = teach(tmp_path / "run", data, tmp_path / "unbroken")
    for _ in range(4):
        with suppress(Stop):
            teach(tmp_path / "run", data, tmp_path / "broken", StopAtEpoch(2), checkpoint_every=0)
    assert_same_outcome(tmp_path / "unbroken", tmp_path / "broken")
    assert teach(tmp_path / "run", data, tmp_path / "unbroken", StopAtEpoch(1)) == results


def test_mistakes_are_named_and_cost_nothing(tmp_path, files):
    run, data = tmp_path / "run", folder_of(files, tmp_path / "new", "c")
    with pytest.raises(SettingsError, match="is not a folder"):
        teach(run, data)
    with pytest.raises(Stop):
        run_in(tmp_path / "broken", StopAtEpoch(3))
    with pytest.raises(SettingsError, match="has not finished"):
        load_model(tmp_path / "broken")
    first_run(tmp_path / "joint", learner="joint")
    with pytest.raises(SettingsError, match="all old images"):
        teach(tmp_path / "joint", data)
    first_run(run)
    with pytest.raises(SettingsError, match="would replace"):
        teach(run, data, run)
    with pytest.raises(SettingsError, match=r"learner comes from the run.*'icarl'"):
        teach(run, data, learner="der")
    for split in ("train", "test"):
        (data / split / "c").rename(data / split / "A")
    with pytest.raises(DataError, match="'A' differs from the learnt 'a'"):
        teach(run, data)
    assert not (tmp_path / "run-new").exists()


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_loaded_model_scores_as_its_run_did(tmp_path, learner):
    results = first_run(tmp_path, learner=learner, class_order=list("dcba"))
    test = colour_patches().test
    images, labels = test.images[test.classes < 4], 3 - test.classes[test.classes < 4]
    for classifier in ("softmax", "nme", "ridge", "student"):
        if results[classifier] is not None:
            predicted = load_model(tmp_path, classifier=classifier).scores(images).argmax(1)
            confusion = torch.bincount(4 * labels + predicted, minlength=16).view(4, 4)
            assert confusion.tolist() == results[classifier]["confusion"]


def test_every_form_of_a_picture_gives_the_same_scores(tmp_path, files):
    first_run(tmp_path)
    model, path = load_model(tmp_path / "results.json"), files / "test" / "a" / "0.png"
    pixels = colour_patches().test.images[:1]
    expected = model.scores(pixels)
    for pictures in (path, str(path), [Image.open(path).convert("RGBA")], pixels.numpy()):
        assert torch.equal(model.scores(pictures), expected)
    larger = pixels.repeat_interleave(3, 2).repeat_interleave(3, 3)
    torch.testing.assert_close(model.scores(larger), expected, rtol=0, atol=0.02)
    assert model.scores([]).shape == (0, 2)


def test_predict_scores_what_it_can_read_and_names_the_rest(tmp_path, files, capsys, monkeypatch):
    first_run(tmp_path / "run")
    monkeypatch.chdir(files)
    with pytest.raises(SystemExit) as stopped:
        main(["predict", str(tmp_path / "run"), "./test/a/0.png", "~gone.png", "test/b/", "--json"])
    out, errors = capsys.readouterr()
    scores = json.loads(out)
    assert (stopped.value.code, errors) == (2, "error: ~gone.png is missing\n")
    assert list(scores)[:2] == ["./test/a/0.png", "test/b/1.png"]
    assert len(scores) == 11
    assert scores["./test/a/0.png"] == pytest.approx(
        load_model(tmp_path / "run").predict("test/a/0.png")[0], abs=1e-4
    )


def test_a_stored_taught_run_predicts_and_learns_more(tmp_path, files):
    """DyTox learnt b and a, then more of a with c. Never regenerate it."""
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURES / "taught-checkpoint-1.safetensors", tmp_path / "run" / CHECKPOINT_FILE)
    assert load_model(tmp_path / "run").class_names == list("bac")
    results = teach(tmp_path / "run", folder_of(files, tmp_path / "new", "d"))
    assert [task["classes"] for task in results["tasks"]] == [2, 3, 4]


def test_a_learner_that_has_changed_is_named(tmp_path, files, monkeypatch):
    first_run(tmp_path / "run", learner="wa")
    monkeypatch.setitem(LEARNERS, "wa", LEARNERS["der"])
    with pytest.raises(SettingsError, match="do not fit the learner 'wa'"):
        load_model(tmp_path / "run")
    with pytest.raises(SettingsError, match="do not fit the learner 'wa'"):
        teach(tmp_path / "run", folder_of(files, tmp_path / "new", "c"))


@pytest.mark.parametrize("learner", ["finetune", "lwf"])
def test_a_learner_without_exemplars_needs_two_new_classes(tmp_path, files, learner):
    first_run(tmp_path / "run", learner=learner)
    with pytest.raises(SettingsError, match="at least 2 new ones"):
        teach(tmp_path / "run", folder_of(files, tmp_path / "one", "ac"))
    results = teach(tmp_path / "run", folder_of(files, tmp_path / "two", "acd"), class_order="1,0")
    assert results["class_names"] == list("badc")


def test_the_parents_flags_may_be_repeated(tmp_path, files):
    flags = {"codec": "auto", "ratio": 12.0, "learner": "icarl", "memory": "24"}
    earlier = first_run(tmp_path / "run", rank=None, max_error=None, **flags)
    data = folder_of(files, tmp_path / "new", "c")
    results = teach(f"{tmp_path}/run/", data, **flags)
    assert results["codec"] == earlier["codec"]
    assert teach(tmp_path / "run" / "results.json", data, monitor=StopAtEpoch(1)) == results


def test_a_resumed_run_notices_other_images_and_another_parent(tmp_path, files, monkeypatch):
    monkeypatch.setattr(Effort, "seconds", lambda _: 1.0)  # so the parents' results are equal
    run, data = tmp_path / "run", folder_of(files, tmp_path / "new", "ac")
    first_run(run, epoch_scale=0.01)
    with pytest.raises(Stop):
        teach(run, data, monitor=StopAtEpoch(2), checkpoint_every=0)
    (data / "train" / "a" / "0.png").unlink()
    with pytest.raises(DataError, match="'a' has 19 training images, but had 20"):
        teach(run, data)
    shutil.rmtree(run)
    first_run(run, epoch_scale=0.01, class_order=list("ab"))
    with pytest.raises(SettingsError, match="no longer holds the run"):
        teach(run, data)

"""A resumed run reads its data as it did at first, and notices what has changed."""

import shutil
from pathlib import Path

import pytest

from tdmer.data._dataset import DataError
from tdmer.experiment._launch import _plan_resumed
from tdmer.experiment._paths import CHECKPOINT_FILE
from tdmer.experiment._processes import ProcessGroup
from tdmer.experiment._store._folder import RunFolder
from tests.data.pictures import flat, write
from tests.experiment.tiny import Stop, StopAtEpoch, run_in, tiny_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = {"dataset": "folder", "data": "data", "codec": "raw", "rank": None, "max_error": None}
ORDER = {"class_order": list("abcd"), "skip_damaged": True}


def write_data(splits, names):
    files = [f"{split}/{name}/{n}.png" for split in splits for name in names for n in range(3)]
    write(Path("data"), {file: flat(grey) for grey, file in enumerate(files)})


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that has learnt a and b, but not c and d."""
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
        patch.chdir(folder)
        write_data(["train", "test"], "abcd")
        Path("data/train/d/cut.png").write_bytes(b"")
        run_in(Path("run"), StopAtEpoch(3), **SETTINGS | ORDER)
    return folder


@pytest.fixture
def resume(stopped, tmp_path, monkeypatch):
    shutil.copytree(stopped / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    checkpoint = RunFolder(stopped / "run").read_checkpoint()
    return lambda: _plan_resumed(tiny_settings(**SETTINGS | ORDER), ProcessGroup(), checkpoint)


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        ("test/a/0.png", "gone.png", "'a' has 2 test images, but had 3"),
        ("test/c/0.png", "test/d/9.png", "'c' has 2 test images.*'d' has 4 test images"),
        ("train/a/0.png", "train/c/0.png", "'c' has replaced, edited or reordered training"),
        ("train/b/0.png", "test/b/0.png", "'b' has replaced, edited or reordered test"),
    ],
)
def test_a_change_is_refused_by_name(resume, source, target, complaint):
    Path("data", source).replace(Path("data", target))
    with pytest.raises(DataError, match=complaint):
        resume()


def test_the_loss_of_learnt_classes_is_told(resume):
    assert not any("images" in warning for warning in resume().warnings)
    for folder in ("train/a", "train/b", "test/b"):
        shutil.rmtree(Path("data", folder))
    *_, training, test = resume().warnings
    assert "training images of 'a', 'b' have changed or gone" in training
    assert "test images of 'b' have gone" in test


def test_a_better_split_and_a_repaired_image_change_nothing(resume):
    before = resume().dataset
    write(Path("data"), {"val/a/0.png": flat(0), "train/d/cut.png": flat(0)})
    after = resume().dataset
    assert after.train.checksums.tolist() == before.train.checksums.tolist()
    assert after.test.checksums.tolist() == before.test.checksums.tolist()


MISREAD_RUN = SETTINGS | {"learner": "dytox", "increment": 1, "epoch_scale": 0.004}


def test_a_stored_run_that_took_splits_for_classes_still_resumes(tmp_path, monkeypatch):
    """The first release saved it after the first of its two tasks. Never regenerate it."""
    monkeypatch.chdir(tmp_path)
    write_data(["Training", "Testing"], "abc")
    Path("run").mkdir()
    shutil.copy(FIXTURES / "misread-checkpoint-1.safetensors", Path("run", CHECKPOINT_FILE))
    with pytest.raises(Stop):
        run_in(Path("run"), StopAtEpoch(2), checkpoint_every=0, **MISREAD_RUN)
    assert sorted(run_in(Path("run"), **MISREAD_RUN)["class_names"]) == ["Testing", "Training"]

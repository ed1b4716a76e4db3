"""Pretrained weights in `tdmer run`: their input size, `--freeze`, and the warning."""

import pytest
import torch

import tdmer
from tdmer.experiment import read_finished
from tdmer.experiment._training._run import Run
from tests.experiment.test_learn import offline, photos  # noqa: F401
from tests.experiment.tiny import Stop, StopAtEpoch, run_in

PRETRAINED = {"backbone": "timm/test_resnet", "pretrained": True}  # made for 160 pixels


def test_photos_get_the_weights_size_and_small_images_are_enlarged(plan):
    def sizes(**changes):
        config = plan(**PRETRAINED | changes).config
        return config["image_size"], config["input_size"]

    folder = {"dataset": "folder", "data": photos("large", side=80, red=2, green=2), "memory": 4}
    assert sizes(**folder) == (160, None)
    assert sizes(**folder, image_size=48) == (48, None)
    assert sizes(**folder, pretrained=False) == (224, None)
    assert sizes() == (8, 160)

    backbone, seen = plan(**PRETRAINED).new_learner().model.backbone, []
    backbone.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    backbone(torch.zeros(2, 3, 8, 8))
    assert seen == [(2, 3, 160, 160)]


@pytest.mark.filterwarnings("ignore:.*wreck")
def test_a_run_that_began_without_enlarging_goes_on_without(tmp_path):
    settings = PRETRAINED | {"classes": 4, "checkpoint_every": 0}
    with pytest.raises(Stop):
        run_in(tmp_path / "run", StopAtEpoch(2), image_size=8, **settings)
    assert run_in(tmp_path / "run", **settings)["config"]["input_size"] is None


@pytest.mark.parametrize("learner", ["icarl", "der", "foster", "lucir", "latent", "acil"])
def test_freeze_keeps_every_weight_and_statistic_of_the_backbone(learner, plan):
    frozen = plan(**PRETRAINED, learner=learner, freeze=True, image_size=8, classes=4)
    run = Run(frozen)
    published = plan(**PRETRAINED, image_size=8).new_learner().model.backbone.state_dict()
    results = run.complete()
    backbones = [x for x in run.learner.modules() if type(x).__name__ == "TimmBackbone"]
    assert backbones and "wreck" not in str(frozen.warnings)
    for backbone in backbones:
        torch.testing.assert_close(backbone.state_dict(), published, rtol=0, atol=0)
    assert (results["tasks"][0]["updates"] == 0) == (learner == "acil")


def test_freeze_needs_weights_worth_keeping(plan):
    with pytest.raises(tdmer.SettingsError, match="add --pretrained"):
        plan(freeze=True)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"learner": "acil"}, True),
        ({"learner": "acil", "lr": 0.001}, False),
        ({"learner": "acil", "pretrained": False}, False),
        ({"learner": "latent"}, False),
        ({"learner": "simplecil"}, False),
    ],
)
def test_a_from_scratch_schedule_on_pretrained_weights_gets_a_warning(changes, warns, plan):
    warnings = plan(**PRETRAINED | changes, image_size=8).warnings
    assert any("rate of 0.1" in x and "--freeze" in x for x in warnings) == warns


def test_heads_are_stored_and_calibrated(tmp_path, monkeypatch):
    run_in(tmp_path / "run", learner="replay", classes=4, epoch_scale=0.05)
    monkeypatch.setattr("tdmer.experiment._model.fit_heads", None)
    images = tdmer.ReplayMemory._from_record(read_finished("run")[0].memory, "cpu").sample(20)[0]
    for classifier in ("nme", "ridge"):
        assert tdmer.load_model("run", classifier=classifier).scores(images).amax(1).mean() > 0.9

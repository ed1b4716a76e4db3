"""The count of a run's arithmetic."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tdmer.experiment._arithmetic import forward_in
from tdmer.experiment._loop import StageTrainer
from tdmer.experiment._work import RESNET32_IMAGE, metered
from tdmer.models._cifar_resnet import CifarResNet
from tests.experiment.tiny import assert_same_outcome, run_in


@pytest.mark.parametrize("may_fuse", [False, True])
def test_the_unit_is_torchs_count_for_resnet32_on_any_kernel(may_fuse):
    network, images = CifarResNet(5), torch.zeros(2, 3, 32, 32)
    with FlopCounterMode(display=False) as counter:
        network(images).sum().backward()
    with metered() as meter:
        forward_in("fp32", network, images, may_fuse).sum().backward()
    assert meter.multiply_adds == counter.get_total_flops() // 2 == 2 * RESNET32_IMAGE


def test_attention_is_counted():
    tokens = torch.zeros(1, 2, 5, 4)
    with metered() as meter:
        torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
    assert meter.multiply_adds == 2 * 2 * 5 * 5 * 4


@pytest.mark.parametrize("learner", ["icarl", "dytox++", "acil"])
def test_a_run_records_all_that_a_meter_around_it_sees(tmp_path, monkeypatch, learner):
    changes = {"learner": learner, "classes": 4, "codec": "raw", "rank": None, "max_error": None}
    counted = run_in(tmp_path / "counted", **changes)
    monkeypatch.setattr(StageTrainer, "image_cost", lambda *_: 0)
    with metered() as meter:
        monkeypatch.setattr("tdmer.experiment._run.Run._counting", lambda _: nullcontext())
        run_in(tmp_path / "watched", **changes)
    total = counted["arithmetic"]["multiply_adds"]
    assert total == sum(task["multiply_adds"] for task in counted["tasks"])
    assert total == pytest.approx(meter.multiply_adds, rel=0.005)
    assert counted["arithmetic"]["resnet32_images"] == round(total / RESNET32_IMAGE)


def test_the_counted_step_leaves_no_trace(tmp_path, monkeypatch):
    cost = StageTrainer.image_cost
    monkeypatch.setattr(StageTrainer, "image_cost", lambda *x: 0 * cost(*x))
    run_in(tmp_path / "probed", classes=4)
    monkeypatch.setattr(StageTrainer, "image_cost", lambda *_: 0)
    run_in(tmp_path / "plain", classes=4)
    assert_same_outcome(tmp_path / "probed", tmp_path / "plain")

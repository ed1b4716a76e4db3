import math
from types import SimpleNamespace

import pytest
import torch

from tdmer.learners._base import Task
from tdmer.learners._registry import LEARNERS
from tdmer.models._classifier import Outputs
from tdmer.models._registry import find_backbone

TASKS = [Task(0, 0, (9, 9)), Task(1, 2, (9, 9)), Task(2, 4, (9,))]


class Identity(torch.nn.Identity):
    feature_size = 2


def losses(learner, task, weights, labels, images=None):
    """The loss for logits whose softmax is proportional to `weights`."""
    (stage,) = learner.stages(task)
    outputs = Outputs(None, torch.tensor(weights).log())
    return stage.loss(outputs, SimpleNamespace(images=images, labels=torch.tensor(labels))).tolist()


@pytest.mark.parametrize("name", LEARNERS)
def test_the_first_task_is_plain_cross_entropy(name):
    found = losses(LEARNERS[name](Identity), TASKS[0], [[1.0, 3.0], [1.0, 1.0]], [1, 0])
    assert found == pytest.approx([math.log(4 / 3), math.log(2)])


def test_finetune_ignores_the_old_logits():
    found = losses(LEARNERS["finetune"](Identity), TASKS[1], [[50.0, 7.0, 1.0, 4.0]], [2])
    assert found == pytest.approx([math.log(5)])


def test_replay_uses_all_logits():
    found = losses(LEARNERS["replay"](Identity), TASKS[1], [[1.0, 2.0, 3.0, 4.0]] * 2, [0, 3])
    assert found == pytest.approx([math.log(10), math.log(2.5)])


def test_icarl_distils_at_temperature_two_without_rescaling():
    learner = LEARNERS["icarl"](Identity)
    learner.grow(TASKS[0])
    learner.model.head.weight.data = torch.eye(2)  # the teacher's logits are then its input
    learner.grow(TASKS[1])
    learner.model.head.weight.data.zero_()
    images = torch.tensor([[1.0, 9.0]] * 2).log()
    # Square roots: the teacher's 1 : 9 softens to 1 : 3, and the student's 4 : 1 to 2 : 1.
    distilled = -(math.log(2 / 3) / 4 + 3 * math.log(1 / 3) / 4)
    found = losses(learner, TASKS[1], [[4.0, 1.0, 2.0, 3.0]] * 2, [0, 2], images)
    assert found == pytest.approx([math.log(2.5) + distilled, math.log(5) + distilled])


@pytest.mark.parametrize(
    ("name", "task", "epochs_at_each_rate", "weight_decay"),
    [
        ("icarl", 0, [60, 60, 50, 30], 5e-4),
        ("icarl", 1, [80, 40, 50], 2e-4),
        ("replay", 1, [30, 20, 20], 2e-4),
        ("finetune", 2, [40, 30, 10], 2e-4),
    ],
)
@pytest.mark.parametrize("divisor", [1, 10])
def test_schedules(name, task, epochs_at_each_rate, weight_decay, divisor):
    (stage,) = LEARNERS[name](Identity).stages(TASKS[task])
    schedule = stage.schedule.scaled(1 / divisor)
    expected = [
        rate
        for rate, epochs in zip([1e-1, 1e-2, 1e-3, 1e-4], epochs_at_each_rate, strict=False)
        for _ in range(epochs // divisor)
    ]
    assert [schedule.learning_rate(e) for e in range(schedule.epochs)] == pytest.approx(expected)
    options = schedule.optimizer(stage.parameters()).defaults
    assert (options["momentum"], options["nesterov"]) == (0.9, False)
    assert options["weight_decay"] == weight_decay


def test_the_shortest_schedule_is_one_epoch_at_the_full_rate():
    schedule = LEARNERS["icarl"].first_schedule.scaled(0.001)
    assert (schedule.epochs, schedule.learning_rate(0)) == (1, 0.1)


@pytest.mark.parametrize("name", LEARNERS)
def test_growth_alone_rebuilds_a_learner_for_its_state_dict(name):
    original, rebuilt = (LEARNERS[name](lambda: find_backbone("resnet8")(3)) for _ in range(2))
    for task in TASKS:
        original.grow(task)
        rebuilt.grow(task)
    rebuilt.load_state_dict(original.state_dict())
    batch = SimpleNamespace(images=torch.randn(2, 3, 8, 8), labels=torch.tensor([4, 4]))
    first, second = (
        learner.stages(TASKS[2])[0].loss(learner(batch.images), batch)
        for learner in (original, rebuilt)
    )
    assert torch.equal(first, second)
    assert torch.equal(original(batch.images).logits, rebuilt(batch.images).logits)

"""BiC's loss and its bias correction."""

import math

import pytest
import torch
from pytest import approx

from tdmer.learners import Batch, BiC, Outputs, Setup, Task

TASKS = [Task(0, 0, (9, 9)), Task(1, 2, (9,)), Task(2, 3, (9, 9))]


class Identity(torch.nn.Identity):
    feature_size = 5


def grown(learner, task):
    """The uncorrected logits are the first entries of the input."""
    learner.grow(task)
    learner.model.head.weight.data = torch.eye(5)[: task.seen_classes]
    return learner


def in_second_task():
    return grown(grown(BiC(Setup(Identity, (3, 8, 8))), TASKS[0]), TASKS[1])


def biased_images(task, signal=1.0):
    """Twenty of each class, whose new logits are too large."""
    labels = torch.arange(task.seen_classes).repeat(20)
    noise = torch.randn(len(labels), 5, generator=torch.Generator().manual_seed(task.index))
    images = noise + signal * torch.eye(5)[labels]
    images[:, task.old_classes :] = 2 * images[:, task.old_classes :] + 3
    return images, labels


@torch.no_grad()
def calibrate(learner, task, images, labels):
    learner.calibrate(task, lambda: zip(images.split(7), labels.split(7), strict=True))
    return learner(images).logits


def test_the_fit_gives_the_new_classes_their_share_and_leaves_the_old_logits():
    learner = in_second_task()
    for task in TASKS[1:]:
        if task.index == 2:
            grown(learner, task)
        images, labels = biased_images(task)
        before, old = learner(images).logits, task.old_classes
        after = calibrate(learner, task, images, labels)
        share = task.new_classes / task.seen_classes
        assert before.softmax(1)[:, old:].sum(1).mean() > share + 0.2
        assert after.softmax(1)[:, old:].sum(1).mean().item() == approx(share, abs=1e-4)
        assert torch.equal(after[:, :old], before[:, :old])
        assert learner.model.scale[old:].tolist() == approx([0.5] * task.new_classes, abs=0.2)


def test_a_second_fit_in_one_task_builds_on_the_first():
    learner, held_out = in_second_task(), biased_images(TASKS[1])
    first = calibrate(learner, TASKS[1], *held_out)
    torch.testing.assert_close(calibrate(learner, TASKS[1], *held_out), first, atol=1e-3, rtol=0)


def test_separable_images_give_a_finite_fit():
    images, labels = biased_images(TASKS[1], signal=30)
    logits = calibrate(in_second_task(), TASKS[1], images, labels)
    assert logits.abs().max() < 1000
    assert torch.equal(logits.argmax(1), labels)


def test_nothing_is_fitted_without_old_images():
    images, labels = biased_images(TASKS[1])
    new = images[labels == 2]
    assert torch.equal(calibrate(in_second_task(), TASKS[1], new, labels[labels == 2]), new[:, :3])


def test_the_loss_mixes_entropy_with_distillation_from_the_corrected_teacher():
    learner = in_second_task()
    learner.model.scale[2], learner.model.shift[2] = 2, math.log(4)
    (stage,) = grown(learner, TASKS[2]).stages(TASKS[2])
    batch = Batch(torch.tensor([[1.0, 1, 3, 1, 1]]).log(), torch.tensor([4]), None)
    assert stage.network(batch.images).logits.exp()[0].tolist() == approx([1, 1, 36, 1, 1])
    # Square roots soften the teacher's 1 : 1 : 36 and the student's 1 : 4 : 9.
    taught = -(math.log(1 / 6) + math.log(2 / 6) + 6 * math.log(3 / 6)) / 8
    loss = stage.loss(Outputs(None, torch.tensor([[1.0, 4, 9, 1, 5]]).log()), batch)
    assert loss.item() == approx(2 / 5 * math.log(4) + 3 / 5 * taught)


@pytest.mark.parametrize(
    ("index", "nominal", "count"), [(0, 0, 0), (1, 200, 20), (1, 29, 2), (1, 30, 3), (1, 4, 1)]
)
def test_a_tenth_of_a_raw_memory_is_held_out_from_the_second_task(index, nominal, count):
    (stage,) = in_second_task().stages(Task(index, 2 * index, (9,), nominal_exemplars=nominal))
    assert stage.held_out == count

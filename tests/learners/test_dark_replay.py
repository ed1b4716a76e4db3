"""DER++'s loss, head and stored logits."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tdmer.learners import DERPlusPlus, Outputs, Setup, Task

FIRST, SECOND = Task(0, 0, (9, 9)), Task(1, 2, (9, 9))
LABELS = torch.tensor([2, 0, 3, 1, 2, 0, 3])
KINDS = torch.tensor([0, 1, 0, 2, 0, 2, 0], dtype=torch.int8)
IS_OLD = KINDS > 0
LOGITS, STORED = torch.randn(2, 7, 100, generator=torch.Generator().manual_seed(0))


class Identity(torch.nn.Identity):
    feature_size = 2


def build(classes=100, **options):
    return DERPlusPlus(Setup(Identity, (3, 8, 8), classes=classes), **options)


def mean_loss(logits, kinds=KINDS, task=SECOND, **options):
    (stage,) = build(**options).stages(task)
    batch = SimpleNamespace(labels=LABELS, kinds=kinds, logits=STORED.half())
    return stage.loss(Outputs(None, logits), batch).mean()


def test_each_term_is_a_mean_over_its_own_images():
    new, old = (F.cross_entropy(LOGITS[rows], LABELS[rows]) for rows in (~IS_OLD, IS_OLD))
    error = F.mse_loss(LOGITS[IS_OLD], STORED[IS_OLD].half().float())
    torch.testing.assert_close(mean_loss(LOGITS), new + 0.1 * error + 0.5 * old)


def test_the_gradient_of_the_squared_error():
    logits = LOGITS.clone().requires_grad_()
    mean_loss(logits, alpha=0.3, beta=0).backward()
    expected = 2 * 0.3 * (LOGITS - STORED.half())[IS_OLD] / (100 * 3)
    torch.testing.assert_close(logits.grad[IS_OLD], expected, rtol=1e-5, atol=0)


def test_a_batch_may_lack_exemplars_or_new_images():
    entropy, none = F.cross_entropy(LOGITS, LABELS), torch.zeros_like(KINDS)
    torch.testing.assert_close(mean_loss(LOGITS, none, FIRST), entropy)
    torch.testing.assert_close(mean_loss(LOGITS, none + 1, alpha=0), 0.5 * entropy)


def test_all_outputs_are_trained_and_stored_but_only_those_seen_are_scored():
    learner, images = build(classes=3), LOGITS[:, :2]
    for task, trained in ((FIRST, 3), (SECOND, 4)):  # --from can bring unplanned classes
        learner.grow(task)
        logits, outputs = learner.stages(task)[0].network(images).logits, learner(images)
        assert logits.shape == (7, trained)
        assert torch.equal(outputs.logits, logits[:, : task.seen_classes])
        torch.testing.assert_close(
            learner.exemplar_extras(outputs), {"logits": logits[:, :3].half()}, rtol=0, atol=0
        )


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_negative_weight_is_refused(name):
    with pytest.raises(ValueError, match="at least 0"):
        build(**{name: -1})

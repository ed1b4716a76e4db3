"""ER-ACE's masked loss."""

import torch
import torch.nn.functional as F

from tdmer.learners._er_ace import ERACE
from tests.rivals.parts import TASKS, batch_of, grown


def test_new_images_give_the_masked_rows_of_the_head_no_gradient():
    learner, batch = grown(ERACE), batch_of([2, 2, 2, 0, 3], kinds=[0, 0, 0, 1, 2])
    losses = learner.loss(TASKS[1], learner.model(batch.images), batch)
    (gradient,) = torch.autograd.grad(losses[:3].sum(), learner.model.head.weight)
    # Classes 0 and 3 come only as exemplars, and 4 and 5 are still to come.
    assert gradient.any(1).tolist() == [False, False, True, False, True, True]


def test_the_loss_is_the_mean_over_new_images_plus_the_mean_over_exemplars():
    learner, batch = grown(ERACE), batch_of([2, 3, 2, 0, 1], kinds=[0, 0, 0, 1, 2])
    outputs = learner.model(batch.images)
    new = F.cross_entropy(outputs.logits[:3, 2:], batch.labels[:3] - 2)
    replayed = F.cross_entropy(outputs.logits[3:], batch.labels[3:])
    torch.testing.assert_close(learner.loss(TASKS[1], outputs, batch).mean(), new + replayed)
    assert learner(batch.images).logits.shape == (5, 4)

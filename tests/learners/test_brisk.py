"""The brisk learner and its optimiser."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from pytest import approx

from tdmer.learners import Brisk, Outputs, Setup, Task
from tdmer.learners._muon import Muon, orthogonalise
from tdmer.models import CifarResNet

FIRST = Task(0, 0, (50, 50))
SECOND = Task(1, 2, (40, 40), exemplars={0: (4, 6), 1: (0, 20)})


class Batch(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor


def brisk(**options):
    return Brisk(Setup(lambda: CifarResNet(1), (3, 16, 16)), **options)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
def test_orthogonalising_evens_the_singular_values_and_keeps_the_vectors(shape):
    left, _, right = torch.linalg.svd(random(*shape), full_matrices=False)
    matrix = left * torch.logspace(0, 1.3, min(shape)) @ right
    core = left.T @ orthogonalise(matrix[None])[0] @ right.T
    values = core.diagonal()
    torch.testing.assert_close(core, values.diag(), atol=1e-4, rtol=0)
    assert values.norm() == approx(1, abs=1e-4)
    assert values.max() < 2 * values.min()


@pytest.mark.parametrize("rank", [1, 5, 64])
def test_orthogonalising_is_the_plain_iteration_even_for_a_matrix_of_low_rank(rank):
    matrix = random(64, rank) @ random(rank, 576)
    x = matrix.double() / matrix.norm()
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    assert (orthogonalise(matrix[None])[0] - x / x.norm()).norm() < 2e-3


def test_muon_turns_a_convolution_by_the_rate_and_gives_the_rest_to_adam():
    filters, bias = torch.nn.Parameter(random(8, 4, 3, 3)), torch.nn.Parameter(torch.zeros(2))
    before, slope = filters.detach().clone(), random(8, 36).view_as(filters)

    def closure():
        (1000 * (filters * slope).sum() + 7 * (bias[0] - bias[1])).backward()

    Muon([filters, bias], 0.05).step(closure)
    step = filters.detach() - before
    assert filters.norm().item() == approx(before.norm().item())
    assert (step.norm() / before.norm()).item() == approx(0.05, rel=0.02)
    assert torch.cosine_similarity(step.flatten(), slope.flatten(), dim=0) < -0.9
    assert bias.tolist() == approx([-0.05, 0.05])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_padding_small_convolutions_into_one_batch_changes_no_step(gpu_device, layout):
    shapes = (16, 3, 3, 3), (32, 16, 1, 1), (16, 16, 3, 3), (80, 8, 1, 1), (16, 16, 3, 3)

    def trained(device):
        filters = [random(*x).to(device, memory_format=layout).requires_grad_() for x in shapes]
        optimizer = Muon(filters, 0.05)
        for _ in range(2):
            optimizer.step(
                lambda: sum(x.sin().sum() * n for n, x in enumerate(filters, 1)).backward()
            )
        return [x.detach().cpu() for x in filters]

    torch.testing.assert_close(trained(gpu_device), trained("cpu"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("task", "epochs", "peak"), [(FIRST, 40, 0.03), (SECOND, 14, 0.0235)])
def test_both_stages_share_one_rise_and_fall(task, epochs, peak):
    small, full = (stage.schedule for stage in brisk().stages(task))
    assert (small.epochs, small.epochs + full.epochs) == (epochs * 3 // 4, epochs)
    assert small.learning_rate(0) == approx(0.2 * peak, rel=0.01)
    assert small.learning_rate(epochs / 20) == approx(peak, rel=0.01)
    assert small.learning_rate(small.epochs) == full.learning_rate(0)
    assert full.learning_rate(full.epochs) == 0


def test_a_task_always_ends_on_images_of_full_size():
    small, full = brisk().stages(SECOND)
    assert small.mix(Batch(random(2, 3, 16, 12), None)).images.shape == (2, 3, 12, 9)
    assert full.mix is None
    assert [x.schedule.scaled(0.001).epochs for x in (small, full)] == [0, 1]
    assert [x.name for x in brisk(small_share=0).stages(SECOND)] == ["train"]


@pytest.mark.parametrize(("weight", "shares"), [(1, [10, 20, 40, 40]), (0, [1, 1, 1, 1])])
def test_even_logits_stand_for_the_pools_own_shares(weight, shares):
    outputs, batch = Outputs(logits=torch.zeros(4, 4), features=None), Batch(None, torch.arange(4))
    loss = brisk(prior_weight=weight, smoothing=0).stages(SECOND)[0].loss(outputs, batch)
    assert loss.neg().exp().tolist() == approx([x / sum(shares) for x in shares])


@pytest.mark.parametrize("option", [{"muon_rate": 0}, {"small_share": 1}, {"smoothing": -0.1}])
def test_options_out_of_range_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        brisk(**option)


def test_more_images_of_known_classes_are_counted_with_their_exemplars():
    exemplars = SECOND.exemplars | {2: (0, 10), 3: (0, 10)}
    again = replace(SECOND, exemplars=exemplars, revisited={0: 30, 3: 20})
    outputs, batch = Outputs(logits=torch.zeros(4, 4), features=None), Batch(None, torch.arange(4))
    loss = brisk(smoothing=0).stages(again)[0].loss(outputs, batch)
    assert loss.neg().exp().tolist() == approx([0.4, 0.2, 0.1, 0.3])

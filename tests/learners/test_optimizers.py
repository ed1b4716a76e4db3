import torch
from pytest import approx

from tdmer.learners import CosineAdamW, Overridden, SteppedSGD


def step(schedule, values, loss_of):
    """One step over scalar parameters: its loss, the points it visited, and where it ended."""
    weights = [torch.nn.Parameter(torch.tensor(value)) for value in values]
    optimizer = schedule.optimizer(iter(weights))
    visited = []

    def closure():
        visited.append([weight.item() for weight in weights])
        optimizer.zero_grad()
        loss = loss_of(*weights)
        loss.backward()
        return loss.detach()

    return optimizer.step(closure).item(), visited, [weight.item() for weight in weights]


def test_clipping_bounds_each_entry_before_weight_decay():
    schedule = SteppedSGD(1, weight_decay=0.5, gradient_limit=5)
    loss, visited, end = step(schedule, [2.0, 2.0, 2.0], lambda a, b, c: 9 * a + 3 * b - 7 * c)
    assert (loss, len(visited)) == (10, 1)
    assert end == approx([2 - 0.1 * (5 + 1), 2 - 0.1 * (3 + 1), 2 - 0.1 * (-5 + 1)])


def test_adaptive_sam_steps_from_the_start_with_the_gradient_uphill():
    schedule = CosineAdamW(1, 0.01, 0.01, weight_decay=0, sharpness_radius=3)
    # At (1, −2) the gradient is (3, 2), so wg = (3, −4) and w²g/‖wg‖ = (0.6, 1.6).
    loss, visited, end = step(schedule, [1.0, -2.0], lambda a, b: 3 * a - b**2 / 2)
    assert loss == 1
    assert visited == [[1, -2], approx([2.8, 2.8])]
    # Adam's first step is the rate times the gradient's sign, which for b has turned uphill.
    assert end == approx([0.99, -1.99])


def test_a_fixed_rate_and_length_outlast_milestones_and_scaling():
    stepped = SteppedSGD(4, weight_decay=0, milestones=(1,))
    schedule = Overridden(stepped, fixed_rate=0.3, fixed_epochs=7).scaled(0.5)
    assert [schedule.learning_rate(epoch) for epoch in range(schedule.epochs)] == [0.3] * 7

"""The training loop, which every stage of every learner goes through."""

import math

import torch
from torch import Tensor, optim

from tdmer.data._pool import Batch, Pool
from tdmer.experiment._errors import DivergenceError
from tdmer.experiment._monitor import Monitor
from tdmer.experiment._seeds import derive_seed, seeded
from tdmer.experiment._settings import Settings
from tdmer.learners._base import Stage, Task


def train_stage(
    task: Task,
    stage: Stage,
    pool: Pool,
    epoch_length: int,
    settings: Settings,
    device: torch.device,
    monitor: Monitor,
) -> int:
    """Train for all the stage's epochs and return the number of updates.

    An epoch depends only on the network, the optimiser and its own number: its learning rate
    and all its randomness are derived afresh.
    """
    schedule = stage.schedule.scaled(settings.epoch_scale)
    optimizer = schedule.optimizer(stage.parameters())
    kind_weights = torch.tensor([1.0, settings.lambda1, settings.lambda2], device=device)
    stage.network.train()
    updates = 0
    for epoch in range(schedule.epochs):
        monitor.epoch_started(task, stage, epoch, schedule.epochs)
        for group in optimizer.param_groups:
            group["lr"] = schedule.learning_rate(epoch)
        place = (settings.seed, task.index, stage.name, epoch)
        generator = torch.Generator().manual_seed(derive_seed(*place, "batches"))
        loss_sum = torch.zeros((), device=device)
        with seeded(derive_seed(*place, "layers"), device):
            for batch in pool.epoch(epoch_length, settings.batch_size, generator):
                loss = train_step(stage, optimizer, batch, kind_weights)
                loss_sum.add_(loss, alpha=len(batch.labels))
                updates += 1
                monitor.step_finished(len(batch.labels))
        mean_loss = loss_sum.item() / epoch_length  # the epoch's only wait for the device
        if not math.isfinite(mean_loss):
            raise DivergenceError(
                f"the loss became {mean_loss} in task {task.index + 1}, epoch {epoch + 1}"
            )
        monitor.epoch_finished(mean_loss)
    optimizer.zero_grad()
    return updates


def train_step(
    stage: Stage, optimizer: optim.Optimizer, batch: Batch, kind_weights: Tensor
) -> Tensor:
    """One update on the mean of the images' losses, each weighted by its kind."""
    losses = stage.loss(stage.network(batch.images), batch)
    loss = (losses * kind_weights[batch.kinds.long()]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()

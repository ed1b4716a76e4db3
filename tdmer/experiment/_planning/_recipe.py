"""The user's changes to a learner's schedules: their length, rate, decay and optimiser."""

from dataclasses import dataclass, replace

from tdmer.learners import OPTIMIZERS, Overridden, Stage, uses_optimizer


@dataclass(frozen=True)
class Recipe:
    """Each field is the setting of its name. None keeps what the learner chose."""

    epoch_scale: float = 1.0
    epochs: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    optimizer: str | None = None

    def apply(self, stages: list[Stage]) -> list[Stage]:
        """One task's stages, which keep their proportions of epochs and of rates."""
        scale = self.epoch_scale
        if self.epochs is not None:
            scale = self.epochs / max(1, sum(stage.schedule.epochs for stage in stages))
        is_swapped = self.optimizer and not all(
            uses_optimizer(x.schedule, self.optimizer) for x in stages
        )
        optimizer = self.optimizer if is_swapped else None
        rate = self.lr or (OPTIMIZERS[optimizer].usual_rate if optimizer else None)
        factor = rate / (max(map(_highest_rate, stages), default=0) or 1) if rate else 1.0

        def changed(stage: Stage) -> Stage:
            schedule = stage.schedule.scaled(scale)
            if rate or self.weight_decay is not None:
                schedule = Overridden(schedule, factor, self.weight_decay, optimizer)
            return replace(stage, schedule=schedule)

        return [changed(stage) for stage in stages]


def _highest_rate(stage: Stage) -> float:
    steps = range(stage.schedule.epochs * stage.rate_changes)
    return max((stage.learning_rate(*divmod(x, stage.rate_changes)) for x in steps), default=0)

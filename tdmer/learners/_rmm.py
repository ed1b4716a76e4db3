"""RMM (Liu et al., 2021) with a fixed policy, in bytes. It is mixed into any learner."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdmer.learners._base import Learner, Setup, Task, TaskImages


class RMM(Learner):
    """Trades new images for exemplars, and gives more bytes to the classes that are harder.

    Each option has one rate for every task, or a list of rates by task whose last one repeats. A
    rate is at least 0 and below 1.

    New images are charged at their raw size, with any codec. If the smallest share cannot hold an
    exemplar, all classes get equal shares. For FOSTER, PyCIL exchanges [0.3, 0.3, 0.3, 0.4].

    With both rates at 0, the run is the host's. The RMM authors' own code was not found.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        rmm_exchange: float | Sequence[float] = (0.8, 0.8, 0.6),
        rmm_skew: float | Sequence[float] = (0.0, 0.0, 0.1),
        **options: Any,
    ) -> None:
        super().__init__(setup, **options)
        self._exchanges = _as_rates("rmm_exchange", rmm_exchange)
        self._skews = _as_rates("rmm_skew", rmm_skew)

    def forgone_share(self, task: Task) -> float:
        return _rate_of(task, self._exchanges)

    def exemplar_shares(self, task: Task, images: TaskImages) -> Sequence[float]:
        """1 + c for the half of the classes with the higher entropy, and 1 − c for the other."""
        skew, half = _rate_of(task, self._skews), task.new_classes // 2
        shares = torch.ones(task.new_classes, dtype=torch.float64)
        if skew and half:
            easiest_first = self._mean_entropies(task, images).argsort(stable=True)
            shares[easiest_first[:half]], shares[easiest_first[-half:]] = 1 - skew, 1 + skew
        return shares.tolist()

    def _mean_entropies(self, task: Task, images: TaskImages) -> Tensor:
        """Of the network's predictions, for each new class."""
        network = halves.back if task.on_maps and (halves := self.halves()) else self
        batches = [
            (torch.special.entr(network(inputs).logits.softmax(1)).sum(1).cpu(), labels.cpu())
            for inputs, labels in images()
        ]
        entropies, labels = (torch.cat(column) for column in zip(*batches, strict=True))
        return torch.stack([entropies[labels == label].mean() for label in task.labels])

    def objection(self, config: Mapping[str, Any]) -> str | None:
        if any(self._skews) and not self.herds_exemplars:
            return (
                f"rmm ranks classes with a trained network, which {config['learner']} lacks when "
                "it chooses exemplars; give --option rmm_skew=0"
            )
        return super().objection(config)


def _as_rates(name: str, value: float | Sequence[float]) -> tuple[float, ...]:
    rates = tuple(value) if isinstance(value, Sequence) else (value,)
    if not rates or not all(type(rate) in (int, float) and 0 <= rate < 1 for rate in rates):
        raise ValueError(f"{name} must be a number in [0, 1) or a list of them, not {value!r}")
    return rates


def _rate_of(task: Task, rates: tuple[float, ...]) -> float:
    return rates[min(task.index, len(rates) - 1)]

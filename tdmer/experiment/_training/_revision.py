"""A run whose one task is learnt from an earlier run's memory, and scored on its archive."""

import time
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from tdmer.data import CHECKSUM, FILE, Shard, remembered_images
from tdmer.experiment._planning import load_weights
from tdmer.experiment._training._archive import GUESS, MAPS, SCORE, has_flat_maps
from tdmer.experiment._training._exemplars import features_and_extras
from tdmer.experiment._training._pools import make_pool
from tdmer.experiment._training._run import Run
from tdmer.memory import ReplayMemory


class Revision(Run):
    def start_from(
        self,
        memory: ReplayMemory,
        archive: ReplayMemory,
        weights: Mapping[str, Tensor] | None,
        is_stale: bool,
    ) -> None:
        """`weights` are the earlier learner's, or None to keep the published ones.

        Their head is of no use if it `is_stale`, because its classes or images have changed.
        """
        assert self.plan.budget is not None
        memory.resize(**self.plan.budget.keywords())
        self.memory = ReplayMemory._from_record(memory._to_record(), self.plan.device)
        self.archive, self._weights, self._is_stale = archive, weights, is_stale or weights is None

    def learn_next_task(self) -> None:
        plan, task, self._task_started = self.plan, self._current_task(), time.monotonic()
        assert self.memory is not None and self.archive is not None
        self._grow(task)
        self.monitor.work_planned(self._remaining_work())
        if self._weights is None:
            self._renew_extras(self.memory, self.archive)
        else:
            is_new = self._is_stale or plan.fits_to_extras
            kept = {x: y for x, y in self._weights.items() if not (is_new and _is_head(x))}
            load_weights(self.learner, self.learner.state_dict() | kept, plan.network.learner)
        if self._is_stale and (stages := self._remaining_stages(task)):
            self._train(task, stages, make_pool(plan, task, None, self.memory))
        self._fit_to_extras(task, self.memory)
        self._finish_task(self._current_task())

    def _renew_extras(self, memory: ReplayMemory, archive: ReplayMemory) -> None:
        """Replace all that the earlier network had computed from the images."""
        plan, extras = self.plan, _kept(memory, FILE, CHECKSUM)
        tests = _kept(archive, FILE, CHECKSUM, GUESS, SCORE)
        if plan.extras:
            maps = self._maps(remembered_images(memory, plan.device), Shard())
            _, *rows = features_and_extras(plan, self.learner, maps, Shard())
            extras |= dict(zip(plan.extras, rows, strict=True))
        memory._replace_extras(extras)
        if has_flat_maps(plan):
            maps = self._maps(remembered_images(archive, plan.device), Shard())
            tests[MAPS] = maps.read(np.arange(len(maps))).half()
            room = max(map(sum, archive.counts().values())) * tests[MAPS][0].nbytes
            archive.resize(bytes_per_class=(archive.bytes_per_class or 0) + room)
        archive._replace_extras(tests)


def _is_head(name: str) -> bool:
    return name.startswith(("head.", "model.head."))


def _kept(memory: ReplayMemory, *names: str) -> dict[str, Tensor]:
    extras = memory.get_extras(range(len(memory)))
    return {name: extras[name] for name in names}

"""Learners by name."""

from tdmer.learners._base import Learner
from tdmer.learners._finetune import Finetune
from tdmer.learners._icarl import ICaRL
from tdmer.learners._replay import Replay

LEARNERS: dict[str, type[Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "icarl": ICaRL,
}

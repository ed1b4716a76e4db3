"""Learners by name."""

from collections.abc import Callable
from inspect import isabstract
from typing import Any, TypeVar

from tdmer.learners._aanets import AANets
from tdmer.learners._base import Learner
from tdmer.learners._baselines import WA, Finetune, ICaRL, Joint, LwF, Replay
from tdmer.learners._bic import BiC
from tdmer.learners._brisk import Brisk
from tdmer.learners._closed_form import ACIL, DSAL, Probe, RanPAC, SimpleCIL
from tdmer.learners._cosine import LUCIR, PODNet
from tdmer.learners._der import DER, MEMO
from tdmer.learners._duplets import Duplets
from tdmer.learners._dytox import DyTox, DyToxPlus, DyToxPlusPlus
from tdmer.learners._experience_replay import ERACE, DERPlusPlus
from tdmer.learners._foster import FOSTER
from tdmer.learners._gdumb import GDumb
from tdmer.learners._latent import Latent
from tdmer.learners._learnt_masks import LearntMasks
from tdmer.learners._mae_cil import MAECIL
from tdmer.learners._mnemonics import Mnemonics
from tdmer.learners._rmm import RMM
from tdmer.ops import check_plugin_name

LEARNERS: dict[str, type[Learner]] = {
    "finetune": Finetune,
    "replay": Replay,
    "icarl": ICaRL,
    "lwf": LwF,
    "wa": WA,
    "der": DER,
    "memo": MEMO,
    "foster": FOSTER,
    "lucir": LUCIR,
    "podnet": PODNet,
    "dytox": DyTox,
    "dytox+": DyToxPlus,
    "dytox++": DyToxPlusPlus,
    "acil": ACIL,
    "ds-al": DSAL,
    "joint": Joint,
    "brisk": Brisk,
    "bic": BiC,
    "der++": DERPlusPlus,
    "latent": Latent,
    "probe": Probe,
    "simplecil": SimpleCIL,
    "ranpac": RanPAC,
    "er-ace": ERACE,
    "gdumb": GDumb,
    "aanets": AANets,
    "mae-cil": MAECIL,
}
_BUILT_IN = frozenset(LEARNERS)

# Methods that are mixed into any learner, by their switch or their codec. Each wraps those below.
ADDONS: dict[str, Any] = {
    "rmm": RMM,
    "duplets": Duplets,
    "mnemonics": Mnemonics,
    "cim-learnt": LearntMasks,
}

L = TypeVar("L", bound=type[Learner])


def register_learner(name: str) -> Callable[[L], L]:
    """Make a decorator that registers your own learner under a name.

    Put `@tdmer.register_learner("NAME")` above a subclass of `tdmer.learners.Learner`. Then call
    `tdmer.run(learner="NAME")`, or give `--plugin FILE.py --learner NAME` on the command line.

    Args:
        name: Up to 64 letters, digits and characters from `_.+-`. Registering the same name again
            replaces your earlier learner.

    Returns:
        The class decorator. It raises TypeError for a class that is not a complete `Learner`.

    Raises:
        ValueError: The name is malformed, or is reserved for a built-in learner.
    """
    check_plugin_name(name, "learner")
    if name in _BUILT_IN:
        raise ValueError(f"The learner {name!r} is built in. Choose another name.")

    def register(learner: L) -> L:
        _check_complete(learner)
        LEARNERS[name] = learner
        return learner

    return register


def _check_complete(learner: Any) -> None:
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise TypeError(
            f"A learner must be a subclass of tdmer.learners.Learner, and {learner!r} is not."
        )
    needed = ["uses_memory", *(["later_schedule"] if learner.stages is Learner.stages else [])]
    missing = [member for member in needed if not hasattr(learner, member)]
    if isabstract(learner):
        missing += sorted(learner.__abstractmethods__)
    if missing:
        raise TypeError(f"{learner.__name__} lacks {' and '.join(missing)}.")

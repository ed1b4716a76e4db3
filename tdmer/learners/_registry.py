"""Learners by name."""

from tdmer.learners._acil import ACIL, DSAL
from tdmer.learners._base import Learner
from tdmer.learners._der import DER
from tdmer.learners._dytox import DyTox, DyToxPlus, DyToxPlusPlus
from tdmer.learners._finetune import Finetune
from tdmer.learners._foster import FOSTER
from tdmer.learners._icarl import ICaRL
from tdmer.learners._joint import Joint
from tdmer.learners._lucir import LUCIR
from tdmer.learners._lwf import LwF
from tdmer.learners._memo import MEMO
from tdmer.learners._podnet import PODNet
from tdmer.learners._replay import Replay
from tdmer.learners._wa import WA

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
}

"""The learners, and all that a new one is written with. See docs/guides/extending.md.

Only the names in `__all__` are public. The others are for the other packages of tdmer.
"""

from tdmer.learners._aanets import AANets
from tdmer.learners._base import (
    POOLS,
    EpochEnd,
    Learner,
    RawExemplars,
    Sampler,
    Setup,
    Stage,
    Task,
    TaskImages,
    boundary_hook,
    combined,
    first_task_loss,
    overrides,
)
from tdmer.learners._baselines import WA, Finetune, ICaRL, Joint, LwF, Replay
from tdmer.learners._bic import BiC
from tdmer.learners._brisk import Brisk
from tdmer.learners._closed_form import ACIL, DSAL, Probe, RanPAC, SimpleCIL
from tdmer.learners._cosine import LUCIR, PODNet
from tdmer.learners._der import DER, MEMO
from tdmer.learners._dytox import DyTox, DyToxPlus, DyToxPlusPlus
from tdmer.learners._experience_replay import ERACE, DERPlusPlus
from tdmer.learners._foster import BOOSTING_BETA, COMPRESSION_BETA, COMPRESSION_SCHEDULE, FOSTER
from tdmer.learners._gdumb import GDumb
from tdmer.learners._latent import Latent
from tdmer.learners._losses import distillation
from tdmer.learners._mae_cil import MAECIL
from tdmer.learners._registry import ADDONS, LEARNERS, register_learner
from tdmer.learners._schedule import (
    OPTIMIZERS,
    CosineAdamW,
    CosineSGD,
    Overridden,
    Schedule,
    SteppedSGD,
    uses_optimizer,
)
from tdmer.models import Classifier, Frozen, Halves, Outputs
from tdmer.ops import Batch

__all__ = [
    "ACIL",
    "DER",
    "DSAL",
    "ERACE",
    "FOSTER",
    "LUCIR",
    "MAECIL",
    "MEMO",
    "WA",
    "AANets",
    "Batch",
    "BiC",
    "Brisk",
    "Classifier",
    "CosineAdamW",
    "CosineSGD",
    "DERPlusPlus",
    "DyTox",
    "DyToxPlus",
    "DyToxPlusPlus",
    "EpochEnd",
    "Finetune",
    "Frozen",
    "GDumb",
    "Halves",
    "ICaRL",
    "Joint",
    "Latent",
    "Learner",
    "LwF",
    "Outputs",
    "PODNet",
    "Probe",
    "RanPAC",
    "RawExemplars",
    "Replay",
    "Sampler",
    "Schedule",
    "Setup",
    "SimpleCIL",
    "Stage",
    "SteppedSGD",
    "Task",
    "TaskImages",
    "distillation",
]

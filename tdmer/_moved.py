"""Leads pickle from the modules of earlier releases to those that hold their classes now.

A pickle names each class by its module. A released module that is merged or renamed therefore
needs a line here, if users can reach an instance of one of its classes.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FORMER_NAMES = {
    "codecs._registry": "codecs._custom",
    "experiment": "experiment._training",
    "experiment._checkpoint": "experiment._store._lineage",
    "experiment._evaluation": "experiment._training._calibration",
    "learners._aanets": "models._aggregated",
    "learners._base": "learners._combining",
    "learners._baselines": """learners._finetune learners._icarl learners._joint learners._lwf
        learners._replay learners._wa""",
    "learners._closed_form": "learners._acil",
    "learners._cosine": "learners._lucir learners._podnet",
    "learners._der": "learners._memo",
    "learners._experience_replay": "learners._dark_replay learners._er_ace",
    "learners._schedule": "learners._optimizers",
    "memory._batches": "memory._dataset",
    "models._classifier": "models._cosine models._expanding models._proxy_classifier",
    "models._closed_form": """models._analytic models._feature_heads experiment._training._heads
        experiment._training._ridge""",
    "models._freezing": "models._steady_norms",
    "models._resnets": "models._cifar_resnet models._staged",
    "models._transformers": "models._convit models._masked_transformer models._token_transformer",
    "ops._batch": "ops._augment",
    "ops._cp": "ops._factors",
}
_HOMES = {
    f"tdmer.{former}": f"tdmer.{home}"
    for home, names in _FORMER_NAMES.items()
    for former in names.split()
}


class _FormerModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__])
        vars(module).update({k: x for k, x in vars(home).items() if not k.startswith("__")})


def find_former_modules() -> None:
    """Python asks this finder last, so it never hides a module that exists."""
    sys.meta_path.append(_FormerModules())

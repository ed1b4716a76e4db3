"""Every setting of a run. The command's flags and the keys of a TOML file come from here."""

import math
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields
from typing import Any, get_args

from tdmer.codecs._registry import CODECS
from tdmer.data._registry import DATASETS
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.learners._registry import LEARNERS

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LARGEST_SEED = 2**32 - 1


def _setting(
    default: object,
    group: str,
    description: str,
    *,
    within: tuple[float, float] | None = None,
    among: Collection[str] | None = None,
) -> Any:
    metadata = {"group": group, "description": description, "within": within, "among": among}
    return field(default=default, metadata=metadata)


def _at_least(lowest: float) -> tuple[float, float]:
    return lowest, math.inf


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are the paper's iCaRL with CP exemplars on CIFAR-100, Base0 Inc10."""

    dataset: str = _setting("cifar100", "Data", "Data set", among=DATASETS)
    data: str | None = _setting(
        None, "Data", "Folder that holds the data set; without it, CIFAR-100 is fetched into ./data"
    )
    image_size: int | None = _setting(
        None, "Data", "Side of an image in pixels; the data set's own", within=_at_least(1)
    )
    classes: int | None = _setting(
        None, "Data", "Learn only this many classes, the first of the order", within=_at_least(1)
    )
    base: int = _setting(
        0, "Data", "Classes in the first task; 0 makes it like the others", within=_at_least(0)
    )
    increment: int = _setting(10, "Data", "Classes in each later task", within=_at_least(1))
    class_order: int = _setting(
        1993, "Data", "Seed of the order of the classes", within=(0, _LARGEST_SEED)
    )

    memory: int | str | None = _setting(
        None, "Memory", "Budget in raw images (2000, the default) or in bytes (6MiB)"
    )
    memory_per_class: int | str | None = _setting(
        None, "Memory", "Budget for each class instead, in raw images (20) or in bytes (60KiB)"
    )
    codec: str = _setting("cp", "Memory", "How exemplars are stored", among=CODECS)
    rank: int = _setting(12, "Memory", "Rank R of the CP codec", within=_at_least(1))
    raw_fraction: float = _setting(
        0.2, "Memory", "Share ε of the bytes that holds herded raw images", within=(0, 1)
    )
    max_error: float = _setting(
        0.07, "Memory", "Largest relative error τ of a coded exemplar", within=_at_least(0)
    )

    learner: str = _setting("icarl", "Training", "Learner", among=LEARNERS)
    backbone: str = _setting("resnet32", "Training", "A CIFAR ResNet of depth 6n + 2")
    epoch_scale: float = _setting(
        1.0, "Training", "Factor on every epoch count and milestone", within=(0.001, 1000)
    )
    batch_size: int = _setting(128, "Training", "Images in a step", within=_at_least(1))
    adaptive_share: float = _setting(
        0.1, "Training", "Share of new images whose decoded copies join each epoch", within=(0, 1)
    )
    lambda1: float = _setting(1.0, "Training", "Loss weight of a raw exemplar", within=_at_least(0))
    lambda2: float = _setting(
        1.0, "Training", "Loss weight of a coded exemplar", within=_at_least(0)
    )
    equal_updates: bool = _setting(
        False, "Training", "Draw only as many images an epoch as a raw memory would give"
    )

    seed: int = _setting(
        1, "Run", "Seed of the weights, batches and exemplars", within=(0, _LARGEST_SEED)
    )
    device: str = _setting("auto", "Run", "cpu, cuda, cuda:1, or auto for a GPU if there is one")
    out: str | None = _setting(
        None, "Run", "Folder for results.json; by default one under ./runs named after the run"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        if self.memory is not None and self.memory_per_class is not None:
            raise SettingsError("memory and memory_per_class are both set; give only one")


def value_types(setting: Field[Any]) -> tuple[type, ...]:
    """The types that a setting takes, None aside."""
    options: tuple[Any, ...] = get_args(setting.type) or (setting.type,)
    return tuple(option for option in options if option is not type(None))


def _checked(setting: Field[Any], value: Any) -> object:
    if value is None and setting.default is None:
        return None
    types = value_types(setting)
    if float in types and type(value) is int:
        value = float(value)
    if type(value) not in types or (isinstance(value, float) and not math.isfinite(value)):
        expected = " or ".join(_TYPE_NAMES[option] for option in types)
        raise SettingsError(f"{setting.name} must be {expected}, not {value!r}")
    if setting.metadata["among"] is not None:
        require_known(setting.name, value, setting.metadata["among"])
    if setting.metadata["within"] is not None:
        lowest, highest = setting.metadata["within"]
        if not lowest <= value <= highest:
            allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise SettingsError(f"{setting.name} must be {allowed}, not {value}")
    return value

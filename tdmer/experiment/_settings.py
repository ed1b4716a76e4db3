"""Every setting of a run. The command's flags and the keys of a TOML file come from here."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from tdmer.codecs._registry import CODECS
from tdmer.data._policies import POLICIES
from tdmer.data._registry import DATASETS
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.experiment._options import CODEC_SETTINGS, TYPE_NAMES, arguments_of, resolve_options
from tdmer.experiment._paths import run_folder, user_path
from tdmer.learners._registry import LEARNERS
from tdmer.models._staged import Stem

AUTO = "auto"
DIALS = CODEC_SETTINGS  # a built-in codec has at most one, which a ratio can choose

_TYPE_NAMES = TYPE_NAMES | {list: "a list", dict: "a table of names and values"}
# No stored file names these. So none can make tdmer run a plugin.
_FREE_TO_CHANGE = (
    "out",
    "checkpoint_every",
    "workers",
    "compile",
    "cuda_graphs",
    "tensorboard",
    "plugins",
)
_EXTENSIBLE = ("learner", "codec")
_HOW_TO_REGISTER = "One of your own needs @tdmer.register_{}, and --plugin FILE.py in a command"
_IN_BRACKETS = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]")  # [a,b], but not [a]x,y[b]
_LARGEST_SEED = 2**32 - 1


class _CodecNames(Collection[str]):
    """Follows the registry, which plugins add to."""

    def __contains__(self, name: object) -> bool:
        return name == AUTO or name in CODECS

    def __iter__(self) -> Iterator[str]:
        return iter((AUTO, *CODECS))

    def __len__(self) -> int:
        return 1 + len(CODECS)


def _setting(
    default: object,
    group: str | None,  # None for a setting without a flag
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
    """The defaults are the paper's iCaRL on CIFAR-100, Base0 Inc10."""

    dataset: str = _setting("cifar100", "Data", "Data set", among=DATASETS)
    data: str | None = _setting(
        None, "Data", "Folder that holds the data set; without it, CIFAR-100 is fetched into ./data"
    )
    labels: str | None = _setting(
        None, "Data", "Table, such as a CSV file, that gives each image file's label"
    )
    label_column: int | str | None = _setting(
        None, "Data", "Name or number of the labels' column in a table or in Parquet files"
    )
    class_depth: int | None = _setting(
        None, "Data", "Level of nested folders that names the classes; 1", within=(1, 100)
    )
    test_split: str | None = _setting(
        None, "Data", "Split to test on, if the data has several; val before test"
    )
    from_run: str | None = _setting(
        None, "Data", "Finished run to teach the classes of --data, without its old images"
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
    class_order: int | str | list = _setting(  # noqa: RUF009
        1993, "Data", "Seed of the order of the classes, or their names or numbers with commas"
    )
    holdout: float = _setting(
        0.2,
        "Data",
        "Share of each class kept for testing, if the data has no test images",
        within=(0.001, 0.999),
    )
    validation: float | None = _setting(
        None,
        "Data",
        "Share of the training images to hold out and score on, instead of the test images",
        within=(0.001, 0.999),
    )
    skip_damaged: bool = _setting(False, "Data", "Leave out damaged images instead of stopping")
    stream: bool = _setting(
        False, "Data", "Read images from their files even if they would fit on the device"
    )
    augment: str | None = _setting(
        None, "Data", "Policy on top of crops and flips; the learner's own", among=POLICIES
    )

    memory: int | str | None = _setting(
        None, "Memory", "Budget in raw images (2000, the default) or in bytes (6MiB)"
    )
    memory_per_class: int | str | None = _setting(
        None, "Memory", "Budget for each class instead, in raw images (20) or in bytes (60KiB)"
    )
    codec: str = _setting(AUTO, "Memory", "How exemplars are stored", among=_CodecNames())
    ratio: float | None = _setting(
        None,
        "Memory",
        "Mean compression ratio on the first task's images; chooses the rank, quality or side",
        within=(0.01, 1e6),
    )
    rank: int | None = _setting(
        None, "Memory", "Rank R of CP (12) or another tensor codec", within=_at_least(1)
    )
    quality: float | None = _setting(
        None, "Memory", "Quality of sparse-tucker (50), jpeg, webp or avif", within=(0, 100)
    )
    side: int | None = _setting(
        None, "Memory", "Side to which downsample, cim and cim-cam shrink", within=_at_least(1)
    )
    mrdc: bool = _setting(
        False, "Memory", "Choose JPEG's quality after the first task, as MRDC does"
    )
    raw_fraction: float | None = _setting(
        None, "Memory", "Share ε of the bytes that holds herded raw images; 0.2", within=(0, 1)
    )
    max_error: float | None = _setting(
        None,
        "Memory",
        "Largest relative error τ of a coded exemplar; 0.07 for cp, else no limit",
        within=_at_least(0),
    )
    herd_coded: bool | None = _setting(
        None, "Memory", "Herd the coded exemplars too, instead of drawing them; off"
    )
    left_to_auto: list | None = _setting(None, None, "The settings that --codec auto chose")  # noqa: RUF009

    learner: str = _setting("icarl", "Training", "Learner", among=LEARNERS)
    backbone: str | None = _setting(
        None, "Training", "resnet32 or another depth 6n + 2, resnet18, or timm/NAME; by image size"
    )
    stem: str | None = _setting(
        None,
        "Training",
        "First layers of resnet18; by image size",
        among=get_args(Stem),
    )
    pretrained: bool = _setting(
        False, "Training", "Start a timm backbone from its published weights"
    )
    epoch_scale: float = _setting(
        1.0, "Training", "Factor on every epoch count and milestone", within=(0.001, 1000)
    )
    batch_size: int | None = _setting(
        None,
        "Training",
        "Images in a step, over all processes; the learner's own",
        within=_at_least(1),
    )
    adaptive_share: float | None = _setting(
        None,
        "Training",
        "Share of new images whose decoded copies join each epoch; 0.1",
        within=(0, 1),
    )
    decoded_share: float | None = _setting(
        None,
        "Training",
        "Share of new images that each epoch replaces by decoded ones; 0",
        within=(0, 1),
    )
    lambda1: float = _setting(1.0, "Training", "Loss weight of a raw exemplar", within=_at_least(0))
    lambda2: float = _setting(
        1.0, "Training", "Loss weight of a coded exemplar", within=_at_least(0)
    )
    equal_updates: bool = _setting(
        False, "Training", "Draw only as many images an epoch as a raw memory would give"
    )
    nme_raw_only: bool = _setting(
        False, "Training", "Make the nearest-mean prototypes from raw exemplars alone"
    )
    sync_bn: bool = _setting(False, "Training", "Take BatchNorm's statistics over all processes")

    nominal_counts: bool = _setting(
        False, "Learner", "FOSTER: weight classes as if the exemplars were raw"
    )
    expansion: int | None = _setting(
        None, "Learner", "ACIL: width of the random features; by data set", within=(1, 65_536)
    )
    acil_gamma: float = _setting(0.1, "Learner", "ACIL: the ridge γ", within=_at_least(1e-9))
    podnet_nme: bool = _setting(False, "Learner", "PODNet: use its settings for the nearest mean")
    dytox_width: int = _setting(384, "Learner", "DyTox: width of a token", within=(1, 16_384))
    dytox_heads: int = _setting(12, "Learner", "DyTox: attention heads", within=(1, 256))
    dytox_depth: int = _setting(5, "Learner", "DyTox: shared blocks", within=(1, 256))
    dytox_rate: float | None = _setting(
        None, "Learner", "DyTox: peak learning rate; by batch size", within=(1e-9, 10)
    )
    patch_size: int | None = _setting(
        None, "Learner", "DyTox: side of a patch; by image size", within=_at_least(1)
    )

    plugins: list | None = _setting(  # noqa: RUF009
        None, "Your own code", "Python file that registers learners or codecs; may be repeated"
    )
    options: dict | None = _setting(  # noqa: RUF009
        None, "Your own code", "Parameter of your own learner or codec; may be repeated"
    )

    seed: int = _setting(
        1, "Run", "Seed of the weights, batches and exemplars", within=(0, _LARGEST_SEED)
    )
    device: str = _setting("auto", "Run", "cpu, cuda, cuda:1, or auto for a GPU if there is one")
    precision: str = _setting(
        AUTO,
        "Run",
        "Of training; auto is bf16 if the hardware has it",
        among=(AUTO, "bf16", "fp32"),
    )
    compile: bool = _setting(False, "Run", "Pass each stage's step through torch.compile")
    cuda_graphs: bool = _setting(
        False, "Run", "Replay each step from a CUDA graph; not yet tried on a GPU"
    )
    out: str | None = _setting(
        None,
        "Run",
        "Folder for the checkpoint and results.json; one under ./runs named after the run",
    )
    checkpoint_every: float = _setting(
        600.0,
        "Run",
        "Seconds after which the next epoch's end saves a checkpoint",
        within=_at_least(0),
    )
    tensorboard: bool = _setting(
        False, "Run", "Log losses and accuracies for TensorBoard in the run's folder"
    )
    workers: int | None = _setting(
        None, "Run", "Processes that read image files; one a core, up to 8", within=(0, 1024)
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        if self.memory is not None and self.memory_per_class is not None:
            raise SettingsError("memory and memory_per_class are both set; give only one")
        object.__setattr__(self, "class_order", _parse_class_order(self.class_order))
        for name in ("memory", "memory_per_class"):  # a flag gives text where a file gives a number
            if isinstance(size := getattr(self, name), str) and size.isdecimal() and len(size) < 99:
                object.__setattr__(self, name, int(size))
        for name in ("data", "labels", "from_run", "out"):
            user_path(getattr(self, name) or "")
        if self.label_column is not None:  # a flag gives text here too
            object.__setattr__(self, "label_column", str(self.label_column))
        if self.from_run is not None:  # however it is typed, so that the run can resume
            object.__setattr__(self, "from_run", str(run_folder(self.from_run)))
        object.__setattr__(self, "options", resolve_options(self))

    def config(self) -> dict[str, Any]:
        """The settings that decide a run's results, and so may not change when it resumes."""
        return {name: value for name, value in asdict(self).items() if name not in _FREE_TO_CHANGE}

    def learner_arguments(self) -> dict[str, Any]:
        """For the constructor, after the Setup: each is the setting or the option of its name."""
        return arguments_of(LEARNERS[self.learner], self)

    def folder(self) -> Path:
        split = f"{self.dataset}-b{self.base}-inc{self.increment}"
        usual = f"runs/{split}-{self.learner}-{self.codec}-seed{self.seed}"
        return Path(self.out or usual).expanduser()


def _parse_class_order(order: int | str | list[Any]) -> int | list[Any]:
    """A seed, or a list. Text is split at commas, and may stand in brackets."""
    if isinstance(order, str):
        listed = _IN_BRACKETS.fullmatch(order.strip())
        entries = [x.strip() for x in (listed[1] if listed else order).split(",") if x.strip()]
        order = int(order) if order.strip().isdecimal() and len(order) < 99 else entries
    if isinstance(order, int):
        if not 0 <= order <= _LARGEST_SEED:
            raise SettingsError(f"class_order must be from 0 to {_LARGEST_SEED}, not {order}")
    elif not order or any(type(entry) not in (int, str) for entry in order):
        raise SettingsError(f"class_order must be a seed, or class names or numbers, not {order!r}")
    return order


def value_types(setting: Field[Any]) -> tuple[type, ...]:
    """The types that a setting takes, None aside."""
    options: tuple[Any, ...] = get_args(setting.type) or (setting.type,)
    return tuple(option for option in options if option is not type(None))


def _checked(setting: Field[Any], value: Any) -> object:
    if value is None and setting.default is None:
        return None
    types = value_types(setting)
    if type(value) is int and abs(value) >= 2**63 and str not in types:
        raise SettingsError(f"{setting.name} is too large")
    if float in types and type(value) is int:
        value = float(value)
    if type(value) not in types or (isinstance(value, float) and not math.isfinite(value)):
        expected = " or ".join(_TYPE_NAMES[option] for option in types)
        raise SettingsError(f"{setting.name} must be {expected}, not {value!r}")
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise SettingsError(f"{setting.name} cannot be {value!r}")
    if setting.metadata["among"] is not None:
        advice = _HOW_TO_REGISTER.format(setting.name) if setting.name in _EXTENSIBLE else ""
        require_known(setting.name, value, setting.metadata["among"], advice)
    if setting.metadata["within"] is not None:
        lowest, highest = setting.metadata["within"]
        if not lowest <= value <= highest:
            allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise SettingsError(f"{setting.name} must be {allowed}, not {value}")
    return value

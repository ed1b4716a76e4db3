"""Every setting of a run, each declared once. Flags and the keys of files come from here."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from enum import Flag, auto
from typing import Any, get_args

from tdmer.codecs import CODECS
from tdmer.data import DATASETS, POLICIES
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.learners import LEARNERS, OPTIMIZERS
from tdmer.models import Stem

TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ALL_TYPE_NAMES = TYPE_NAMES | {list: "a list", dict: "a table of names and values"}


class Role(Flag):
    """What a setting is about. Other code asks for roles, and keeps no lists of names."""

    NONE = 0

    PROTOCOL = auto()  # decides the tasks and their test images
    BUDGET = auto()  # gives the memory's size
    COMPRESSION = auto()  # says how a codec is used; has no effect on a raw memory
    DECODING = auto()  # decides the decoded new images, which a run without a memory may have too
    SCHEDULE = auto()  # overrides the learner's schedules
    MACHINE = auto()  # depends on the hardware; any value matches a published figure
    PATH = auto()  # names a file or a folder

    CODEC_OPTION = auto()  # is passed to any codec that has a parameter of this name

    NEEDS_CODES = auto()  # acts only on coded exemplars, so it has no effect on a raw memory
    NEEDS_MEMORY = auto()  # has no effect on a learner without a memory
    NEEDS_STREAM = auto()  # is refused without `online`
    NEEDS_TASKS = auto()  # is refused with `online`
    UNLABELLED = auto()  # is recorded, but a report does not tell runs apart by it
    UNRECORDED = auto()  # is left out of checkpoints and results, so it may change on resuming
    AFTER_FIRST_TASK = auto()  # runs that differ in it may share their first task's training

    FIXED = auto()  # the stored network or memory depends on it, so --from may not change it
    NOT_INHERITED = auto()  # --from does not copy it from the finished run


@dataclass(frozen=True)
class Declaration:
    """All that other code needs to know about one setting."""

    panel: str | None  # the section of the command's help; None for a setting without a flag
    description: str
    role: Role = Role.NONE
    within: tuple[float, float] | None = None
    among: Collection[str] | None = None
    advice: str = ""  # added to the error for a value that is not in `among`
    brings: Mapping[str, object] | None = None  # a switch gives these to settings left open
    label: str | None = None  # how reports show a value, such as "R={}"
    flag: tuple[str, str] | None = None  # the flag and its placeholder, if not the usual ones


def setting(
    default: object, panel: str | None, description: str, role: Role = Role.NONE, **more: Any
) -> Any:
    """A dataclass field that carries a Declaration, whose optional fields come from `more`."""
    declaration = Declaration(panel, description, role, **more)
    return field(default=default, metadata={"declaration": declaration})


def at_least(lowest: float) -> tuple[float, float]:
    return lowest, math.inf


def value_types(entry: Field[Any]) -> tuple[type, ...]:
    """The types that a setting accepts, other than None."""
    options: tuple[Any, ...] = get_args(entry.type) or (entry.type,)
    return tuple(option for option in options if option is not type(None))


def checked(entry: Field[Any], value: Any) -> object:
    """The value in its setting's type. Raises SettingsError if the declaration forbids it."""
    if value is None and entry.default is None:
        return None
    name, types, declaration = entry.name, value_types(entry), entry.metadata["declaration"]
    if type(value) is int and abs(value) >= 2**63 and str not in types:
        raise SettingsError(f"{name} is too large")
    if float in types and type(value) is int:
        value = float(value)
    if type(value) not in types or (isinstance(value, float) and not math.isfinite(value)):
        expected = " or ".join(_ALL_TYPE_NAMES[option] for option in types)
        raise SettingsError(f"{name} must be {expected}, not {value!r}")
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise SettingsError(f"{name} cannot be {value!r}")
    if declaration.among is not None:
        require_known(name, value, declaration.among, declaration.advice)
    if declaration.within is not None:
        lowest, highest = declaration.within
        if not lowest <= value <= highest:
            allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise SettingsError(f"{name} must be {allowed}, not {value}")
    return value


AUTO = "auto"
EDITION = 2  # of the defaults; `_migrations.py` says what each edition changed
LARGEST_SEED = 2**32 - 1
_HOW_TO_REGISTER = "One of your own needs @tdmer.register_{}, and --plugin FILE.py in a command"

# Roles that often go together.
_NEW_DATA = Role.PROTOCOL | Role.NOT_INHERITED  # --from brings its own
_OF_THE_MEMORY = Role.FIXED | Role.AFTER_FIRST_TASK  # is stored with the memory
_COMPRESSION = Role.COMPRESSION | Role.AFTER_FIRST_TASK
_STORAGE = _COMPRESSION | _OF_THE_MEMORY  # decides the coded exemplars
_CODEC_OPTION = _STORAGE | Role.CODEC_OPTION | Role.DECODING
_NEEDS_CODES = Role.NEEDS_CODES | Role.AFTER_FIRST_TASK
_STREAM = Role.NEEDS_STREAM | Role.NOT_INHERITED


class _CodecNames(Collection[str]):
    """Follows the registry, which plugins add to."""

    def __contains__(self, name: object) -> bool:
        return name == AUTO or name in CODECS

    def __iter__(self) -> Iterator[str]:
        return iter((AUTO, *CODECS))

    def __len__(self) -> int:
        return 1 + len(CODECS)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """By default, `brisk` learns CIFAR-100 in ten tasks. Planning fills in a None."""

    dataset: str = setting("cifar100", "Data", "Data set", _NEW_DATA, among=DATASETS, label="{}")
    data: str | None = setting(
        None,
        "Data",
        "Folder that holds the data set; without it, CIFAR is fetched into ./data",
        _NEW_DATA | Role.PATH,
    )
    labels: str | None = setting(
        None,
        "Data",
        "Table, such as a CSV file, that gives each image file's label",
        _NEW_DATA | Role.PATH,
    )
    label_column: int | str | None = setting(
        None,
        "Data",
        "Name or number of the labels' column in a table or in Parquet files",
        _NEW_DATA,
    )
    label_from_name: bool = setting(
        False, "Data", "Take each label from the file's name, as cat from cat.0.jpg", _NEW_DATA
    )
    class_depth: int | None = setting(
        None,
        "Data",
        "Level of nested folders that names the classes, or a shorter path's last (default: 1)",
        _NEW_DATA,
        within=(1, 100),
    )
    test_split: str | None = setting(
        None,
        "Data",
        "Split to test on, if the data has several (default: val before test)",
        _NEW_DATA,
    )
    from_run: str | None = setting(
        None,
        "Data",
        "Finished run to teach the classes of --data, without its old images",
        Role.PROTOCOL | Role.PATH | Role.NEEDS_TASKS,
        label="from {}",
        flag=("--from", "RUN"),
    )
    image_size: int | None = setting(
        None,
        "Data",
        "Side of an image in pixels (default: the data set's own, or that of pretrained weights)",
        Role.PROTOCOL | Role.FIXED,
        within=at_least(1),
        label="{} px",
    )
    classes: int | None = setting(
        None,
        "Data",
        "Learn only this many classes, the first of the order",
        _NEW_DATA | Role.AFTER_FIRST_TASK,
        within=at_least(1),
        label="{} classes",
    )
    base: int = setting(
        0,
        "Data",
        "Classes in the first task; 0 makes it like the others",
        _NEW_DATA | Role.AFTER_FIRST_TASK,
        within=at_least(0),
    )
    increment: int = setting(
        10,
        "Data",
        "Classes in each later task",
        Role.PROTOCOL | Role.AFTER_FIRST_TASK,
        within=at_least(1),
        label="inc {}",
    )
    class_order: int | str | list = setting(
        1993,
        "Data",
        "Seed of the order of the classes, or their names or numbers with commas",
        _NEW_DATA,
        label="order {}",
    )
    holdout: float = setting(
        0.2,
        "Data",
        "Share of each class kept for testing, if the data has no test images",
        _NEW_DATA,
        within=(0.001, 0.999),
    )
    validation: float | None = setting(
        None,
        "Data",
        "Share of the training images to hold out and score on, instead of the test images",
        Role.PROTOCOL | Role.FIXED,
        within=(0.001, 0.999),
        label="validation share {}",
    )
    skip_damaged: bool = setting(
        False,
        "Data",
        "Leave out damaged or missing images, and copies with two labels, instead of stopping",
        Role.UNLABELLED | Role.NOT_INHERITED,
    )
    stream: bool = setting(
        False,
        "Data",
        "Read images from their files even if they would fit on the device",
        Role.MACHINE | Role.NOT_INHERITED,
    )
    flip: bool = setting(
        True,
        "Data",
        "Mirror training images at random; turn it off where left and right matter",
        Role.FIXED,
    )
    augment: str | None = setting(
        None,
        "Data",
        "Policy on top of crops and flips (default: the learner's own)",
        among=POLICIES,
    )

    memory: int | str | None = setting(
        None,
        "Memory",
        "Budget in raw images (2000, the default) or in bytes (6MiB)",
        Role.BUDGET | Role.AFTER_FIRST_TASK,
    )
    memory_per_class: int | str | None = setting(
        None,
        "Memory",
        "Budget for each class instead, in raw images (20) or in bytes (60KiB)",
        Role.BUDGET | Role.AFTER_FIRST_TASK,
        label="memory {} a class",
    )
    codec: str = setting(
        AUTO,
        "Memory",
        "How exemplars are stored",
        _OF_THE_MEMORY,
        among=_CodecNames(),
        advice=_HOW_TO_REGISTER.format("codec"),
        label="{}",
    )
    ratio: float | None = setting(
        None,
        "Memory",
        "Mean compression ratio on the first task's images; chooses the rank, quality or side",
        _STORAGE | Role.DECODING | Role.NOT_INHERITED,
        within=(0.01, 1e6),
    )
    rank: int | None = setting(
        None,
        "Memory",
        "Rank R of CP (12) or another tensor codec",
        _CODEC_OPTION,
        within=at_least(1),
        label="R={}",
    )
    quality: float | None = setting(
        None,
        "Memory",
        "Fixed quality of sparse-tucker (default: falling with auto, else 50), jpeg, webp or avif",
        _CODEC_OPTION,
        within=(0, 100),
    )
    min_quality: float | None = setting(
        None,
        "Memory",
        "Let sparse-tucker's quality fall to this as the memory fills (auto: 25)",
        _CODEC_OPTION,
        within=(0, 100),
    )
    side: int | None = setting(
        None,
        "Memory",
        "Side to which downsample, cim and cim-cam shrink",
        _CODEC_OPTION,
        within=at_least(1),
    )
    mrdc: bool = setting(
        False,
        "Memory",
        "Choose JPEG's quality after the first task, as MRDC does",
        _STORAGE | Role.NEEDS_TASKS,
        brings={"adaptive_share": 0.0, "decoded_share": 0.0},
    )
    raw_fraction: float | None = setting(
        None,
        "Memory",
        "Share ε of the bytes that holds herded raw images (default: 0 with auto, else 0.2)",
        _STORAGE,
        within=(0, 1),
        label="ε={}",
    )
    max_error: float | None = setting(
        None,
        "Memory",
        "Largest relative error τ of a coded exemplar (default: no limit)",
        _STORAGE,
        within=at_least(0),
        label="τ={}",
    )
    herd_coded: bool | None = setting(
        None,
        "Memory",
        "Herd the coded exemplars too, instead of drawing them (default: on only with auto)",
        _STORAGE | Role.NEEDS_TASKS,
    )
    archive: bool = setting(
        False,
        "Memory",
        "Keep the exemplars' file names, and compressed test images for later runs to score on",
        _OF_THE_MEMORY | Role.NEEDS_TASKS,
    )
    rmm: bool = setting(
        False, "Memory", "Trade new images for exemplars, and favour hard classes (RMM)", Role.FIXED
    )
    duplets: bool = setting(
        False, "Memory", "Train on each new image beside its decoded copy (MECIL)", Role.FIXED
    )
    mnemonics: bool = setting(
        False, "Memory", "Optimise the pixels of the raw exemplars (Mnemonics)", Role.FIXED
    )
    left_to_auto: list | None = setting(
        None, None, "The settings that --codec auto chose", Role.UNLABELLED | Role.AFTER_FIRST_TASK
    )

    learner: str = setting(
        "brisk",
        "Training",
        "Learner",
        Role.FIXED,
        among=LEARNERS,
        advice=_HOW_TO_REGISTER.format("learner"),
        label="{}",
    )
    backbone: str | None = setting(
        None,
        "Training",
        "resnet32 or another depth 6n + 2, resnet18, or timm/NAME (default: resnet32 up to 32 "
        "pixels, else resnet18)",
        Role.FIXED,
        label="{}",
    )
    stem: str | None = setting(
        None,
        "Training",
        "First layers of resnet18 (default: 3x3 up to 32 pixels, 3x3-pool up to 64, else 7x7)",
        Role.FIXED,
        among=get_args(Stem),
    )
    pretrained: bool = setting(
        False,
        "Training",
        "Start a timm backbone from its published weights",
        Role.FIXED | Role.NOT_INHERITED,
    )
    weights_revision: str | None = setting(
        None,
        "Training",
        "Commit on the Hugging Face hub of the pretrained weights (default: the newest)",
        Role.UNLABELLED | Role.FIXED,
    )
    weights_hash: str | None = setting(
        None, None, "Hash of the pretrained weights' file", label="weights {}"
    )
    gentle_rate: bool | None = setting(
        None, None, "Lower any learning rate that would wreck pretrained weights"
    )
    freeze: bool = setting(
        False,
        "Training",
        "Keep the backbone's pretrained weights as they are, and train only the rest",
    )
    input_size: int | None = setting(
        None,
        None,
        "Side to which a pretrained backbone enlarges or crops the images",
        Role.FIXED,
        within=(1, 4096),
    )
    epoch_scale: float = setting(
        1.0,
        "Training",
        "Factor on every epoch count and milestone",
        within=(0.001, 1000),
        label="epochs ×{}",
    )
    epochs: int | None = setting(
        None,
        "Training",
        "Epochs in each task, over all its stages (default: the learner's own)",
        Role.SCHEDULE,
        within=(1, 1_000_000),
        label="{} epochs",
    )
    lr: float | None = setting(
        None,
        "Training",
        "Highest learning rate in each task (default: the learner's own, lowered for --pretrained)",
        Role.SCHEDULE,
        within=(1e-12, 1e6),
    )
    weight_decay: float | None = setting(
        None,
        "Training",
        "Weight decay, but not of parameters that are exempt from it (default: the learner's own)",
        Role.SCHEDULE,
        within=(0, 1e6),
    )
    optimizer: str | None = setting(
        None,
        "Training",
        "Optimiser to use instead of the learner's own, unless it is of the same kind",
        Role.SCHEDULE,
        among=OPTIMIZERS,
        label="{}",
    )
    batch_size: int | None = setting(
        None,
        "Training",
        "Images in a step, over all processes (default: the learner's own)",
        within=at_least(1),
        label="batch {}",
    )
    average_steps: int = setting(
        0,
        "Training",
        "End each stage with its weights averaged over about this many steps; 0 keeps the last",
        within=(0, 1_000_000),
        label="averaged over {}",
    )
    average_distill: float = setting(
        0.0,
        "Training",
        "Loss weight of distilling from the averaged weights",
        within=(0, 1e6),
        label="distil {}",
    )
    adaptive_share: float | None = setting(
        None,
        "Training",
        "Share of new images that each epoch adds again, decoded (default: 0 with auto, else 0.1)",
        _COMPRESSION | Role.NEEDS_TASKS,
        within=(0, 1),
    )
    decoded_share: float | None = setting(
        None,
        "Training",
        "Share of new images that each epoch decodes (default: as many as exemplars are coded)",
        _COMPRESSION | Role.DECODING,
        within=(0, 1),
    )
    lambda1: float = setting(
        1.0,
        "Training",
        "Loss weight of a raw exemplar",
        Role.NEEDS_MEMORY | Role.AFTER_FIRST_TASK,
        within=at_least(0),
        label="λ1={}",
    )
    lambda2: float = setting(
        1.0,
        "Training",
        "Loss weight of a coded exemplar",
        _NEEDS_CODES,
        within=at_least(0),
        label="λ2={}",
    )
    equal_updates: bool = setting(
        False,
        "Training",
        "Draw only as many images an epoch as a raw memory would give",
        _NEEDS_CODES,
    )
    heads: bool = setting(
        True,
        "Training",
        "Fit nme and ridge, in two passes over the memory after each task; else only softmax "
        "scores and predicts",
        Role.NEEDS_MEMORY | _OF_THE_MEMORY,
    )
    nme_raw_only: bool = setting(
        False, "Training", "Make the nearest-mean prototypes from raw exemplars alone", _NEEDS_CODES
    )
    sync_bn: bool = setting(
        False, "Training", "Take BatchNorm's statistics over all processes", Role.MACHINE
    )

    online: bool = setting(
        False,
        "Online",
        "See each image once, in steps of --batch-size (10) new images, without task boundaries",
        _NEW_DATA,
        brings={"batch_size": 10, "adaptive_share": 0.0, "herd_coded": False},
    )
    overlap: float = setting(
        0.0,
        "Online",
        "Share of each task's images that arrive during other tasks",
        _STREAM | Role.PROTOCOL,
        within=(0, 0.999),
    )
    replay_size: int = setting(
        64, "Online", "Exemplars in an update", _STREAM | Role.NEEDS_MEMORY, within=(1, 1_000_000)
    )
    updates_per_step: int = setting(
        1,
        "Online",
        "Updates on a step's new images, each with other exemplars",
        _STREAM,
        within=(1, 1000),
    )
    score_every: int = setting(
        100, "Online", "Steps between two scorings within a task", _STREAM, within=at_least(1)
    )
    min_crop: float | None = setting(
        None,
        "Online",
        "Crop to at least this share of the area and resize, for the usual crops and brightness",
        _STREAM,
        within=(0.01, 1),
    )

    plugins: list | None = setting(
        None,
        "Your own code",
        "Python file that registers learners or codecs; may be repeated",
        Role.UNRECORDED,
        flag=("--plugin", "FILE.py"),
    )
    options: dict | None = setting(
        None,
        "Your own code",
        "Parameter of the learner or the codec; may be repeated",
        flag=("--option", "NAME=VALUE"),
    )
    learner_hash: str | None = setting(
        None,
        None,
        "Hash of the source of a user's learner and backbone",
        Role.NOT_INHERITED,
        label="code {}",
    )
    codec_hash: str | None = setting(
        None,
        None,
        "Hash of the source of a user's codec",
        Role.NOT_INHERITED | _COMPRESSION | Role.DECODING,
        label="codec's code {}",
    )

    seed: int = setting(
        1, "Run", "Seed of the weights, batches and exemplars", within=(0, LARGEST_SEED)
    )
    device: str = setting(
        "auto",
        "Run",
        "cpu, cuda, cuda:1, or auto for a GPU if there is one",
        Role.UNLABELLED | Role.NOT_INHERITED,
    )
    precision: str = setting(
        AUTO,
        "Run",
        "Precision of training; auto is bf16 if the hardware has it, and fp16 on a T4 or V100",
        Role.MACHINE | Role.NOT_INHERITED,
        among=(AUTO, "bf16", "fp16", "fp32"),
        label="{}",
    )
    deterministic: bool = setting(
        False,
        "Run",
        "Use only repeatable algorithms, so that a run on a GPU repeats and resumes exactly",
        Role.UNLABELLED | Role.NOT_INHERITED,
    )
    compile: bool = setting(
        False, "Run", "Pass each stage's step through torch.compile", Role.UNRECORDED
    )
    cuda_graphs: bool | None = setting(
        None,
        "Run",
        "Replay each step from a CUDA graph; by default, if a trial step agrees",
        Role.UNRECORDED,
    )
    out: str | None = setting(
        None,
        "Run",
        "Folder for the checkpoint and results.json (default: in ./runs, named after the run)",
        Role.UNRECORDED | Role.PATH,
    )
    checkpoint_every: float = setting(
        600.0,
        "Run",
        "Seconds after which the next epoch's end saves a checkpoint",
        Role.UNRECORDED,
        within=at_least(0),
    )
    tensorboard: bool = setting(
        False,
        "Run",
        "Log losses and accuracies for TensorBoard in the run's folder",
        Role.UNRECORDED,
    )
    workers: int | None = setting(
        None,
        "Run",
        "Processes that read image files (default: one a core, up to 8)",
        Role.UNRECORDED,
        within=(0, 1024),
    )
    edition: int = setting(
        EDITION,
        None,
        "Edition of the defaults under which the run began",
        Role.UNLABELLED | Role.NOT_INHERITED,
        within=at_least(1),
    )


DECLARATIONS: dict[str, Declaration] = {x.name: x.metadata["declaration"] for x in fields(Schema)}


def names_with(roles: Role) -> tuple[str, ...]:
    """The settings that have any of these roles, in the order of their declarations."""
    return tuple(name for name, declared in DECLARATIONS.items() if declared.role & roles)


CODEC_OPTIONS = names_with(Role.CODEC_OPTION)

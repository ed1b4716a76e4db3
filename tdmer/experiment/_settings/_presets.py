"""Named groups of settings, and the accuracies that papers report for them."""

from collections.abc import Mapping
from typing import NamedTuple

from tdmer.codecs import FloatCP
from tdmer.experiment._settings._options import usual_settings
from tdmer.experiment._settings._schema import AUTO, CODEC_OPTIONS
from tdmer.learners import LEARNERS

Values = dict[str, object]

# The data sets, backbones and (R, τ, ε) of the TDMER paper.
_CIFAR100: Values = {
    "learner": "icarl",
    "dataset": "cifar100",
    "backbone": "resnet32",
    "memory": 2000,
    "codec": "cp",
    "rank": 12,
    "max_error": 0.07,
    "raw_fraction": 0.2,
    "decoded_share": 0.0,
}
_TINY_IMAGENET = _CIFAR100 | {"dataset": "tiny-imagenet", "backbone": "resnet18", "rank": 24}
_IMAGENET100 = _CIFAR100 | {
    "dataset": "imagenet100-first",  # the class list that matches the paper's data set size
    "backbone": "resnet18",
    "rank": 80,
    "max_error": 0.08,
    "raw_fraction": 0.4,
}
_IMAGENET1K = _IMAGENET100 | {"dataset": "imagenet1k", "memory": 20_000}

# The paper's ten tasks and network, with our own learner and the default codec.
_OUR_CIFAR100: Values = {
    "dataset": "cifar100",
    "base": 0,
    "increment": 10,
    "backbone": "resnet32",
    "learner": "brisk",
}
_CIFAR100_FAST = _OUR_CIFAR100 | {"memory": 2000, "decoded_share": 1.0}


def _split(name: str, values: Values, base: int, increment: int) -> dict[str, Values]:
    return {f"{name}-b{base}-inc{increment}": values | {"base": base, "increment": increment}}


def _with_smaller_memories(name: str, values: Values) -> dict[str, Values]:
    ((split, settings),) = _split(name, values, 0, 10).items()
    return {split: settings} | {f"{split}-m{m}": settings | {"memory": m} for m in (1000, 500)}


PRESETS: dict[str, Values] = {
    **_with_smaller_memories("cifar100", _CIFAR100),
    **_split("cifar100", _CIFAR100, 0, 20),
    **_split("cifar100", _CIFAR100, 0, 5),
    **_split("cifar100", _CIFAR100, 0, 2),
    **_split("cifar100", _CIFAR100, 50, 10),
    **_split("cifar100", _CIFAR100, 50, 5),
    **_split("cifar100", _CIFAR100, 50, 2),
    **_split("tiny-imagenet", _TINY_IMAGENET, 0, 20),
    **_with_smaller_memories("imagenet100", _IMAGENET100),
    **_split("imagenet100", _IMAGENET100, 0, 20),
    # PyCIL changes the stem when the first task is larger than the others.
    **_split("imagenet100", _IMAGENET100 | {"stem": "3x3-pool"}, 50, 10),
    **_split("imagenet1k", _IMAGENET1K, 0, 100),
    "cifar100-fast": _CIFAR100_FAST,
    "cifar100-long": _CIFAR100_FAST | {"epoch_scale": 1.7, "augment": "autoaugment"},
    "cifar100-online": _OUR_CIFAR100 | {"memory": 500, "online": True, "average_steps": 200},
    "quick": {
        "learner": "icarl",
        "dataset": "cifar100",
        "classes": 20,
        "base": 0,
        "increment": 5,
        "backbone": "resnet8",
        "memory": 400,
        "epoch_scale": 0.1,
    },
    "demo": {
        "learner": "icarl",
        "dataset": "photos",
        "base": 4,
        "increment": 2,
        "backbone": "resnet8",
        "memory": 200,
        "codec": "cp",
        "batch_size": 32,
        "epoch_scale": 0.05,
        "equal_updates": True,
    },
}

# Changes to a preset that suit one learner or match its published runs, by (preset, learner).
LEARNER_CHANGES: dict[tuple[str, str], Values] = {
    ("imagenet100-b50-inc10", "memo"): {"stem": "7x7"},
    ("cifar100-long", "brisk"): {"options": {"small_share": 0.5}},
    ("cifar100-online", "brisk"): {"options": {"prior_weight": 0.0}},
    **{
        (name, learner): {"batch_size": 64}
        for name in PRESETS
        if name.startswith("imagenet100")
        for learner in ("podnet", "aanets")
    },
    **{
        (f"cifar100-b50-inc{increment}", learner): {"memory": None, "memory_per_class": 20}
        for increment in (10, 5, 2)
        for learner in ("lucir", "podnet", "aanets")
    },
}


def preset_values(preset: str, given: Mapping[str, object]) -> dict[str, object]:
    """The preset's values, less those that belong to a backbone or codec that `given` replaces."""
    learner = str(given.get("learner", PRESETS[preset]["learner"]))
    values = PRESETS[preset] | LEARNER_CHANGES.get((preset, learner), {})
    if learner in LEARNERS and LEARNERS[learner].own_backbone:
        values |= {"backbone": None, "stem": None}
    if given.get("backbone", "resnet18") != "resnet18":
        values |= {"stem": None}
    usual = usual_settings(given)
    if "codec" in (wanted := usual | dict(given)) and wanted["codec"] != values.get("codec"):
        values |= dict.fromkeys([*CODEC_OPTIONS, "max_error"]) | {"codec": wanted["codec"]}
    if given.get("codec") == AUTO or usual.get("raw_fraction") == 0:
        values |= {"raw_fraction": None}
    if wanted.get("codec") in (AUTO, FloatCP.name) and values.get("decoded_share") == 0:
        values |= {"decoded_share": None}
    return values


# The papers' accuracies for each preset, in percent. None of these was measured with tdmer.


_ACIL = "ACIL supplement"


class Published(NamedTuple):
    learner: str
    source: str
    raw: tuple[float, float | None]  # Avg and Last, with raw exemplars or none
    cp: tuple[float, float] | None = None


def _tdmer(table: int, **rows: tuple[float, float, float, float]) -> list[Published]:
    """Each row has Avg and Last without TDMER, then with it."""
    source = f"TDMER Table {table}"
    return [Published(name, source, row[:2], row[2:]) for name, row in rows.items()]


def _dytox(*row: float) -> list[Published]:
    return [Published("dytox++", "TDMER Table 10", (row[0], row[1]), (row[2], row[3]))]


def _acil(**averages: float) -> list[Published]:
    return [Published(name, _ACIL, (avg, None)) for name, avg in averages.items()]


PUBLISHED: dict[str, list[Published]] = {
    "cifar100-b0-inc10": _tdmer(
        1,
        icarl=(60.83, 42.99, 67.22, 51.98),
        foster=(66.67, 54.24, 70.61, 58.25),
        memo=(69.57, 58.13, 72.67, 62.44),
        der=(71.05, 59.64, 73.69, 63.21),
    )
    + _dytox(77.10, 64.53, 80.21, 70.56),
    "cifar100-b0-inc10-m1000": _tdmer(
        2, memo=(65.15, 52.08, 70.51, 59.30), der=(68.50, 55.86, 71.57, 61.02)
    ),
    "cifar100-b0-inc10-m500": _tdmer(
        2, memo=(60.53, 45.67, 67.61, 55.76), der=(64.74, 50.95, 69.47, 56.89)
    ),
    "cifar100-b0-inc20": _tdmer(
        1,
        icarl=(62.85, 46.67, 68.05, 56.07),
        foster=(69.50, 60.11, 72.16, 62.41),
        memo=(69.61, 60.60, 72.47, 64.40),
        der=(71.14, 63.17, 73.57, 66.14),
    ),
    "cifar100-b0-inc5": _dytox(76.57, 62.44, 81.41, 70.68),
    "cifar100-b0-inc2": _dytox(75.45, 58.76, 80.51, 66.80),
    "cifar100-b50-inc10": _tdmer(
        1,
        icarl=(55.99, 46.67, 61.59, 53.37),
        foster=(66.75, 58.76, 69.17, 61.79),
        memo=(65.95, 58.45, 68.61, 63.28),
        der=(69.37, 62.71, 70.79, 65.16),
    )
    + _acil(acil=66.30, lwf=56.79, lucir=63.34, podnet=64.60, aanets=66.61),
    "cifar100-b50-inc5": _acil(
        acil=66.07, lwf=53.05, icarl=56.04, lucir=62.47, podnet=63.13, aanets=64.61
    ),
    "cifar100-b50-inc2": _acil(
        acil=65.95, lwf=50.44, icarl=52.07, lucir=59.69, podnet=61.96, aanets=62.63
    ),
    "tiny-imagenet-b0-inc20": _tdmer(
        8,
        icarl=(35.84, 15.38, 39.40, 18.35),
        foster=(50.86, 39.90, 54.32, 41.20),
        memo=(50.22, 37.91, 57.85, 48.81),
        der=(52.51, 41.01, 58.48, 50.54),
    ),
    "imagenet100-b0-inc10": _tdmer(
        3,
        icarl=(60.24, 41.40, 64.38, 47.34),
        foster=(69.91, 60.60, 74.51, 66.40),
        memo=(72.41, 62.56, 74.97, 66.94),
        der=(77.08, 66.84, 79.75, 73.26),
    ),
    "imagenet100-b0-inc10-m1000": _tdmer(
        4, memo=(68.99, 57.92, 71.77, 62.26), der=(72.41, 62.22, 74.95, 65.36)
    ),
    "imagenet100-b0-inc10-m500": _tdmer(
        4, memo=(63.78, 50.68, 67.64, 57.66), der=(69.86, 55.86, 72.66, 62.54)
    ),
    "imagenet100-b0-inc20": _tdmer(
        3,
        icarl=(66.83, 50.12, 69.38, 54.40),
        foster=(76.57, 69.74, 78.59, 72.30),
        memo=(76.14, 68.42, 77.21, 71.10),
        der=(78.56, 72.10, 79.69, 73.90),
    ),
    "imagenet100-b50-inc10": _tdmer(
        3,
        icarl=(55.20, 43.32, 58.80, 47.12),
        foster=(70.07, 63.85, 75.05, 69.58),
        memo=(70.09, 63.42, 70.63, 65.38),
        der=(77.57, 71.10, 79.96, 75.46),
    ),
    "imagenet1k-b0-inc100": _tdmer(9, der=(68.36, 58.30, 70.62, 62.98)),
}


class PublishedRival(NamedTuple):
    """A method that takes more settings than a learner's name."""

    flags: dict[str, object]
    source: str
    figures: tuple[float, float | None]  # Avg and Last


def _mae_cil(table: int, avg: float, last: float) -> PublishedRival:
    flags: dict[str, object] = {"learner": "mae-cil", "codec": "patches"}
    return PublishedRival(flags, f"TDMER Table {table}", (avg, last))


def _added_to_hosts(mnemonics: float, rmm: float) -> list[PublishedRival]:
    return [
        PublishedRival({"learner": host, flag: True, "codec": "raw"}, _ACIL, (avg, None))
        for host, flag, avg in (("lucir", "mnemonics", mnemonics), ("aanets", "rmm", rmm))
    ]


_CIM = PublishedRival(
    {"learner": "foster", "codec": "cim-learnt", "raw_fraction": 0, "augment": "autoaugment"},
    "TDMER Table 5",
    (77.94, None),
)

PUBLISHED_RIVALS: dict[str, list[PublishedRival]] = {
    "cifar100-b0-inc10": [_mae_cil(10, 79.12, 68.40)],
    "cifar100-b0-inc5": [_mae_cil(10, 78.76, 65.22)],
    "cifar100-b0-inc2": [_mae_cil(10, 76.95, 63.12)],
    "cifar100-b50-inc10": _added_to_hosts(64.59, 68.86),
    "cifar100-b50-inc5": _added_to_hosts(62.59, 67.61),
    "cifar100-b50-inc2": _added_to_hosts(61.02, 66.21),
    "imagenet100-b0-inc10": [_CIM, _mae_cil(5, 79.54, 70.29)],
}

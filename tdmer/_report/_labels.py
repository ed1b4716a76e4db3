"""The settings by which a report groups runs, and short names from those in which they differ."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tdmer.codecs import Raw
from tdmer.data import LAYOUT_OPTIONS, OWN_DATASETS
from tdmer.experiment import (
    AUTO,
    CODEC_OPTIONS,
    DECLARATIONS,
    Role,
    default_options,
    identity,
    names_with,
    parse_size,
)
from tdmer.learners import LEARNERS
from tdmer.tools import printable

Config = dict[str, Any]

BUDGET = names_with(Role.BUDGET)
PROTOCOL = names_with(Role.PROTOCOL)
OF_A_CODEC = (*names_with(Role.COMPRESSION), "codec_options")
COMPRESSION = ("codec", *OF_A_CODEC, *names_with(Role.NEEDS_CODES))  # all that a baseline may lack
_PROPER_NAMES = {
    **{x: x.upper() for x in ("wa", "der", "memo", "foster", "lucir", "acil", "ds-al")},
    **{x: x.upper() for x in ("cp", "jpeg", "avif", "cim", "cim-cam", "sgd")},
    **{
        x.lower(): x
        for x in ("iCaRL", "LwF", "BiC", "DER++", "PODNet", "DyTox", "DyTox+", "DyTox++", "WebP")
    },
    "adamw": "AdamW",
    "cifar100": "CIFAR-100",
    "cifar10": "CIFAR-10",
    "tiny-imagenet": "Tiny-ImageNet",
    "imagenet100": "ImageNet-100",
    "imagenet1k": "ImageNet-1k",
}
_FORMS = {name: x.label for name, x in DECLARATIONS.items() if x.label} | {
    "processes": "{} processes"
}
_USUAL = {"class_order": 1993, "processes": 1, "lambda1": 1, "lambda2": 1, "epoch_scale": 1}
_FIRST = ("learner", "codec", *OF_A_CODEC)
_HEADLINE = (
    *("learner", "dataset", "data", "from_run", "classes", "base", "increment", "class_order"),
    *("backbone", "memory", "memory_per_class", "epoch_scale", *names_with(Role.SCHEDULE)),
    *("equal_updates", "validation"),
)
_OWNERS = {
    "learner_hash": ("learner", "backbone"),
    **dict.fromkeys(("weights_hash", "gentle_rate"), ("backbone", "pretrained", "freeze", "lr")),
}
_LONGEST_LIST = 24


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def effective(
    config: Mapping[str, Any],
    processes: int,
    has_memory: bool,
    codec_parameters: Collection[str] = (),
) -> Config:
    """The run's `identity`, without what need not keep two runs from being averaged."""
    settings: Config = identity(config, has_memory) | {"processes": processes}
    options = dict(settings["options"] or {})
    of_codec = {name: options.pop(name) for name in codec_parameters if name in options}
    settings["options"] = options or None
    if settings.get("codec", Raw.name) != Raw.name:
        settings["codec_options"] = of_codec or None
    for name in BUDGET:
        if isinstance(settings.get(name), str) and settings["image_size"]:
            settings[name] = _usual_size(settings[name], 3 * settings["image_size"] ** 2)
    ignored = {"seed", *names_with(Role.UNLABELLED)}
    if processes == 1:
        ignored.add("sync_bn")
    if settings["dataset"] not in OWN_DATASETS:  # whose name says which images they are
        ignored |= {"data", *LAYOUT_OPTIONS}
    return {name: value for name, value in settings.items() if name not in ignored}


def key(settings: Mapping[str, Any], without: Collection[str] = ()) -> str:
    """Equal for settings that are the same, apart from `without`."""
    kept = {name: x for name, x in settings.items() if name not in without and x is not None}
    return json.dumps(kept, sort_keys=True)


def protocol(settings: Mapping[str, Any]) -> str:
    return key({name: settings.get(name) for name in PROTOCOL})


def _usual_size(size: str, image_bytes: int) -> int | str:
    """In images if it is a whole number of them, else in the largest unit that divides it."""
    nbytes = parse_size(size, image_bytes)
    if nbytes % image_bytes == 0:
        return nbytes // image_bytes
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 10**3}
    unit = next((name for name, x in units.items() if nbytes % x == 0), "B")
    return f"{nbytes // units.get(unit, 1)}{unit}"


def as_given(settings: Config, left_to_auto: Collection[str]) -> Config:
    """Without what auto or a ratio came to."""
    chosen = {*left_to_auto, *(CODEC_OPTIONS if settings.get("ratio") else ())}
    given = {name: None if name in chosen else x for name, x in settings.items()}
    return given | ({"codec": AUTO} if "codec" in chosen else {})


def make_labels(given: Sequence[Config], resolved: Sequence[Config]) -> list[str]:
    """A different name for each. What auto chose is spelt out only where two names would clash."""
    labels = [_name_among(settings, given) for settings in given]
    for label, count in Counter(labels).items():
        clashing = [n for n, other in enumerate(labels) if other == label and count > 1]
        rivals = [resolved[n] for n in clashing]
        details = [describe(x, differing(x, rivals), tersely=False) for x in rivals]
        if len(set(details)) < len(details):
            details = [str(number + 1) for number in range(len(details))]
        for n, detail in zip(clashing, details, strict=True):
            labels[n] = f"{label} ({detail})" if detail else label
    return labels


def _name_among(settings: Config, others: Sequence[Config]) -> str:
    """The codec, or the learner if it has none, and all else that sets it apart."""
    head = "codec" if "codec" in settings else "learner"
    return describe(settings, {head, *differing(settings, others)})


def differing(settings: Config, others: Sequence[Config]) -> list[str]:
    """A codec's settings are compared among runs with that codec, and likewise by `_OWNERS`."""
    names = []
    for name, value in settings.items():
        peers = [x for x in others if _applies(name, x)]
        for owner in ("codec",) if name in OF_A_CODEC else _OWNERS.get(name, ()):
            peers = [x for x in peers if x.get(owner) == settings.get(owner)]
        if any(x.get(name) != value for x in peers):
            names.append(name)
    return names


def shared(all_settings: Sequence[Config]) -> Config:
    """The settings that are the same wherever they apply."""
    merged = {name: x for settings in all_settings for name, x in settings.items()}
    return {
        name: value
        for name, value in merged.items()
        if all(x.get(name) == value for x in all_settings if _applies(name, x))
    }


def headline(all_settings: Sequence[Config]) -> str:
    """The main settings that all have in common."""
    common = shared(all_settings)
    return ", ".join(filter(None, (describe(common, [name]) for name in _HEADLINE)))


def describe(settings: Config, names: Collection[str], tersely: bool = True) -> str:
    """`tersely` leaves out the values that go without saying."""
    usual: dict[str, Any] = dict(_USUAL)
    if learner := LEARNERS.get(settings.get("learner", "")):
        usual |= {"batch_size": learner.default_batch_size, "augment": learner.default_augment}
        usual["backbone"] = learner.own_backbone
        if tersely and "options" in names and settings.get("options"):
            defaults = default_options(settings).items()
            changed = {x: y for x, y in settings["options"].items() if (x, y) not in defaults}
            settings = settings | {"options": changed or None}
    return ", ".join(
        _phrase(name, value)
        for name in dict.fromkeys([*_FIRST, *settings])
        if name in names and (value := settings.get(name)) is not None and value is not False
        if not (tersely and value == usual.get(name))
    )


def _applies(name: str, settings: Config) -> bool:
    """A known setting is absent where it is ignored, but an unknown one may differ by absence."""
    return name in settings or not (name in DECLARATIONS or name in OF_A_CODEC)


def _phrase(name: str, value: object) -> str:
    words = printable(name).replace("_", " ")
    if value is True:
        return words
    if isinstance(value, dict):
        return printable(", ".join(f"{option}={x}" for option, x in value.items()))
    if isinstance(value, list):
        value = shorten(" ".join(map(str, value)), _LONGEST_LIST)
    elif name in ("dataset", "learner", "codec", "optimizer"):
        value = _PROPER_NAMES.get(str(value), value)
    return (
        _FORMS[name].format(printable(value)) if name in _FORMS else f"{words} {printable(value)}"
    )

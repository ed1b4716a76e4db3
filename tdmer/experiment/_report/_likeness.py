"""Which settings make two runs unlike."""

import inspect
import json
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from tdmer.data._dataset import LAYOUT_OPTIONS
from tdmer.experiment._budget import parse_size
from tdmer.experiment._launch import _with_defaults
from tdmer.experiment._settings import _FREE_TO_CHANGE, DIALS, Settings
from tdmer.learners._registry import LEARNERS

Config = dict[str, Any]

OWN_DATA = ("folder", "parquet")  # here the name of the data set says nothing about the images
BUDGET = ("memory", "memory_per_class")
# What --codec auto may choose, or what has another default for each codec.
OF_A_CODEC = (
    *("ratio", *DIALS, "mrdc", "raw_fraction", "max_error", "herd_coded"),
    *("adaptive_share", "decoded_share", "codec_options"),
)
# All that a raw memory ignores.
COMPRESSION = ("codec", *OF_A_CODEC, "lambda2", "nme_raw_only", "equal_updates")
# What decides the tasks and their test images.
PROTOCOL = (
    *("dataset", "data", "from_run", "image_size", "classes"),
    *("base", "increment", "class_order", "holdout", "validation"),
    *("labels", "label_column", "class_depth", "test_split"),
)

_NEVER_MATTER = ("seed", "device", "left_to_auto", "skip_damaged", *_FREE_TO_CHANGE)
_OF_DECODED_IMAGES = ("codec", "ratio", *DIALS, "codec_options", "decoded_share")
_OF_A_LEARNER = [x.name for x in fields(Settings) if x.metadata["group"] == "Learner"]


def effective(
    config: Mapping[str, Any],
    processes: int,
    has_memory: bool,
    codec_parameters: Collection[str] = (),
) -> Config:
    """The settings that had an effect on the run, each in one spelling."""
    settings: Config = _with_defaults(config) | {"processes": processes}
    options = {name: _usual_number(x) for name, x in (settings["options"] or {}).items()}
    of_codec = {name: options.pop(name) for name in codec_parameters if name in options}
    settings |= {"options": options or None, "codec_options": of_codec or None}
    ignored = {*_NEVER_MATTER}
    if learner := LEARNERS.get(settings["learner"]):  # a user's own may not be registered now
        ignored |= set(_OF_A_LEARNER) - set(inspect.signature(learner).parameters)
        settings["augment"] = settings["augment"] or learner.default_augment
    if settings["codec"] == "raw":
        ignored |= set(COMPRESSION) - {"codec"}
    if not has_memory:
        decodes = settings["codec"] != "raw" and settings["decoded_share"]
        ignored |= {*BUDGET, *COMPRESSION, "lambda1"} - set(_OF_DECODED_IMAGES if decodes else ())
    if processes == 1:
        ignored.add("sync_bn")
    if settings["dataset"] not in OWN_DATA:
        ignored |= {"data", *LAYOUT_OPTIONS}
    if settings["base"] == settings["increment"]:
        settings["base"] = 0
    for name in BUDGET:
        if isinstance(settings[name], str) and settings["image_size"]:
            settings[name] = _usual_size(settings[name], 3 * settings["image_size"] ** 2)
    return {name: _usual_number(x) for name, x in settings.items() if name not in ignored}


def key(settings: Mapping[str, Any], without: Collection[str] = ()) -> str:
    """Equal for settings that are the same, apart from `without`."""
    kept = {name: x for name, x in settings.items() if name not in without and x is not None}
    return json.dumps(kept, sort_keys=True)


def protocol(settings: Mapping[str, Any]) -> str:
    return key({name: settings.get(name) for name in PROTOCOL})


def _usual_number(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _usual_size(size: str, image_bytes: int) -> int | str:
    """In images if it is a whole number of them, else in the largest unit that divides it."""
    nbytes = parse_size(size, image_bytes)
    if nbytes % image_bytes == 0:
        return nbytes // image_bytes
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 10**3}
    unit = next((name for name, x in units.items() if nbytes % x == 0), "B")
    return f"{nbytes // units.get(unit, 1)}{unit}"

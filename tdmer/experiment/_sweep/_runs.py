"""The distinct runs of a sweep, each with its settings and its folder."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tdmer.data._dataset import DataError
from tdmer.experiment._budget import DEFAULT_IMAGES, Budget
from tdmer.experiment._codec_choice import check_codec_settings, fill_codec_defaults
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._layers import _ALTERNATIVES, _plugins_of, _with_options_parsed, load_settings
from tdmer.experiment._options import _parameters
from tdmer.experiment._paths import user_path
from tdmer.experiment._settings import DIALS, Settings
from tdmer.experiment._sweep._file import OPTION, SweepFile, Values, spread_options
from tdmer.learners._registry import LEARNERS

_OF_CODES = (
    *DIALS,
    *("ratio", "mrdc", "raw_fraction", "max_error", "herd_coded"),
    *("adaptive_share", "decoded_share", "lambda2", "nme_raw_only"),
)
_PATHS = ("data", "labels", "from_run")
_DIGEST_LENGTH = 10
_LONGEST_WORD = 32
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class SweepRun:
    folder: Path
    preset: str | None
    values: Values  # on top of the preset
    settings: Settings
    choices: Values  # what the grid chose


def list_runs(file: SweepFile, flags: Mapping[str, object], folder: Path) -> list[SweepRun]:
    """In the order in which to start them. Raises for any mistake that shows without the data."""
    existing = {path.name.rpartition("-")[2]: path for path in sorted(folder.glob("*-*/"))}
    flags = spread_options(_with_options_parsed(flags))
    runs: dict[str, SweepRun] = {}
    for choices in file.combinations():
        values = _layered(file.shared, choices, flags)
        values.pop("out", None)
        preset = str(values.pop("preset")) if "preset" in values else None
        with blaming(choices):
            values = _simplified(values, load_settings(preset, None, values))
            settings = load_settings(preset, None, values)
            check_codec_settings(settings)
            Budget.of(settings, image_bytes=1)
        digest = _digest(settings)
        path = existing.get(digest, folder / f"{_label(preset, settings, choices)}-{digest}")
        runs.setdefault(digest, SweepRun(path, preset, values, settings, choices))
    return _sharers_apart(runs.values())


@contextmanager
def blaming(choices: Values) -> Iterator[None]:
    """Says which of the grid's combinations a mistake belongs to."""
    try:
        yield
    except (SettingsError, DataError) as error:
        named = ", ".join(f"{name} = {value!r}" for name, value in choices.items())
        raise type(error)(f"{error} (in the run with {named or 'no choices'})") from error


def _layered(*layers: Mapping[str, object]) -> Values:
    """As load_settings layers a file and flags, which reach it here as one."""
    merged: Values = {}
    for layer in layers:
        for names in _ALTERNATIVES:
            if any(name in layer for name in names):
                merged = {name: value for name, value in merged.items() if name not in names}
        merged.update(layer)
    options = {x.removeprefix(OPTION): merged.pop(x) for x in list(merged) if x.startswith(OPTION)}
    plugins = [path for layer in layers for path in _plugins_of(layer)]
    return merged | {name: x for name, x in (("options", options), ("plugins", plugins)) if x}


def _simplified(values: Values, settings: Settings) -> Values:
    """With one spelling of each path, and the default for all that this run would ignore."""
    values = dict(values)
    learner = LEARNERS[settings.learner]
    ignored = [x.name for x in fields(Settings) if x.metadata["group"] == "Learner"]
    if not learner.uses_memory:
        ignored += ["memory", "memory_per_class"]
        if not settings.decoded_share:
            values["codec"] = "raw"
    if values.get("codec", settings.codec) == "raw":
        ignored += _OF_CODES
    for name in _PATHS:
        if path := getattr(settings, name):
            values[name] = str(user_path(path))
    taken = _parameters(learner)
    defaults = {name: getattr(Settings, name) for name in ignored if name not in taken}
    return values | {name: x for name, x in defaults.items() if getattr(settings, name) != x}


def _digest(settings: Settings) -> str:
    """Settings at their default are left out, so that a new setting renames no folder."""
    settings = fill_codec_defaults(replace(settings, device=Settings.device))
    if settings.memory == DEFAULT_IMAGES:
        settings = replace(settings, memory=None)
    changed = {name: x for name, x in settings.config().items() if x != getattr(Settings, name)}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _label(preset: str | None, settings: Settings, choices: Values) -> str:
    words = [preset or settings.dataset, settings.learner, settings.codec]
    used = spread_options(settings.config())
    for name in choices:
        if name in ("preset", "dataset", "learner", "codec", "seed"):
            continue
        value = used.get(name)
        name = name.removeprefix(OPTION)
        if value is True:
            words.append(name)
        elif value is not None and value is not False:
            words.append(f"{name}={Path(str(value)).name if name in _PATHS else value}")
    safe = (re.sub(r"[^A-Za-z0-9=+._-]+", "_", word)[:_LONGEST_WORD] for word in words)
    return f"{'-'.join(safe)[:_LONGEST_LABEL]}-seed{settings.seed}"


def _sharers_apart(runs: Iterable[SweepRun]) -> list[SweepRun]:
    """Runs that may share a first task would wait for each other, so others come between them."""
    seen: Counter[object] = Counter()

    def turn(run: SweepRun) -> int:
        x = run.settings
        group = (x.seed, x.dataset, x.data, str(x.class_order), x.base or x.increment, x.backbone)
        seen[group] += 1
        return seen[group]

    return sorted(runs, key=turn)

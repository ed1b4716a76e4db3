"""`tdmer.run`: the command as a function, and what both of them print."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

from tdmer._api._display import make_console, print_forecast, print_summary, show_progress
from tdmer.codecs import BUILT_IN_CODECS, CODECS, Codec
from tdmer.data import TORCH, lent
from tdmer.experiment import (
    CODEC_OPTIONS,
    DECLARATIONS,
    RESULTS_FILE,
    Forecast,
    Monitor,
    Plan,
    ProcessGroup,
    Results,
    RunFolder,
    Settings,
    SettingsError,
    estimate_seconds,
    find_device,
    for_protocol,
    forecast,
    join_processes,
    launch,
    load_settings,
    make_plan,
    refuse_download,
    require_setting,
    running_on,
)
from tdmer.learners import LEARNERS
from tdmer.models import name_for
from tdmer.tools import printable

_KEYWORDS = ["preset", "overwrite", "dry_run", "quiet", *DECLARATIONS]


def run(
    file: str | os.PathLike[str] | None = None,
    *,
    preset: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Learn a sequence of tasks, as the command `tdmer run` does.

    For example, `tdmer.run(preset="demo", out="runs/demo")` needs no download. Repeating a call
    resumes an interrupted run, or returns a finished run's results without training.

    A `Dataset` gives PIL images, or tensors or arrays of uint8 or of floats from 0 to 1, without
    random transforms. Its labels are integers or text, and torchvision's `classes` names them.

    If memory runs out or a loader worker is killed, torch's or Python's own error is raised, so a
    script can retry with a smaller batch.

    A `backbone` module trains from its present weights. To freeze them, give `pretrained=True` as
    well as `freeze=True`.

    Args:
        file: The path of a TOML file of settings, or of one of PyCIL's JSON files. The file
            overrides the preset. The default is None.
        preset: The name of a preset; `tdmer run --list` shows them. The default is None.
        overwrite: Whether to start again if the folder already holds a run. The default is False.
        dry_run: Whether to check the settings and return a forecast, without training. The default
            is False.
        quiet: Whether to print nothing but warnings. The default is False.
        **settings: The flags of `tdmer run --help`, with `_` for `-`, such as `learner="der"` or
            `lr=0.05`. They override the file, and None leaves a setting unset. `--from`, `--plugin`
            and `--option` are `from_run`, `plugins` (a list) and `options` (a dict). `codec` also
            accepts an object, such as `tdmer.CP(rank=8)`. `dataset` accepts a torch `Dataset` of
            (image, label) items, or a training and a test one as a pair. `backbone` accepts a
            module, as `register_backbone` describes it.

    Returns:
        The content of results.json, as a dict. For example, `results["softmax"]["last"]` is the
        final accuracy in percent. A dry run returns `config`, `tasks`, `estimated` and `seconds`.
        `estimated` names the keys of a task that are only estimates, and `seconds` is None if the
        learner cannot take a step on random images.

    Raises:
        SettingsError: A setting is invalid, or the folder holds a run with other settings.
        DataError: The data is missing, damaged or laid out wrongly.
        DivergenceError: The loss or a weight is no longer finite.
    """
    if not isinstance(file, str | os.PathLike | None):
        raise SettingsError(f"file must be a path, not {file!r}; pass settings as keywords")
    for name in settings:
        require_setting("keyword", "from_run" if name == "from" else name, _KEYWORDS)
    with _objects_named(settings) as named:
        resolved = load_settings(
            None if preset is None else str(preset),
            None if file is None else Path(file),
            _as_flags(named),
        )
        results = perform(resolved, overwrite=overwrite, dry_run=dry_run, quiet=quiet)
    return json.loads(json.dumps(results))  # the same whether it was trained now or before


@contextmanager
def _objects_named(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings, with names in place of a backbone module and of torch data sets."""
    if isinstance(backbone := settings.get("backbone"), torch.nn.Module):
        settings = settings | {"backbone": name_for(backbone)}
    dataset = settings.get("dataset")
    if isinstance(dataset, str | os.PathLike | None):
        yield settings
        return
    if settings.get("data") is not None:
        raise SettingsError("dataset is an object that holds the images; drop data")
    is_pair = isinstance(dataset, tuple | list) and len(dataset) == 2
    with lent(*(dataset if is_pair else [dataset])) as name:
        yield settings | {"dataset": TORCH, "data": name}


def _as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    flags = {
        "from_run" if name == "from" else name: as_plain_value(value)
        for name, value in settings.items()
        if value is not None
    }
    for kind, registry in (("learner", LEARNERS), ("codec", CODECS)):
        if isinstance(flags.get(kind), type):
            flags[kind] = _name_of(flags[kind], kind, registry)
    return _with_codec_spelt_out(flags) if isinstance(flags.get("codec"), Codec) else flags


def as_plain_value(value: Any) -> Any:
    """As a TOML file would give it."""
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 stays 0.1
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return {key: as_plain_value(x) for key, x in value.items()}
    return [as_plain_value(x) for x in value] if isinstance(value, list | tuple | range) else value


def _name_of(owner: type, kind: str, registry: Mapping[str, type]) -> str:
    for name, registered in registry.items():
        if registered is owner:
            return name
    raise SettingsError(
        f"{owner.__name__} is not a registered {kind}, or has been replaced since; "
        f'put @tdmer.register_{kind}("NAME") above it'
    )


def _with_codec_spelt_out(flags: dict[str, Any]) -> dict[str, Any]:
    """A codec object stands for its name and its parameters."""
    codec, options = flags["codec"], flags.get("options", {})
    if not isinstance(options, dict):
        raise SettingsError(f"options must be a dictionary, not {options!r}")
    flags = flags | {"codec": _name_of(type(codec), "codec", CODECS), "options": options}
    for parameter in fields(codec):
        name, value = parameter.name, as_plain_value(getattr(codec, parameter.name))
        place = flags if name in CODEC_OPTIONS else options
        if place.get(name, value) != value:
            raise SettingsError(f"{name} is {place[name]!r}, but {value!r} in {codec}; give one")
        # A built-in codec's usual options go unrecorded, as they do under its name.
        if (
            name in CODEC_OPTIONS
            or value != parameter.default
            or type(codec) not in BUILT_IN_CODECS
        ):
            place[name] = value
    return flags


def perform(settings: Settings, *, overwrite: bool, dry_run: bool, quiet: bool = False) -> Results:
    check_folder(settings.folder())
    device = find_device(settings.device)
    with join_processes(device) as processes:
        console = make_console(quiet=quiet or not processes.leads)
        if dry_run:
            with running_on(device, settings.deterministic):
                return _dry_run(console, settings, processes)
        return _train(console, settings, processes, overwrite)


def check_folder(folder: Path) -> None:
    """What can be known without writing, and so before the data is read."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        fault = None if nearest.is_dir() else f"{nearest} is a file"
    except OSError as error:
        fault = error.strerror
    if fault:
        raise SettingsError(f"cannot write to the folder {folder}: {fault}; choose another --out")


def _train(
    console: Console, settings: Settings, processes: ProcessGroup, overwrite: bool
) -> Results:
    has_started = False

    def watch(plan: Plan) -> AbstractContextManager[Monitor]:
        nonlocal has_started
        has_started = True
        return show_progress(console, plan)

    results = launch(settings, processes, watch, overwrite)
    if not has_started:
        console.print("This run had already finished; --overwrite trains it again.")
    print_summary(console, results)
    console.print(
        printable(f"The results are in {settings.folder() / RESULTS_FILE}"), soft_wrap=True
    )
    return results


def _dry_run(console: Console, settings: Settings, processes: ProcessGroup) -> Forecast:
    refuse_download(settings)
    plan, folder = for_protocol(make_plan(settings, processes)), settings.folder()
    expected = forecast(plan) | {"seconds": estimate_seconds(plan, processes.size)}
    print_forecast(console, plan, expected)
    note = ", which already holds a run" if RunFolder(folder).holds_run else ""
    console.print(
        printable(f"Nothing was written. The results would go to {folder}{note}"), soft_wrap=True
    )
    return expected

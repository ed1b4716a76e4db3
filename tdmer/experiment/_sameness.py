"""Whether two runs are the same. Resuming, sweeps and reports all go by `identity`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdmer.codecs import Raw
from tdmer.data import (
    OWN_DATASETS,
    DataError,
    Dataset,
    check_images,
    find_images,
    some,
    with_checksums,
)
from tdmer.experiment._checkpoint import Checkpoint, Inventory
from tdmer.experiment._compression import left_to_auto
from tdmer.experiment._continuation import check_parent
from tdmer.experiment._data import (
    changed_classes,
    open_data,
    open_own_data,
    take_fingerprint,
)
from tdmer.experiment._device import find_device
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._migrations import check_known, former_data_record, former_defaults
from tdmer.experiment._network import with_earlier_weights
from tdmer.experiment._paths import is_stored_as, user_path
from tdmer.experiment._plan import Plan, fill_defaults, make_plan
from tdmer.experiment._processes import ProcessGroup
from tdmer.experiment._settings import (
    AUTO,
    CODEC_OPTIONS,
    DECLARATIONS,
    Role,
    Settings,
    dialled_option,
    names_with,
)
from tdmer.experiment._store import START_AGAIN, Results, RunFolder, read_finished
from tdmer.learners import LEARNERS
from tdmer.models import backbone_code

Config = Mapping[str, Any]

# Planning derives these from things that may be gone later, such as a folder's first files.
_DERIVED = ("image_size", "input_size", "weights_hash", "gentle_rate")
_EDITED = " (its code was edited)"
_REBUILT = (
    " (its code was edited, or the backbone has other layers or first weights; a module "
    "gets new random ones each time unless torch.manual_seed comes before it)"
)


def identity(config: Config, has_memory: bool | None = None) -> dict[str, Any]:
    """The settings that have an effect on a run, each in one spelling.

    A user's learner may not be registered now; its results then tell whether it `has_memory`.
    """
    learner, is_raw = LEARNERS.get(config["learner"]), config["codec"] == Raw.name
    if has_memory is None:
        has_memory = learner is None or learner.uses_memory
    ignored = {*names_with(Role.UNRECORDED)}
    if is_raw or not has_memory:
        ignored |= {*names_with(Role.COMPRESSION | Role.NEEDS_CODES)}
    if not has_memory:
        ignored |= {"codec", *names_with(Role.BUDGET | Role.NEEDS_MEMORY)}
        if config["decoded_share"] and not is_raw:
            ignored -= {"codec", *names_with(Role.DECODING)}
    kept = {name: _whole(x) for name, x in config.items() if name not in ignored}
    return kept | {
        "base": 0 if config["base"] == config["increment"] else config["base"],
        "augment": config["augment"] or (learner and learner.default_augment),
        "options": {name: _whole(x) for name, x in (config["options"] or {}).items()} or None,
    }


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def differences(first: Config, second: Config, apart_from: Collection[str] = ()) -> list[str]:
    """The settings that make two runs different."""
    one, other = identity(first), identity(second)
    return [x for x in one | other if x not in apart_from and one.get(x) != other.get(x)]


def changed_settings(
    request: Settings, stored: Config, folder: Path, class_count: int | None = None
) -> dict[str, Any]:
    """The request's values that keep it from meaning the run in `folder`. No data is opened.

    Without the data set's `class_count`, a request to shuffle all classes matches any number.
    Raises SettingsError if the run has a setting that this release lacks.
    """
    try:
        check_known(stored, DECLARATIONS, "settings")
    except ValueError as error:
        raise SettingsError(f"Cannot use the run in {folder}: {error}") from None
    # These have no effect on a raw memory, but auto might not have chosen one.
    steering = names_with(Role.DECODING) if request.codec == AUTO and stored["left_to_auto"] else ()
    names = [name for name in steering if getattr(request, name) not in (None, stored[name])]
    request = _with_earlier_choices(request.with_defaults(former_defaults(stored)), stored)
    now = fill_defaults(request, stored["image_size"]).config()
    for name in names_with(Role.PATH):
        if now.get(name) and stored[name] and is_stored_as(now[name], stored[name], folder):
            now[name] = stored[name]
    if request.classes is None and request.from_run is None:
        order, available = request.class_order, class_count or stored["classes"]
        now["classes"] = available if isinstance(order, int) else len(order)
    names += differences(now, stored, apart_from=["device"])
    causes = [name for name in names if getattr(request, name) is not None]  # the rest may follow
    return {name: now[name] for name in causes or names}


def _with_earlier_choices(request: Settings, stored: Config) -> Settings:
    """What the run chose when it began holds, even if tdmer's rules or the machine have changed."""
    names = [name for name in _DERIVED if getattr(request, name) is None]
    names += ["precision"] * (request.precision == AUTO)
    chosen: dict[str, Any] = {}
    if request.codec == AUTO and stored["left_to_auto"]:
        chosen["left_to_auto"] = left_to_auto(request)
        names += chosen["left_to_auto"]
    elif request.ratio is not None and request.ratio == stored["ratio"]:
        names += [name for name in CODEC_OPTIONS if getattr(request, name) is None]
        if (dial := dialled_option(request)) in (options := stored["options"] or {}):
            chosen["options"] = {dial: options[dial]} | (request.options or {})
    chosen |= {name: stored[name] for name in names}
    return replace(with_earlier_weights(request, stored), **chosen)


def plan_resumed(
    request: Settings, processes: ProcessGroup, run: Checkpoint, parent: Checkpoint | None = None
) -> Plan:
    """Refuse a request that does not mean this run. The run goes on with its stored settings."""
    count = len(run.inventory.class_names)
    changes = changed_settings(request, run.config, request.folder(), count)
    place = {"processes": processes.size, "device": find_device(request.device).type}
    before = {**run.config, "processes": run.processes}
    _refuse(changes | {x: y for x, y in place.items() if y != before[x]}, before, request)
    own = {"device", *names_with(Role.PATH)}  # which are stored in another form
    stored = {name: run.config[name] for name in Settings.recorded() if name not in own}
    return make_plan(replace(request, **stored, out=str(request.folder())), processes, parent, run)


def check_finished(
    request: Settings, processes: ProcessGroup, stored: Config, run: Checkpoint | None
) -> None:
    """Refuse a request that does not mean this run. Its checkpoint or data may have gone."""
    count = len(run.inventory.class_names) if run else None
    _refuse(changed_settings(request, stored, request.folder(), count), stored, request)
    if run and run.lineage and request.from_run:
        check_parent(read_finished(request.from_run)[0], run, request.from_run)
    if run is None and request.classes is None and request.from_run is None:
        with suppress(DataError):
            count = len(open_data(request, processes).dataset.class_names)
        _refuse(changed_settings(request, stored, request.folder(), count), stored, request)


def _refuse(changes: Config, stored: Config, request: Settings) -> None:
    of_learner = _REBUILT if backbone_code(str(request.backbone)) else _EDITED
    causes = {"learner_hash": of_learner, "codec_hash": _EDITED}
    if faults := [
        f"{name} was {stored[name]!r} and is now {value!r}{causes.get(name, '')}"
        for name, value in changes.items()
    ]:
        raise SettingsError(
            f"{request.folder()} holds a run with other settings: {'; '.join(faults)}. "
            f"Restore them, {START_AGAIN}"
        )


# Whether a finished run's results still describe the user's data.


def check_same_data(settings: Settings, folder: RunFolder, results: Results, remedy: str) -> None:
    """Raise DataError if images were added, removed or edited. Whole classes may be deleted."""
    if settings.dataset not in OWN_DATASETS or not (before := _data_record(folder, results)):
        return
    settings = replace(settings, image_size=results["config"]["image_size"], skip_damaged=True)
    try:
        faults = _find_changes(settings, results, before)
    except DataError as error:
        faults = [] if _has_gone(settings) else [f"it cannot be read ({error})"]
    if faults:
        raise DataError(
            f"the data has changed since the run in {folder.path} finished: {some(faults)}; "
            f"restore it, {remedy}"
        )


def _find_changes(settings: Settings, results: Results, before: Mapping[str, Any]) -> list[str]:
    names, known = results["class_names"], before["class_names"]
    dataset, options = open_own_data(settings, known, Inventory(known, [], [], before["layout"]))

    def changes(checked: Dataset) -> list[str]:
        numbers = {name: number for number, name in enumerate(checked.class_names)}
        order = [numbers.get(name, -1) for name in names]
        return changed_classes(before["files"], take_fingerprint(checked, order), names)

    if faults := changes(with_checksums(dataset, {*names})):  # only decoding tells what is damaged
        classes = [x for x, name in enumerate(dataset.class_names) if name in {*names}]
        faults = changes(check_images(dataset, classes, options)[0])
    if faults or not len(dataset.train.classes):
        return faults
    try:
        present = open_own_data(settings, known)[0].class_names
    except DataError:
        has_grown = any(x.startswith("classes that came after") for x in dataset.found.passed_over)
        if "data" in results or has_grown:
            raise
        return []  # an earlier release took data that this one refuses
    if {*present}.isdisjoint(known):  # an earlier release read it in another way
        return []
    return [f"class {name!r} is new" for name in present if name not in {*known}]


def _has_gone(settings: Settings) -> bool:
    root = user_path(settings.data or ".")
    if not root.is_dir():
        return not root.exists()
    if settings.dataset == "parquet":
        return not any(x.suffix.lower() == ".parquet" for x in root.rglob("*"))
    return not any(find_images(root))


def _data_record(folder: RunFolder, results: Results) -> Mapping[str, Any] | None:
    if "data" in results:
        return results["data"]
    with suppress(SettingsError):
        if run := folder.read_checkpoint():
            return former_data_record(run.config, vars(run.inventory))
    return None

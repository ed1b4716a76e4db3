"""`tdmer.learn`: `tdmer.run` with the defaults that suit a folder of one's own photos."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from tdmer._api._display import make_console, show_progress
from tdmer._api._outcome import print_outcome
from tdmer._api._perform import check_folder
from tdmer._api._run import as_plain_value
from tdmer.data import ORIGIN_BYTES
from tdmer.experiment import (
    Changes,
    ProcessGroup,
    Settings,
    SettingsError,
    count_images,
    launch,
    load_settings,
    open_request,
    parse_size,
    read_finished,
    require_known,
    revise,
    run_folder,
    typed_name,
    user_path,
)
from tdmer.models import TIMM_PREFIX

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
TUNED_BACKBONE = "timm/resnet18.a1_in1k"
LEARN_SETTINGS = (
    *("labels", "label_column", "class_depth", "test_split", "holdout", "skip_damaged"),
    *("image_size", "memory_per_class", "quality", "epochs", "lr", "seed", "device", "workers"),
)

_LEARNERS = {False: "probe", True: "latent"}  # by `tune`
_STORAGE = {
    "codec": "sparse-tucker",
    "quality": 50,
    "raw_fraction": 0,
    "adaptive_share": 0,
    "archive": True,
}
_LOWEST_RATIO = 5  # that SparseTucker reaches on a class of very detailed photos
_FEATURE_BYTES = 4096
_MOST_A_CLASS, _MOST_BYTES = 2000, 2 << 30

Path = str | os.PathLike[str]


def learn(
    data: Path | None = None,
    *,
    out: Path | None = None,
    from_run: Path | None = None,
    backbone: str | None = None,
    tune: bool | None = None,
    forget: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    merge: Mapping[str, str] | None = None,
    remove: Path | Sequence[Path] = (),
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Learn a folder of photos, or change what a run has learnt, as `tdmer learn` does.

    Args:
        data: The folder that holds a folder of photos for each class. Leave it out to change the
            run that `from_run` names.
        out: The new run's folder. By default it is named after the data, or after `from_run`.
        from_run: The folder of an earlier `learn`, to add to or to change. Its photos are not
            needed, and it is left as it is.
        backbone: A pretrained model of the timm library, as "timm/NAME". With `from_run`, the new
            backbone learns from the memory alone.
        tune: Whether to train the backbone's last stage too, which takes longer. By default it is
            off, or as in `from_run`.
        forget: The names of classes to drop.
        rename: A dict from the names of classes to their new names.
        merge: A dict from the names of classes to the classes that they join.
        remove: The files whose images are to leave the memory, by their names or paths.
        overwrite: Whether to start again if `out` already holds a run. The default is False.
        quiet: Whether to print nothing but warnings. The default is False.
        **settings: The other flags of `tdmer learn --help`, with `_` for `-`.

    Returns:
        The content of results.json, as a dict, as `tdmer.run` returns it.

    Raises:
        SettingsError: An argument is invalid, or the backbone's weights cannot be loaded.
        DataError: The data is missing, damaged or laid out wrongly.
    """
    for name in settings:
        require_known("keyword", name, LEARN_SETTINGS)
    given = settings | {"data": data, "out": out, "from_run": from_run}
    flags = {name: as_plain_value(x) for name, x in given.items() if x is not None}
    changes = Changes(_listed(forget), _pairs(rename), _pairs(merge), _listed(remove))
    if backbone is not None and not backbone.startswith(TIMM_PREFIX):
        raise SettingsError(
            f"learn needs a pretrained backbone, such as {TUNED_BACKBONE}; "
            f"tdmer run can train {backbone} from nothing"
        )
    console = make_console(quiet)
    watch = partial(show_progress, console, brief=True)
    if from_run is None:
        if data is None or changes != Changes():
            raise SettingsError("give a folder of photos to learn, or --from RUN to change a run")
        request = _sized(_first_flags(flags, backbone, bool(tune)))
    else:
        network = _other_network(from_run, backbone, tune, may_repeat=data is not None)
        is_changed = bool(network) or changes != Changes()
        if is_changed == (data is not None):
            raise SettingsError(
                "with --from, give either new photos or changes (--forget, --rename, --merge, "
                "--remove, --backbone, --tune); to do both, use one command after the other"
            )
        if is_changed:
            parent = run_folder(from_run).resolve()
            request = load_settings(flags={"out": f"{parent}-changed"} | flags)
        else:
            request = _sized(flags)
    check_folder(request.folder())
    if data is None:
        results = revise(request, changes, network, watch, overwrite)
    else:
        results = launch(request, ProcessGroup(), watch, overwrite)
    is_tuned = results["config"]["learner"] == _LEARNERS[True]
    retains = is_tuned and changes.moves_images and not network
    print_outcome(console, results, request.folder(), may_retain=retains)
    return json.loads(json.dumps(results))


def _listed(values: Any) -> tuple[str, ...]:
    several = [values] if isinstance(values, str | os.PathLike) else values
    return tuple(typed_name(str(as_plain_value(x))) for x in several)


def _pairs(mapping: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(mapping, Mapping | None):
        raise SettingsError(f'rename and merge take a dict, as {{"old": "new"}}, not {mapping!r}')
    return dict(zip(_listed(mapping or {}), _listed((mapping or {}).values()), strict=True))


def _first_flags(flags: dict[str, Any], backbone: str | None, tune: bool) -> dict[str, Any]:
    own = {
        "dataset": "folder",
        "learner": _LEARNERS[tune],
        "backbone": backbone or (TUNED_BACKBONE if tune else BACKBONE),
        "pretrained": True,
        "out": f"runs/{user_path(flags['data']).resolve().name}",
    }
    return _STORAGE | own | flags


def _other_network(
    from_run: Path, backbone: str | None, tune: bool | None, may_repeat: bool
) -> dict[str, Any]:
    """The learner and the backbone, if the network is to start again from published weights.

    With `may_repeat`, naming the run's own backbone changes nothing.
    """
    config = read_finished(from_run)[0].config
    if not config.get("archive") or config["learner"] not in _LEARNERS.values():
        raise SettingsError(f"{from_run} was not made by tdmer learn; go on with tdmer run --from")
    learner = config["learner"] if tune is None else _LEARNERS[tune]
    is_same = backbone is None or (may_repeat and backbone == config["backbone"])
    if learner == config["learner"] and is_same:
        return {}
    if backbone is None and tune and config["backbone"] == BACKBONE:
        backbone = TUNED_BACKBONE
    return {"learner": learner, "backbone": backbone or config["backbone"], "options": None}


def _sized(flags: dict[str, Any]) -> Settings:
    """The settings, with all new classes in one task and a memory that suits the photos."""
    draft = open_request(load_settings(flags=flags), ProcessGroup(), None)
    names, image_bytes = draft.lineage.class_names, math.prod(draft.dataset.image_shape)
    new = sorted(names[draft.lineage.inherited_classes :])
    chosen: dict[str, Any] = {"increment": max(1, len(new))} | ({"class_order": new} if new else {})
    counts = zip_longest(
        count_images(draft.dataset, draft.order)[0], draft.inherited_sizes, fillvalue=0
    )
    images = min(max(map(sum, counts)), _MOST_A_CLASS)
    needed = images * (image_bytes // _LOWEST_RATIO + _FEATURE_BYTES + ORIGIN_BYTES)
    earlier = parse_size(draft.request.memory_per_class or 0, image_bytes)
    total = max(_MOST_BYTES, earlier * draft.lineage.inherited_classes)
    chosen["memory_per_class"] = f"{min(max(needed, earlier), total // len(names))}B"
    return load_settings(flags=chosen | flags)

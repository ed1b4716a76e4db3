"""Settings from their three sources: flags override the file, which overrides the preset."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from tdmer.experiment._codec_choice import make_codec
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.experiment._heritage import inherited_settings, without_inherited
from tdmer.experiment._options import parse_options
from tdmer.experiment._paths import user_path
from tdmer.experiment._plugins import load_plugins
from tdmer.experiment._presets import LEARNER_CHANGES, PRESETS
from tdmer.experiment._pycil_settings import read_pycil_settings
from tdmer.experiment._settings import AUTO, DIALS, Settings
from tdmer.experiment._settings_file import parse_toml
from tdmer.learners._registry import LEARNERS
from tdmer.models._registry import TIMM_PREFIX, find_backbone

# Ways to say one thing. Any of them replaces all that an earlier source said.
_ALTERNATIVES = (("memory", "memory_per_class"), ("ratio", *DIALS))
_USUAL_BACKBONES = [f"resnet{depth}" for depth in (8, 18, 20, 32, 44, 56, 110)]


def load_settings(
    preset: str | None = None, file: Path | None = None, flags: Mapping[str, object] | None = None
) -> Settings:
    """Also runs the plugins that the file and the flags name."""
    from_file = _read_file(file) if file is not None else {}
    flags = _with_options_parsed(flags or {})
    file_preset = from_file.pop("preset", None)
    if preset is None and file_preset is not None:
        preset = str(file_preset)
    if preset is not None:
        require_known("preset", preset, PRESETS)

    plugins = [path for layer in (from_file, flags) for path in _plugins_of(layer)]
    load_plugins(plugins)
    merged: dict[str, Any] = {}
    lowest = _lowest_layer(preset, from_file | flags)
    if (from_file | flags).get("from_run") is not None:
        from_file, flags = without_inherited(from_file), without_inherited(flags)
    for layer in (lowest, from_file, flags):
        for names in _ALTERNATIVES:
            if any(name in layer for name in names):
                merged.update(dict.fromkeys(names))
        earlier, options = merged.get("options"), layer.get("options")
        merged.update(layer)
        if isinstance(earlier, dict) and isinstance(options, dict):
            merged["options"] = earlier | options
    merged["plugins"] = list(dict.fromkeys(plugins)) or None  # never the lowest layer's
    settings = Settings(**merged)
    _check_backbone(settings.backbone)
    if settings.from_run is not None:
        _check_codec_kept(settings, lowest.get("options"))
    if settings.tensorboard and find_spec("tensorboard") is None:
        raise SettingsError('tensorboard is not installed; run pip install ".[tensorboard]"')
    return settings


def _with_options_parsed(flags: Mapping[str, object]) -> dict[str, object]:
    """The command line gives options as a list of NAME=VALUE."""
    texts = flags.get("options")
    is_typed = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    return dict(flags) | ({"options": parse_options(cast(list[str], texts))} if is_typed else {})


def _plugins_of(layer: Mapping[str, object]) -> list[str]:
    named = layer.get("plugins") or []
    paths: list[Any] = named if isinstance(named, list) else [named]
    if not all(isinstance(path, str) for path in paths):
        raise SettingsError(f"plugins must be a list of Python files, not {named!r}")
    return paths


def _check_codec_kept(settings: Settings, inherited_options: Any) -> None:
    """The inherited memory goes on with its own codec, whatever the options say."""
    before = make_codec(replace(settings, options=inherited_options))
    if make_codec(settings) != before:
        raise SettingsError(
            f"the codec comes from {settings.from_run}, as {before}; drop its options"
        )


def _check_backbone(name: str | None) -> None:
    """Before the data is opened, which may take a download."""
    known = [*_USUAL_BACKBONES, *(x.own_backbone for x in LEARNERS.values() if x.own_backbone)]
    if name is None or name in known or name.startswith(TIMM_PREFIX):
        return
    try:
        find_backbone(name, image_shape=(3, 32, 32))
    except ValueError as error:
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f". Did you mean {nearest[0]!r}?" if nearest else ""
        raise SettingsError(f"{error}{hint}") from error


def _lowest_layer(preset: str | None, given: Mapping[str, object]) -> Mapping[str, object]:
    """The preset, or the settings of the run that this one continues."""
    if (from_run := given.get("from_run")) is None:
        return _preset_for(preset, given) if preset else {}
    if preset is not None:
        raise SettingsError(f"--from takes its settings from {from_run}; drop the preset")
    return inherited_settings(str(from_run), given)


def _preset_for(preset: str, given: Mapping[str, object]) -> dict[str, object]:
    """Without the values that belong to a backbone or a codec that has been replaced."""
    learner = str(given.get("learner", Settings.learner))
    values = PRESETS[preset] | LEARNER_CHANGES.get((preset, learner), {})
    if learner in LEARNERS and LEARNERS[learner].own_backbone:
        values |= {"backbone": None, "stem": None}
    if given.get("backbone", "resnet18") != "resnet18":
        values |= {"stem": None}
    if given.get("codec", "cp") != "cp":
        values |= {"rank": None, "max_error": None}
    if given.get("codec") == AUTO:
        values |= {"raw_fraction": None}
    return values


def _read_file(path: Path) -> dict[str, object]:
    path = user_path(path)
    if str(path) in PRESETS and not path.is_file():
        raise SettingsError(f"there is no file {path}; did you mean --preset {path}?")
    if path.suffix.lower() == ".json":
        return read_pycil_settings(path)
    return _read_toml(path)


def _read_toml(path: Path) -> dict[str, object]:
    table = parse_toml(path)
    known = ["preset", *(setting.name for setting in fields(Settings))]
    values: dict[str, object] = {}
    for key, value in table.items():
        name = "from_run" if key == "from" else key.replace("-", "_")
        if isinstance(value, dict) and name != "options":
            advice = "run it with tdmer sweep" if key == "grid" else "put settings at the top level"
            raise SettingsError(f"{path} has a table [{key}], but only [options] is read; {advice}")
        require_known(f"setting in {path}:", name, known)
        if name in values:
            raise SettingsError(f"{path} sets {name} twice")
        values[name] = value
    return values

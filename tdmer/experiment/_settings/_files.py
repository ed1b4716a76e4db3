"""Parsing a TOML or JSON file of settings, within limits of size and nesting."""

import io
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tdmer.experiment._errors import SettingsError
from tdmer.experiment._paths import user_path

_MOST_MEBIBYTES = 1
_MOST_LEVELS = 32

_KEY_PART = r"""[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{_MOST_LEVELS}}}")


def parse_toml(path: Path) -> dict[str, Any]:
    return _parse(path, "TOML", _load_toml)


def parse_json(path: Path) -> Any:
    return _parse(path, "JSON", json.loads)  # json.loads handles byte order marks and UTF-16


def _parse(path: Path, language: str, load: Callable[[bytes], Any]) -> Any:
    most_bytes = _MOST_MEBIBYTES << 20
    try:
        with user_path(path).open("rb") as stream:
            data = stream.read(most_bytes + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise SettingsError(
            f"{path} is past the limit of {_MOST_MEBIBYTES} MiB for a settings file; "
            "check that it is the right file, or shorten it"
        )
    try:
        content = load(data)
        _check_depth(content, _MOST_LEVELS)
    except RecursionError:
        raise SettingsError(
            f"{path} is nested past the limit of {_MOST_LEVELS} levels for a settings file; "
            "flatten its lists and tables"
        ) from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise SettingsError(f"{path} is not valid {language}: {error}") from error
    return content


def _load_toml(data: bytes) -> dict[str, Any]:
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if _DEEP_KEY.search(text):  # tomllib's time and memory are quadratic in a key like a.b.c…
        raise RecursionError
    return tomllib.loads(text)


def _check_depth(value: object, levels: int) -> None:
    """Raise RecursionError beyond `levels` of nesting, as the parsers do for far deeper files."""
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, levels - 1)

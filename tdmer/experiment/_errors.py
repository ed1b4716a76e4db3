"""Errors that the command line reports in one line."""

import difflib
from collections.abc import Collection


class SettingsError(ValueError):
    """The settings ask for something that cannot be done."""


class DivergenceError(RuntimeError):
    """The loss is no longer a finite number."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
        raise SettingsError(f"unknown {kind} {name!r}; {hint}")

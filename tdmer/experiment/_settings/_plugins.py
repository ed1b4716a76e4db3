"""Users' Python files, which register learners and codecs."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from tdmer.experiment._errors import SettingsError

_sources: dict[Path, bytes] = {}  # each plugin's content when it last ran without an error
_running: list[Path] = []


def load_plugins(paths: Iterable[str | os.PathLike[str]] | None) -> None:
    """Run each file, unless it has already run with its present content.

    This executes the files, so pass only paths that the user gave.
    """
    if _running:  # called by a plugin; the outer call puts "the plugin … failed" before this
        raise SettingsError('it starts a run; put that under if __name__ == "__main__":')
    for given in paths or ():
        try:
            path = Path(given).expanduser().resolve()
            source = path.read_bytes()
        except (OSError, RuntimeError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise SettingsError(f"cannot read the plugin {given}: {reason}") from error
        if _sources.get(path) != source:
            try:
                _execute(path, source)
            except (Exception, SystemExit) as error:
                raise SettingsError(f"the plugin {given} failed{_cause(error, path)}") from error
            _sources[path] = source


def _execute(path: Path, source: bytes) -> None:
    """Run the source as a new module. Like a script, it can import the files beside it."""
    module = ModuleType(f"tdmer_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    _running.append(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        _running.pop()


def _cause(error: BaseException, path: Path) -> str:
    """The end of the error message: the plugin's line that failed, and the error."""
    lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
    place = f" at line {lines[-1]}" if lines else ""
    kind = "" if isinstance(error, SettingsError) else f"{type(error).__name__}: "
    return f"{place}: {kind}{error}"

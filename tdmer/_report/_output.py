"""The report's folder, in which only an earlier report's own, unedited files are replaced."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

from tdmer.codecs import write_atomically
from tdmer.experiment import SettingsError

_LEDGER = ".tdmer-report.json"  # lists "checksum name" for each file that a report wrote


class ReportFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path = path
        self._overwrite = overwrite
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            cause = "it is a file" if path.is_file() else error.strerror
            raise SettingsError(
                f"cannot write to the folder {path}: {cause}; choose another --out"
            ) from error
        try:
            self._written = set(map(str, json.loads((path / _LEDGER).read_bytes())))
        except (FileNotFoundError, ValueError, TypeError):
            self._written = set()

    def check(self, names: Iterable[str]) -> None:
        for path in (self._path / name for name in names):
            if path.is_dir():
                raise SettingsError(f"{path} is a folder; choose another --out")
            if os.path.lexists(path) and not (self._overwrite or self._is_ours(path)):
                raise SettingsError(
                    f"{path} was edited, or is not from a report; "
                    "choose another --out, or add --overwrite to replace it"
                )

    def write(self, files: Mapping[str, bytes]) -> None:
        """Also removes the earlier report's other plots, which would pass for this one's."""
        self.check(files)
        entries = {_entry(name, content) for name, content in files.items()}
        self._record(self._written | entries)  # first, so that an interruption disowns no file
        for name, content in files.items():
            write_atomically(self._path / name, content)
        earlier = {entry.partition(" ")[2] for entry in self._written} - set(files)
        for path in list(self._path.iterdir()):
            if path.name in earlier and self._is_ours(path):
                path.unlink()
        self._record(entries)

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and _entry(path.name, path.read_bytes()) in self._written

    def _record(self, entries: set[str]) -> None:
        write_atomically(self._path / _LEDGER, json.dumps(sorted(entries), indent=0).encode())


def _entry(name: str, content: bytes) -> str:
    return f"{sha256(content).hexdigest()} {name}"

"""Paths as users type them, and the files in a run's folder."""

import os
from pathlib import Path

from tdmer.experiment._errors import SettingsError

RESULTS_FILE = "results.json"
CHECKPOINT_FILE = "checkpoint.safetensors"


def user_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise SettingsError(f"{path} starts with ~, but names no home folder; try ~/") from None


def run_folder(run: str | os.PathLike[str]) -> Path:
    """A run's folder, given either the folder or the checkpoint or results.json in it."""
    path = user_path(run)
    return path.parent if path.name in (CHECKPOINT_FILE, RESULTS_FILE) else path

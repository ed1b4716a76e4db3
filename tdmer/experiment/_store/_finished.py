"""Opens a finished run, to use its network or to teach it more."""

import os

from tdmer.codecs import open_record
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._paths import CHECKPOINT_FILE, run_folder
from tdmer.experiment._store._checkpoint import Checkpoint
from tdmer.experiment._store._lineage import Lineage


def read_finished(run: str | os.PathLike[str]) -> tuple[Checkpoint, Lineage]:
    folder = run_folder(run)
    if not (folder / CHECKPOINT_FILE).is_file():
        fault = f"has no {CHECKPOINT_FILE}" if folder.is_dir() else "is not a folder"
        raise SettingsError(f"{folder} {fault}; give the folder of a finished run")
    try:
        with open_record(folder / CHECKPOINT_FILE) as record:
            checkpoint = Checkpoint.from_record(record)
    except ValueError as error:
        raise SettingsError(str(error)) from error
    if (lineage := checkpoint.lineage) is None:
        raise SettingsError(
            f"the checkpoint in {folder} does not say how its images were prepared; "
            "repeat the run with --overwrite"
        )
    if checkpoint.position or checkpoint.finished[-1].classes < len(lineage.class_names):
        raise SettingsError(
            f"the run in {folder} has not finished; repeat its command to resume it"
        )
    return checkpoint, lineage

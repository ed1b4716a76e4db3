"""A run's folder: its checkpoint and its results, and what `--from` takes from a finished run."""

from tdmer.experiment._store._checkpoint import (
    Checkpoint,
    Position,
    pack_optimizer,
    restore_optimizer,
)
from tdmer.experiment._store._continuation import (
    check_parent,
    inherited_settings,
    without_inherited,
)
from tdmer.experiment._store._finished import read_finished
from tdmer.experiment._store._folder import START_AGAIN, RunFolder, make_folder
from tdmer.experiment._store._inventory import Fingerprint, Inventory
from tdmer.experiment._store._lineage import Lineage
from tdmer.experiment._store._results import CLASSIFIERS, FORMAT, Accuracy, Results, TaskResult
from tdmer.experiment._store._results_file import UnusableResults, read_results_file

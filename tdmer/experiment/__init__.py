"""Settings and presets, the training loop, evaluation and results.

The names below are for the other packages of tdmer. They may change in any release.
"""

from tdmer.experiment._archive import (
    GUESS,
    SCORE,
    archive_extra_bytes,
    new_archive,
    renew_extras,
)
from tdmer.experiment._checkpoint import Checkpoint, Inventory, Lineage, Position, TaskResult
from tdmer.experiment._compression import check_codec_settings, fill_codec_defaults
from tdmer.experiment._data import count_images, find_class_order, open_own_data
from tdmer.experiment._device import default_workers, find_device, running_on
from tdmer.experiment._dry_run import Forecast, estimate_seconds, forecast, refuse_download
from tdmer.experiment._errors import DivergenceError, SettingsError, require_known
from tdmer.experiment._evaluation import Calibrator
from tdmer.experiment._inputs import MAPS
from tdmer.experiment._launch import Origin, Watch, launch
from tdmer.experiment._loading import (
    load_settings,
    merge_sources,
    parse_toml,
    plugins_of,
    with_options_parsed,
)
from tdmer.experiment._migrations import (
    CLASSIFIERS,
    FORMAT,
    former_defaults,
    upgraded,
    usual_classifier,
)
from tdmer.experiment._model import Model, load_model
from tdmer.experiment._monitors import Monitor
from tdmer.experiment._online import for_protocol
from tdmer.experiment._paths import (
    CHECKPOINT_FILE,
    RESULTS_FILE,
    is_plain_path,
    last_part,
    run_folder,
    stored_path,
    user_path,
)
from tdmer.experiment._plan import Plan, fill_defaults, make_plan, plan_prepared
from tdmer.experiment._processes import ProcessGroup, join_processes
from tdmer.experiment._sameness import changed_settings, check_same_data, differences, identity
from tdmer.experiment._settings import (
    AUTO,
    CODEC_OPTIONS,
    DECLARATIONS,
    DEFAULT_IMAGES,
    LEARNER_CHANGES,
    OPTION,
    PRESETS,
    PUBLISHED,
    PUBLISHED_RIVALS,
    Budget,
    Resolved,
    Role,
    Settings,
    Values,
    check_plugins_named,
    default_options,
    gather_options,
    load_plugins,
    names_with,
    parse_options,
    parse_size,
    require_setting,
    spread_options,
    value_types,
)
from tdmer.experiment._store import (
    START_AGAIN,
    Results,
    RunFolder,
    UnusableResults,
    make_folder,
    read_finished,
    read_results_file,
)

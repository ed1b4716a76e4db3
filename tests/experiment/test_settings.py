import pytest

from tdmer.experiment import (
    DECLARATIONS,
    PRESETS,
    PUBLISHED,
    PUBLISHED_RIVALS,
    SettingsError,
    load_settings,
    parse_size,
)
from tdmer.learners._registry import LEARNERS


@pytest.fixture
def toml(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "run.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


def test_flags_override_the_file_which_overrides_the_preset(toml):
    file = toml('preset = "quick"\nincrement = 4\nseed = 7\nepoch-scale = 1\n')
    settings = load_settings(file=file, flags={"seed": 1})
    assert (settings.classes, settings.increment, settings.seed) == (20, 4, 1)
    assert repr(settings.epoch_scale) == "1.0"
    assert load_settings("cifar100-b50-inc10", file).base == 50


def test_either_form_of_budget_replaces_an_earlier_one(toml):
    file = toml("memory_per_class = 20")
    settings = load_settings("quick", file)
    assert (settings.memory, settings.memory_per_class) == (None, 20)
    settings = load_settings("quick", file, {"memory": "1MiB"})
    assert (settings.memory, settings.memory_per_class) == ("1MiB", None)


def test_a_file_saved_on_windows(toml):
    file = toml("# réglages\r\ndata = 'C:\\données'\r\nseed = 3\r\n", "utf-8-sig")
    settings = load_settings(file=file)
    assert (settings.data, settings.seed) == ("C:\\données", 3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("incremnet = 5", "did you mean 'increment'"),
        ('learner = "iCaRL"', "did you mean 'icarl'"),
        ('preset = "fast"', "unknown preset 'fast'"),
        ("seed = true", "seed must be a whole number"),
        ('equal_updates = "no"', "must be true or false"),
        ("raw_fraction = 20", "raw_fraction must be from 0 to 1, not 20"),
        ("lambda1 = nan", "lambda1 must be a number"),
        ("increment = 0", "at least 1"),
        ("memory = 5\nmemory_per_class = 5", "only one"),
        ("batch_size = 5\nbatch-size = 6", "batch_size twice"),
        ("[run]\nseed = 1", "top level"),
        ("seed = 1\ncodec = cp", "not valid TOML.*line 2"),
    ],
)
def test_mistakes_in_a_file(toml, text, complaint):
    with pytest.raises(SettingsError, match=complaint):
        load_settings(file=toml(text))


def test_another_encoding_is_named(toml):
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        load_settings(file=toml("seed = 1", "utf-16"))


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_valid(name):
    assert load_settings(name).backbone == PRESETS[name]["backbone"]


def test_a_preset_follows_the_learner():
    assert load_settings("quick", flags={"learner": "dytox++"}).backbone is None
    stems = [
        load_settings("imagenet100-b50-inc10", flags={"learner": x}).stem for x in ("der", "memo")
    ]
    assert stems == ["3x3-pool", "7x7"]
    assert load_settings("cifar100-b50-inc5", flags={"learner": "lucir"}).memory_per_class == 20


def test_the_flags_of_each_published_rival_are_valid():
    for preset, rows in PUBLISHED_RIVALS.items():
        for row in rows:
            assert row.flags.items() <= load_settings(preset, flags=row.flags).config().items()


def test_published_figures_belong_to_presets_and_learners():
    own = {"cifar100-fast", "cifar100-long", "cifar100-online", "quick", "demo"}
    assert PUBLISHED.keys() == PRESETS.keys() - own
    assert {row.learner for rows in PUBLISHED.values() for row in rows} <= LEARNERS.keys()


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(2000, 6_144_000), ("2000", 6_144_000), ("6MiB", 6_291_456), ("4.1 mb", 4_100_000), ("9B", 9)],
)
def test_sizes(size, nbytes):
    assert parse_size(size, 3072) == nbytes


@pytest.mark.parametrize("size", ["6M", "2,000", "1.5", -3, "", "MiB"])
def test_unclear_sizes_are_refused(size):
    with pytest.raises(SettingsError, match="not a memory size"):
        parse_size(size, 3072)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"memory": 5, "codec": "raw"}, "each of 6 classes 160 bytes.*raise --memory$"),
        ({"memory": None, "memory_per_class": "41B"}, "raise --memory-per-class"),
        ({"classes": 7}, "only 6"),
        ({"classes": 4, "base": 5}, "only 4"),
        ({"image_size": 32}, "only at 8"),
        ({"backbone": "resnet19"}, "unknown backbone"),
        ({"stem": "7x7"}, "setting of resnet18"),
        ({"learner": "dytox", "backbone": "resnet8"}, "builds its own"),
        ({"class_order": "a,b,a"}, "'a' 2 times"),
        ({"class_order": "a,bb"}, "did you mean 'b'"),
        ({"class_order": [0, 6]}, "from 0 to 5"),
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_impossible_runs_are_refused_when_planned(plan, changes, complaint):
    with pytest.raises(SettingsError, match=complaint):
        plan(**changes)


def test_workers_follow_the_cores_that_the_process_may_use(plan, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 5, 9}, raising=False)
    assert plan(workers=None).settings.workers == 3


@pytest.mark.parametrize("name", ["raw_fraction", "adaptive_share"])
def test_the_help_gives_the_default_of_the_default_codec(plan, name):
    auto = plan(codec="auto", rank=None).config[name]
    assert f"{auto:g} with auto, else {plan().config[name]:g}" in DECLARATIONS[name].description

"""From a sweep's file to its runs."""

import re
from pathlib import Path

import pytest

from tdmer._sweep import list_runs, read_sweep_file
from tdmer._sweep._folders import record_request

SWEEPS = Path(__file__).parents[2] / "sweeps"
SHIPPED = {
    "quick": 9,
    "cifar100-fast-parts": 9,
    "cifar100-long-search": 7,
    "online": 8,
    "online-resnet18": 3,
    "online-tuning": 8,
    "icarl-short": 3,
    "acil": 3,
    "acil-table": 72,
    "acil-table-imagenet100": 72,
    "acil-table-imagenet1k": 72,
    "rivals-quick": 75,
    "table1": 72,
    "table2": 24,
    "table3": 72,
    "table4": 24,
    "table5": 24,
    "table6": 24,
    "table8": 24,
    "table9": 6,
    "table10": 27,
    "figure3a": 75,
    "figure3b": 57,
}


@pytest.fixture
def runs_of(tmp_path):
    def call(text, **flags):
        (tmp_path / "s.toml").write_bytes(text.encode())
        return list_runs(read_sweep_file(tmp_path / "s.toml"), flags, tmp_path / "out")

    return call


def column(runs, *names):
    return [tuple(getattr(run.settings, name) for name in names) for run in runs]


@pytest.mark.parametrize("name", sorted({*SHIPPED, *(x.stem for x in SWEEPS.glob("*.toml"))}))
def test_shipped_files(name, cli):
    status, output, _ = cli(f"sweep {SWEEPS / name}.toml --dry-run --executor slurm")
    count = SHIPPED[name]
    assert (status, output.splitlines()[-1]) == (0, f"{count} runs in runs/{name}: {count} new")
    assert len(set(output.splitlines())) == count + 1
    assert not Path("runs").exists()


def test_grids_multiply_and_add_and_inline_tables_go_together(runs_of):
    runs = runs_of("""
        codec = "cp"
        rank = 4
        [[grid]]
        learner = ["icarl", "der"]
        method = [{ raw-fraction = 0.5 }, { codec = "jpeg", quality = 30 }]
        [[grid]]
        learner = "wa"
    """)
    assert column(runs, "learner", "codec", "rank", "quality", "raw_fraction") == [
        ("icarl", "cp", 4, None, 0.5),
        ("icarl", "jpeg", None, 30, None),
        ("der", "cp", 4, None, 0.5),
        ("der", "jpeg", None, 30, None),
        ("wa", "cp", 4, None, None),
    ]


def test_flags_override_the_grid_which_overrides_the_file_and_preset(runs_of):
    text = 'preset = "quick"\nmemory = 100\n[grid]\nmemory_per_class = [5]\nseed = [1, 2]'
    runs = runs_of(text, seed=7)
    assert column(runs, "classes", "memory", "memory_per_class", "seed") == [(20, None, 5, 7)]


@pytest.mark.parametrize(
    ("grid", "count"),
    [
        ('codec = ["raw", "cp"]\nrank = [8, 12]\nraw_fraction = [0, 0.2]', 5),
        ('learner = ["lwf"]\ncodec = ["raw", "cp"]\nmemory = [500, 1000]', 1),
        ('learner = ["joint"]\ncodec = ["raw", "cp"]\ndecoded_share = 1', 2),
        ('learner = ["icarl", "acil"]\noptions.acil_gamma = [0.1, 1]', 3),
        ('learner = ["dytox", "dytox+", "dytox++"]\noptions.dytox_depth = [1, 2]', 6),
        ('x = [{ codec = "cp" }, { codec = "cp", rank = 12, memory = 2000 }]', 1),
        ('preset = ["cifar100-b0-inc10", "cifar100-b0-inc10-m500"]\nmemory = 500', 1),
        ('data = ["a", "./a/", "b"]\nlambda1 = [1, 1.0]', 2),
    ],
)
def test_combinations_that_come_to_the_same_run_count_once(runs_of, grid, count):
    assert len(runs_of(f"[grid]\n{grid}")) == count


def test_options_vary_and_merge_one_by_one(runs_of, plugin):
    text = 'learner = "mine"\n[options]\nbeta = 3\n[grid]\noptions.alpha = [0.25, 2]'
    runs = runs_of(text, plugins=[str(plugin)])
    assert column(runs, "options") == [({"alpha": x, "beta": 3},) for x in (0.25, 2)]
    assert runs[0].folder.name.startswith("cifar100-mine-auto-alpha=0.25-seed1-")
    assert column(runs_of(text, options=["alpha=7"]), "options") == [({"alpha": 7, "beta": 3},)]


def test_likely_sharers_of_a_first_task_are_kept_apart(runs_of):
    runs = runs_of('[grid]\nseed = [1, 2]\ncodec = ["raw", "cp"]')
    assert column(runs, "codec", "seed") == [("raw", 1), ("raw", 2), ("cp", 1), ("cp", 2)]


def test_a_run_keeps_its_folder_in_a_larger_grid(runs_of):
    first = 'preset = "quick"\nmax_error = 0.07\ndecoded_share = 0\n'
    (run,) = runs_of(first + 'equal_updates = true\ncodec = "cp"\n[grid]\nseed = [1]')
    assert re.fullmatch("quick-icarl-cp-seed1-[0-9a-f]{10}", run.folder.name)
    record_request(run.folder, run.settings)
    larger = runs_of(
        '\ufeffpreset = "quick"\r\nmax_error = 0.07\r\ndecoded_share = 0\r\n'
        "[grid]\r\nequal_updates = [false, true]\r\n"
        'rank = [8, 12]\r\ncodec = ["raw", "cp"]',
        device="cpu",
        workers=3,
    )
    assert column([x for x in larger if x.folder == run.folder], "equal_updates", "rank") == [
        (True, 12)
    ]


def test_folder_names_are_short_and_safe(runs_of, tmp_path):
    runs = runs_of(f"""
        [grid]
        class_order = [["../é", "a b"], ["../è", "a b"], ["{"x" * 500}"]]
        data = "/some/where"
    """)
    assert len({run.folder for run in runs}) == 3
    for run in runs:
        assert run.folder.parent == tmp_path / "out"
        assert re.fullmatch(r"\w[\w=+.-]{,140}", run.folder.name, re.ASCII)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "needs a [grid] table"),
        ("[gird]\nseed = [1]", "", "did you mean 'grid'?"),
        ("[grid]\nseeds = [1]", "", "did you mean 'seed'?"),
        ("[grid]\nx = [{ rnak = 3 }]", "", "did you mean 'rank'?"),
        ('[grid]\nlearner = ["der", "icar"]', "", "did you mean 'icarl'?"),
        ('[grid]\npreset = ["quik"]', "", "did you mean 'quick'?"),
        ("[grid]\nseed = []", "", "seed has no values"),
        ("[grid]\nseed = [1, 2.5]", "", "seed must be a whole number"),
        ("[grid]\nseed = [1]\nx = [{ seed = 2 }]", "", "sets seed twice"),
        ('[grid]\ndevice = ["cpu"]', "", "--devices"),
        ('[grid]\ncodec = ["cp", "jpeg"]', "--rank 3", "(in the run with codec = 'jpeg')"),
        ("[grid]\nclasses = [4, 7]", "", "the class order has only 6"),
        ("[grid]\nmemory = [24, 1]", "", "too few for one raw exemplar"),
        ("[grid]\nseed = [1]", "--data ~nobody-here/x", "names no home folder"),
        ("[grid]\nseed = [1]", "--devices cpu,gpu", "unknown device 'gpu'"),
        ("[grid]\nseed = [1]", "--executor slrum", "did you mean 'slurm'?"),
        ("[grid]\nseed = [1]", "--out s.toml/x", "cannot write to the folder"),
        ("[grid]\nseed = [1]\n[slurm]\npartiton = 'a'", "--executor slurm", "'partition'?"),
        ("[grid]\nseed = [1]\n[slurm]\ntime = '2:00'", "--executor slurm", "number of minutes"),
        (
            "[grid]\n" + "".join(f"{x} = {[*range(999)]}\n" for x in ("seed", "rank", "base")),
            "",
            "997,002,999 combinations",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_one_line_before_any_work(cli, write_sweep, text, flags, message):
    write_sweep(text)
    status, _, errors = cli(f"sweep s.toml {flags}")
    assert status == 2
    assert message in errors
    assert errors.count("\n") == 1
    assert not Path("runs").exists()

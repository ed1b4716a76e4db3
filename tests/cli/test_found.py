"""What a run says about its data before it starts."""

from pathlib import Path

import pytest

import tdmer
from tests.data.pictures import flat, write

RUN = "run --dataset folder --data pets --codec raw --backbone resnet8 --workers 0 --device cpu"
DRY_RUN = f"{RUN} --dry-run"


@pytest.fixture(autouse=True)
def pets(cli):
    files = [f"{x}/{name}/0.png" for x in ("train", "val", "test") for name in ("[red]a", "b", "c")]
    write(Path("pets"), {file: flat(grey) for grey, file in enumerate(files)})
    write(Path("pets"), {"train/b/1.png": flat(9), "train/b/\x1b.svg": b"<svg/>"})


@pytest.mark.parametrize("line", [DRY_RUN, f"{RUN} --epoch-scale 0.001 --precision fp32"])
def test_a_run_starts_with_what_it_found(cli, line):
    status, output, errors = cli(line)
    assert (status, errors) == (0, "")
    assert [row for row in output.splitlines() if not row.startswith("backend")][2:8] == [
        "Data: pets, with training classes in train/*, test classes in val/*",
        "Classes (3): [red]a, b, c",
        "Images: 4 training, 3 test",
        "Passed over folders: test",
        r"Passed over other files: train/b/\x1b.svg",
        "--test-split chooses among val, test.",
    ]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (f"{DRY_RUN} --classes 1", "the run has a single class"),
        (f"{DRY_RUN} --holdout 0.3", "--holdout has no effect"),
        (f"{DRY_RUN} --label-column kind", "--label-column has no effect"),
        (f"{DRY_RUN} --option dytox_depth=2", "neither brisk nor raw takes the option dytox_depth"),
        (f"{DRY_RUN} --option beta=1", "neither brisk nor raw takes the option beta"),
        (f"{DRY_RUN} --sync-bn", "--sync-bn has no effect"),
        (f"{DRY_RUN} --no-heads --nme-raw-only", "--nme-raw-only has no effect"),
        ("run --dataset photos --codec raw --dry-run --holdout 0.3", "--holdout has no effect"),
    ],
)
def test_a_flag_without_effect_or_a_single_class_is_refused(cli, line, fault):
    status, _, errors = cli(line)
    assert (status, errors.count("\n")) == (2, 1)
    assert errors.startswith(f"error: {fault}")


def test_a_file_may_serve_several_learners(cli):
    Path("all.toml").write_text("sync_bn = true\noptions = { beta = 1 }")
    status, _, errors = cli(f"{DRY_RUN} all.toml")
    assert status == 0 and "--sync-bn has no effect" in errors and "option beta" in errors


@pytest.mark.parametrize("learner", ["finetune", "lwf"])
@pytest.mark.parametrize(("flags", "task"), [("1", 1), ("1 --base 2", 2), ("2", 2)])
def test_a_task_that_would_teach_nothing_is_refused(cli, learner, flags, task):
    status, _, errors = cli(f"{DRY_RUN} --learner {learner} --increment {flags}")
    assert (status, errors.count("\n"), errors.split()[:2]) == (2, 1, ["error:", learner])
    assert f"at least 2 new ones, but task {task} has 1" in errors


def test_runs_and_compress_read_a_table_alike(cli):
    rows = "".join(f"train/{x},{x[-5]},y\n" for x in ("b/0.png", "b/1.png", "c/0.png"))
    Path("kinds.csv").write_text(f"file,kind,note\n{rows}test/b/0.png,0,y\ntest/c/0.png,1,y\n")
    flags = "--labels kinds.csv --label-column kind"
    assert "Classes (2): 0, 1\nImages: 3 training, 2 test\n" in cli(f"{DRY_RUN} {flags}")[1]
    assert cli(f"compress pets --codec raw --workers 0 {flags}")[0] == 0
    codes = tdmer.load("pets.tdmer")
    assert codes.file_names == ["train/b/0.png", "train/c/0.png", "train/b/1.png"]
    assert codes.labels.tolist() == [0, 0, 1]

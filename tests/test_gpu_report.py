"""The page of `make gpu-check`, made from steps that need no GPU."""

import subprocess
from pathlib import Path

import pytest

from bench.command import PARTS
from build_support.compilers import CudaBuild
from tests import gpu_report
from tests.gpu_report import Step

PAGE = gpu_report.FOLDER / "report.md"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*steps, names=()):
        monkeypatch.setattr(gpu_report, "list_steps", lambda: steps)
        return gpu_report.main(names), PAGE.read_text("utf-8")

    return check


def shell(name, script, **more):
    return Step(name, ["sh", "-c", script], **more)


def test_the_page_has_every_result_and_the_output_that_matters(check, monkeypatch, capsys):
    monkeypatch.setattr(gpu_report, "_PATIENCE_SECONDS", 1)
    status, page = check(
        shell("build", "echo chatter"),
        shell("tests", r"seq 100; printf '\033[31m```<b>%s/x.py\n' $(pwd -P) >&2; exit 3"),
        shell("memcheck", "echo ran", lacks="compute-sanitizer"),
        shell("demo", "echo began; sleep 60"),
        shell("bench-batch", "echo warming; echo 12 µs", shown_lines=1),
    )
    assert status == 1 and page in capsys.readouterr().out
    lines = page.splitlines()
    assert lines[2] == "**Failed: tests, demo.** Skipped: memcheck."
    assert [line.split(" | ")[1] for line in lines[8:13]] == [
        "passed",
        "FAILED with status 3",
        "skipped: needs compute-sanitizer",
        "FAILED: timed out",
        "passed",
    ]
    assert {"    100", "    ```<b>./x.py", "    began", "    12 µs"} <= {*lines}
    assert not {"    chatter", "    1", "    ran", "    warming"} & {*lines}
    assert (PAGE.parent / "build.log").read_text() == "chatter\n"


def test_a_partial_check_says_so(check):
    steps = shell("doctor", ":"), shell("tests", "false"), shell("bench-a", f"cp {PAGE} early")
    status, page = check(*steps, names=["bench"])
    assert status == 0 and "asked for: bench." in page and "| tests" not in page
    assert "stopped during bench-a" in Path("early").read_text()
    assert check(*steps, names=["bnch"])[0] == 1


@pytest.mark.parametrize("status", [0, 1])
def test_every_part_of_the_benchmark_is_a_step(monkeypatch, capsys, status):
    def run_here(command, **_):
        if not status:
            exec(command[-1])
        return subprocess.CompletedProcess(command, status, capsys.readouterr().out)

    monkeypatch.setattr(gpu_report, "choose_cuda", CudaBuild)
    monkeypatch.setattr(subprocess, "run", run_here)
    names = [step.name for step in gpu_report.list_steps() if step.name.startswith("bench")]
    assert names == (["bench"] if status else [f"bench-{part}" for part in PARTS])

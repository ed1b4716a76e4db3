"""The steps of `make gpu-check`, and the page that reports them.

It imports neither torch nor tdmer, so that it can report whatever goes wrong with them.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from build_support.compilers import choose_cuda

FOLDER = Path("build/gpu-check")
_PATIENCE_SECONDS = 1200  # for each step; only a hang should reach it
_FAILURE_LINES = 40
_WHOLE = 200


class Step(NamedTuple):
    name: str
    command: list[str]
    shown_lines: int = 0  # of the end of its output, when it passes
    lacks: str = ""  # what this machine would need to run it


class Outcome(NamedTuple):
    step: Step
    state: str
    seconds: float = 0
    output: str = ""

    @property
    def has_failed(self):
        return self.state.startswith("FAILED")


def list_steps():
    """The parts of the benchmark are listed after the build, which importing them may need."""
    python = sys.executable
    gpus = "--query-gpu=name,compute_cap,memory.total,driver_version"
    yield Step("gpus", ["nvidia-smi", gpus, "--format=csv"], _WHOLE)
    # Without nvcc, the kernels of an editable install are checked as they are.
    build = [python, "setup.py", "--quiet", "build_ext", "--inplace"]
    yield Step("build", build, lacks="" if choose_cuda().nvcc else "a working nvcc")
    yield Step("doctor", [python, "-m", "tdmer", "doctor"], _WHOLE)
    yield Step("tests", [python, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-m", "gpu"], 10)
    for tool in ("memcheck", "racecheck", "synccheck"):
        # Without torch's cache each tensor is an allocation of its own, so overruns show.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
        command += ["--kernel-name", "kns=tdmer", "--error-exitcode", "1"]
        command += [python, "-m", "tests.every_kernel", "cuda"]
        yield Step(tool, command, lacks="" if shutil.which(command[2]) else command[2])
    yield Step("demo", [python, "-m", "tdmer", "demo", "--device=cuda", f"--out={FOLDER}/demo"], 8)

    listing = [python, "-c", "from bench.command import PARTS; print(*PARTS)"]
    parts = subprocess.run(listing, capture_output=True, text=True)
    if parts.returncode:
        yield Step("bench", listing)
    for part in parts.stdout.split():
        options = ["--device=cuda", f"--json={FOLDER}/bench-{part}.json", part]
        yield Step(f"bench-{part}", [python, "-m", "bench", *options], _WHOLE)


def run(step, log):
    if step.lacks:
        return Outcome(step, f"skipped: needs {step.lacks}")
    start = time.monotonic()
    with log.open("wb") as file:
        # In a session of its own, so that a step's workers end with it.
        process = subprocess.Popen(step.command, stdout=file, stderr=file, start_new_session=True)
    try:
        status = process.wait(_PATIENCE_SECONDS)
        state = f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        state = "FAILED: timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Outcome(step, state, time.monotonic() - start, log.read_text("utf-8", "replace"))


def render(outcomes, caveat):
    failed = [x.step.name for x in outcomes if x.has_failed]
    skipped = [x.step.name for x in outcomes if x.step.lacks]
    verdict = f"**Failed: {', '.join(failed)}.**" if failed else "No step failed."
    verdict += f" Skipped: {', '.join(skipped)}." if skipped else ""
    lines = ["# tdmer on a GPU", "", f"{verdict} {caveat}".strip(), ""]
    lines += [f"Commit {_commit()}, {time.strftime('%Y-%m-%d')}.", ""]
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {x.step.name} | {x.state} | {x.seconds:.0f} |" for x in outcomes]
    for outcome in outcomes:
        count = max(outcome.step.shown_lines, _FAILURE_LINES * outcome.has_failed)
        if count and (shown := _as_text(outcome.output).splitlines()[-count:]):
            # Indented, so that no output can end its block and become markup.
            lines += ["", f"## {outcome.step.name}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines) + "\n"


def _as_text(output):
    """Without colours, and without the folders that may name the user."""
    for folder, name in ((Path.cwd(), "."), (Path.home(), "~")):
        if folder != folder.parent:
            output = output.replace(f"{folder}/", f"{name}/")
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output).strip("\n")


def _commit():
    return subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"


def main(names):
    """Runs every step, or those whose names start with one of `names`. A failure stops nothing."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    page, outcomes = FOLDER / "report.md", []
    for step in list_steps():
        if not names or step.name.startswith(("gpus", "build", "doctor", *names)):
            # Written before each step, so that a check which is cut short still leaves its page.
            page.write_text(render(outcomes, f"The check stopped during {step.name}."), "utf-8")
            print(f"== {step.name}", flush=True)
            outcomes.append(run(step, FOLDER / f"{step.name}.log"))
    unknown = [x for x in names if not any(done.step.name.startswith(x) for done in outcomes)]
    caveat = f"Only these steps were asked for: {' '.join(names)}." if names else ""
    page.write_text(text := render(outcomes, caveat), "utf-8")
    print(f"\n{text}\nThis page is in {page}, and each step's whole output is beside it.")
    if unknown:
        print(f"No step's name starts with {unknown[0]!r}.", file=sys.stderr)
    return int(bool(unknown) or any(outcome.has_failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

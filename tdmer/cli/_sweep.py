"""`tdmer sweep`, and the process of each of its runs."""

import inspect
import io
import os
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from tdmer._api import make_console, print_summary, show_progress
from tdmer._sweep import (
    LOG_FILE,
    MEASURES,
    Criterion,
    Job,
    LocalSubmission,
    State,
    Subprocess,
    SweepRun,
    check_finished_against_data,
    check_no_commands,
    choose_criterion,
    find_slots,
    forget_failure,
    list_runs,
    pending,
    prepare,
    read_failure,
    read_states,
    read_sweep_file,
    record_failure,
    run_in_slots,
    slurm_parameters,
    submit_to_slurm,
    verdict,
)
from tdmer.cli._allocator import tune_allocator
from tdmer.cli._failures import explain, one_line
from tdmer.cli._run import with_setting_flags
from tdmer.experiment import (
    ProcessGroup,
    Settings,
    SettingsError,
    launch,
    load_settings,
    require_known,
    user_path,
)
from tdmer.tools import printable

_EXECUTORS = ("local", "submitit-local", "slurm")
_MOST_PER_DEVICE = 256
_INTERRUPTED = 130


def _with_own_out(command: Callable[..., None]) -> Callable[..., None]:
    """Drops the flag of a single run's folder, whose name the sweep's folder takes."""
    signature = inspect.signature(command)
    kept = [parameter for name, parameter in signature.parameters.items() if name != "out"]
    command.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return command


@_with_own_out
@with_setting_flags
def sweep(
    file: Annotated[
        Path, typer.Argument(help="TOML file of settings and a grid.", show_default=False)
    ],
    sweep_out: Annotated[
        str | None,
        typer.Option(
            "--out", help="Folder for the runs; under ./runs, named after the file.", metavar="DIR"
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and their state, and start none.")
    ] = False,
    executor: Annotated[
        str, typer.Option(help=f"Where the runs go: {', '.join(_EXECUTORS)}.", metavar="NAME")
    ] = "local",
    slurm_commands: Annotated[
        bool,
        typer.Option("--slurm-commands", help="Let the file's slurm table run its setup commands."),
    ] = False,
    devices: Annotated[
        str | None,
        typer.Option(help="Devices to use at once, such as cuda:0,cuda:1.", metavar="LIST"),
    ] = None,
    runs_per_device: Annotated[
        int,
        typer.Option(help="Runs at a time on a device.", metavar="N", min=1, max=_MOST_PER_DEVICE),
    ] = 1,
    preset: Annotated[
        str | None, typer.Option(help="Start every run from this preset.", metavar="NAME")
    ] = None,
    classifier: Annotated[
        str | None,
        typer.Option(
            help="With --validation, the classifier that picks the best settings.",
            metavar="NAME",
            show_default=Criterion.classifier,
        ),
    ] = None,
    measure: Annotated[
        str | None,
        typer.Option(
            help=f"With --validation, the accuracy that picks them: {', '.join(MEASURES)}.",
            metavar="NAME",
            show_default=Criterion.measure,
        ),
    ] = None,
    **flags: object,
) -> None:
    """Run a grid of settings and seeds, each run in a folder of its own.

    The same command skips finished runs and resumes the others. Flags override the whole file.
    With --validation, the sweep ends by naming its best settings.

    A run is new until its first checkpoint, and broken if it was interrupted after one. So a job
    that Slurm kills shows as new or broken, and not as failed. The sweep stops if the data has
    changed since a run finished. If a run began under an earlier release's defaults, its other
    seeds take them too. Parallel runs divide the threads and loader workers between them. A run may
    wait while another trains the first task that they share, and then has no TensorBoard losses for
    that task. Ctrl-C or kill stops all local runs.

    The path of the data is one of a run's settings, so always write it the same way.

    Each validation share has its own ranking, which leaves out a candidate that lacks the
    --classifier. The printed command uses only the first seed and class order. A learner without a
    memory competes under every budget, and joint is ranked apart. Runs made with --from get no
    command for the test images, because they inherit their validation share.

    A Slurm job asks for no GPU with --device cpu, or if its run began on a CPU. Slurm usually gives
    a job one core, so set cpus_per_task if images are read from files. Up to 256 jobs of an array
    run at a time, unless you set array_parallelism.
    """
    require_known("executor", executor, _EXECUTORS)
    typed = {name: x for name, x in {**flags, "preset": preset}.items() if x is not None}
    if devices is not None and "device" in typed:
        raise SettingsError("--device and --devices are both given; give only one")
    if executor == "slurm" and (devices is not None or runs_per_device > 1):
        raise SettingsError(
            "on Slurm each run is a job of its own; drop --devices and --runs-per-device"
        )
    contents = read_sweep_file(file)
    out = sweep_out or contents.shared.get("out") or f"runs/{file.stem}"
    folder = user_path(str(Settings(out=out).out))
    runs = list_runs(contents, typed, folder)
    criterion = choose_criterion(classifier, measure, runs)
    check_finished_against_data(runs)
    if executor != "local":
        slurm_parameters(contents.slurm)
    if executor == "slurm" and not (slurm_commands or dry_run):
        check_no_commands(contents.slurm)

    if executor == "slurm" and not dry_run:
        submit_to_slurm(runs, folder, contents.slurm, work, _say)
    elif not dry_run:
        names = (devices or "").replace(",", " ").split() or [runs[0].settings.device]
        _run_here(runs, folder, executor, names, runs_per_device)
    states = read_states([run.folder for run in runs])
    if dry_run:
        for run, state in zip(runs, states, strict=True):
            _say(f"{state:<8}  {run.folder.name}")
    _summarise(runs, states, folder)
    for line in verdict(runs, states, criterion):
        _say(line)
    if State.FAILED in states and not dry_run and executor != "slurm":
        raise typer.Exit(1)


def _run_here(
    runs: Sequence[SweepRun], folder: Path, executor: str, devices: list[str], per_device: int
) -> None:
    if waiting := pending(runs):  # finished runs need neither their data nor their device
        slots = find_slots(waiting, devices, per_device)
        prepare(waiting, folder, _say)
        start = partial(Subprocess if executor == "local" else LocalSubmission, work)
        try:
            with _termination_as_interrupt():
                run_in_slots(waiting, slots, start, _announce)
        except KeyboardInterrupt:
            _summarise(runs, read_states([run.folder for run in runs]), folder)
            _say("Stopped. The same command resumes the sweep.")
            raise typer.Exit(_INTERRUPTED) from None


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that `kill` stops the children too."""
    numbers = (signal.SIGINT, signal.SIGTERM)  # a background job would pass on an ignored SIGINT
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _announce(run: SweepRun, event: str) -> None:
    _say(f"{time.strftime('%H:%M:%S')}  {event:<8}  {run.folder.name}")


def _summarise(runs: Sequence[SweepRun], states: Sequence[State], folder: Path) -> None:
    for run, state in zip(runs, states, strict=True):
        if state is State.FAILED:
            _say(f"{run.folder.name} failed: {read_failure(run.folder)}")
            _say(f"  Its log is {run.folder / LOG_FILE}")
    counts = Counter(states)
    tally = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
    _say(f"{len(runs):,} run{'s' * (len(runs) != 1)} in {folder}: {tally}")


def _say(line: str) -> None:
    make_console().print(printable(line), soft_wrap=True)


def work(job: Job) -> int:
    """Do one run in this process, with its output in its log. Returns the exit status."""
    tune_allocator()  # torch has made tensors by now, but the sweep has handed on its variable
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is no failure, and needs no traceback

    job.folder.mkdir(parents=True, exist_ok=True)
    forget_failure(job.folder)
    with (job.folder / LOG_FILE).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            assert isinstance(stream, io.TextIOWrapper)
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
            os.dup2(log.fileno(), stream.fileno())
    if job.threads:
        torch.set_num_threads(job.threads)
    print(f"Started {time.strftime('%Y-%m-%d %H:%M:%S')}, threads: {torch.get_num_threads()}")
    console = make_console()
    try:
        settings = load_settings(job.preset, None, job.values, are_shared=True)
        watch = partial(show_progress, console)
        print_summary(console, launch(settings, ProcessGroup(), watch, first_tasks=job.first_tasks))
    except Exception as error:
        if failure := explain(error, "run"):
            print("error:", one_line(failure.message))
            record_failure(job.folder, failure.message)
        else:
            traceback.print_exc()
            record_failure(job.folder, f"{type(error).__name__}: {error}")
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(work(Job.from_json(sys.argv[1])))

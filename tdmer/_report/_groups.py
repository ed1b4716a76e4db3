"""Runs that differ only in their seed, and their statistics."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tdmer._report._comparable import BUDGET, COMPRESSION, PROTOCOL, Config, key
from tdmer._report._labels import as_given, headline, make_labels
from tdmer._report._origins import Sources
from tdmer._report._paper import PaperFigure, paper_figure
from tdmer._report._runs import MALFORMED, FinishedRun, Scores, find_runs
from tdmer._report._text import plain
from tdmer.experiment import AUTO, SettingsError


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # of the sample; None for one value
    size: int


def spread(values: Iterable[float]) -> Spread | None:
    known = [x for x in values if not math.isnan(x)]
    if not known:
        return None
    deviation = statistics.stdev(known) if len(known) > 1 else None
    return Spread(statistics.fmean(known), deviation, len(known))


@dataclass(eq=False)
class Group:
    settings: Config  # those with an effect, resolved
    runs: dict[int, FinishedRun] = field(default_factory=dict)  # by seed
    left_to_auto: list[str] = field(default_factory=list)
    label: str = ""
    baseline: "Group | None" = None
    published: PaperFigure | None = None

    @property
    def given(self) -> Config:
        return as_given(self.settings, self.left_to_auto)

    @property
    def first(self) -> FinishedRun:
        return next(iter(self.runs.values()))

    @property
    def is_compressed(self) -> bool:
        return self.settings.get("codec", "raw") != "raw"

    def scores(self, classifier: str) -> dict[int, Scores]:
        return {
            n: run.scores[classifier] for n, run in self.runs.items() if classifier in run.scores
        }

    def metric(self, classifier: str, name: str) -> Spread | None:
        return spread(x.metrics[name] for x in self.scores(classifier).values())

    def gain(self, classifier: str, name: str) -> Spread | None:
        """Over the baseline, on the seeds that both have."""
        own = self.scores(classifier)
        raw = self.baseline.scores(classifier) if self.baseline else {}
        return spread(own[n].metrics[name] - raw[n].metrics[name] for n in own if n in raw)

    def at_end(self, name: str) -> float:
        """The mean of a count after the last task."""
        return statistics.fmean(run.tasks[-1][name] for run in self.runs.values())

    @property
    def updates(self) -> float:
        return statistics.fmean(sum(x["updates"] for x in run.tasks) for run in self.runs.values())


@dataclass(frozen=True)
class Study:
    groups: list[Group]
    left_out: list[str]

    @property
    def classifiers(self) -> list[str]:
        runs = (run for group in self.groups for run in group.runs.values())
        return list(dict.fromkeys(name for run in runs for name in run.scores))

    @property
    def headline(self) -> str:
        return headline([group.given for group in self.groups])


def gather(paths: Sequence[Path]) -> Study:
    runs, left_out = find_runs(paths)
    found: dict[str, Group] = {}
    sources = Sources()
    for run in runs:
        try:
            settings = sources.settings_of(run)
            left_to_auto = [str(name) for name in run.config.get("left_to_auto") or ()]
        except MALFORMED as error:
            left_out.append(f"{run.folder} has settings that cannot be read: {error}")
            continue
        group = found.setdefault(key(settings), Group(settings))
        if (earlier := group.runs.setdefault(run.seed, run)) is not run:
            left_out.append(_repetition(run, earlier))
        if group.is_compressed:  # where auto came to raw images, the run is a baseline
            group.left_to_auto = group.left_to_auto or left_to_auto
    if not found:
        raise SettingsError(plain(left_out[-1]))

    groups = sorted(found.values(), key=_place)
    baselines = {key(x.settings, COMPRESSION): x for x in groups if not x.is_compressed}
    labels = make_labels([x.given for x in groups], [x.settings for x in groups])
    for group, label in zip(groups, labels, strict=True):
        group.runs, group.label = dict(sorted(group.runs.items())), label
        group.published = None if group.first.skipped_images else paper_figure(group.settings)
        if group.is_compressed:
            group.baseline = baselines.get(key(group.settings, COMPRESSION))
    return Study(groups, left_out)


def split_by(groups: Iterable[Group], trait: Callable[[Config], str]) -> list[list[Group]]:
    parts = defaultdict(list)
    for group in groups:
        parts[trait(group.given)].append(group)
    return list(parts.values())


def _repetition(run: FinishedRun, earlier: FinishedRun) -> str:
    line = f"{run.folder} repeats the settings and seed of {earlier.folder}"
    for name in (x for x in earlier.scores if x in run.scores):
        ours, theirs = (f"{x.scores[name].metrics['avg']:.2f}" for x in (run, earlier))
        if ours != theirs:
            return f"{line}, but its {name} Avg is {ours} instead of {theirs}"
    return line


def _place(group: Group) -> list[tuple[int, float, str]]:
    """Each baseline comes just before the groups that are compared with it."""
    settings, leading = group.given, (*PROTOCOL, "learner", *BUDGET)
    codec_place = {None: 0, "raw": 0, "cp": 1, AUTO: 3}.get(settings.get("codec"), 2)
    values = [
        *(settings.get(name) for name in leading),
        key(settings, (*leading, *COMPRESSION)),
        codec_place,
        *(settings.get(name) for name in COMPRESSION),
    ]
    return [(1, x, "") if isinstance(x, int | float) else (2 * bool(x), 0, str(x)) for x in values]

"""What a sweep says about its best settings."""

import json
import statistics
from collections.abc import Iterator, Sequence

from tdmer._sweep._best import DECIMALS, Candidate, Contest, Criterion
from tdmer._sweep._command import final_command
from tdmer._sweep._file import Values
from tdmer._sweep._state import State

_MOST_SHOWN = 5  # candidates in a list


def verdict(contests: Sequence[Contest], criterion: Criterion) -> Iterator[str]:
    """The lines to print, with an empty line before each contest."""
    for contest in contests:
        yield ""
        if len(contests) > 1:
            apart = {
                name: value
                for name, value in contest.terms.items()
                if value is not None and any(x.terms.get(name, value) != value for x in contests)
            }
            yield f"With {_named(apart)}:"
        if obstacle := _obstacle(contest, criterion):
            yield f"No best settings: {obstacle}."
        else:
            yield from _ranking(contest, criterion)
            yield from _conclusion(contest)


def _obstacle(contest: Contest, criterion: Criterion) -> str | None:
    if len(contest.candidates) == 1:
        return "the grid has only one choice for these tasks and this budget"
    if not contest.trials:
        return "the grid's choices share no seed and class order; give them all the same"
    if not contest.ranked:
        found = {
            name: None for x in contest.candidates for y in x.outcomes for name in y.classifiers
        }
        if found and criterion.classifier not in found:
            return (
                f"no finished run has the classifier {criterion.classifier!r}; "
                f"give --classifier one of {', '.join(found)}"
            )
        return "no choice has validation scores from all its runs"
    if not contest.has_same_images:
        return "the data changed between the runs; repeat the sweep with another --out"
    return None


def _ranking(contest: Contest, criterion: Criterion) -> Iterator[str]:
    orders, seeds = (len(set(column)) for column in zip(*contest.trials, strict=True))
    extent = f"{_counted(seeds, 'seed')}, {_counted(orders, 'class order')}"
    yield (
        f"{criterion.measure.title()} accuracy of the {criterion.classifier} classifier on "
        f"validation images, over the {_counted(len(contest.trials), 'run')} ({extent}) "
        "that every choice has:"
    )
    ranked = contest.ranked[:_MOST_SHOWN]
    figures = [_spread(candidate.scores) for candidate in ranked]
    for candidate, figure in zip(ranked, figures, strict=True):
        yield f"  {figure:>{max(map(len, figures))}}  {_named(candidate.choices)}"
    if hidden := len(contest.ranked) - len(ranked):
        yield f"  and {hidden:,} more"
    unranked = [candidate for candidate in contest.candidates if not candidate.scores]
    for candidate in unranked[:_MOST_SHOWN]:
        yield f"Not ranked: {_named(candidate.choices)} ({_why_unranked(candidate, criterion)})"
    if len(unranked) > _MOST_SHOWN:
        yield f"Not ranked: {len(unranked) - _MOST_SHOWN:,} more"


def _why_unranked(candidate: Candidate, criterion: Criterion) -> str:
    states = [outcome.state for outcome in candidate.outcomes]
    runs = _counted(len(states), "run")
    if failed := states.count(State.FAILED):
        return f"{failed} of {runs} failed"
    if (finished := states.count(State.FINISHED)) < len(states):
        return f"{finished} of {runs} finished"
    return f"no {criterion.classifier} accuracy on validation images"


def _conclusion(contest: Contest) -> Iterator[str]:
    if contest.awaited:  # no command yet, or the test images might sway the final choice
        yield f"No best settings yet: waiting for {_counted(contest.awaited, 'run')}."
        return
    best, *tied = leaders = contest.leaders
    if tied:
        yield f"{len(leaders):,} choices tie for best. Pick one before scoring on test images."
    else:
        yield f"Best: {_named(best.choices)}. {_margin(contest)}"
    if best.outcomes[0].run.settings.from_run:
        yield (
            "These runs continue a run that held out validation images, and inherit its share. "
            "To score on the test images, train that run without --validation and continue it."
        )
        return
    yield "To train on all training images and score on the test images:"
    for leader in leaders[:_MOST_SHOWN]:
        yield f"  {final_command(leader.outcomes[0])}"
    if len(contest.trials) > 1:
        yield "For the other runs, change --seed or --class-order, and --out."


def _margin(contest: Contest) -> str:
    if len(contest.ranked) == 1:
        return "No other choice could be ranked."
    best, second = contest.ranked[:2]
    leads = [ours - theirs for ours, theirs in zip(best.scores, second.scores, strict=True)]
    if len(leads) == 1:
        return f"It leads by {_spread(leads)} in a single run, which may be chance."
    ahead = sum(lead > 0 for lead in leads)
    return f"It leads the runner-up by {_spread(leads)}, and in {ahead} of {len(leads)} runs."


def _spread(values: Sequence[float]) -> str:
    mean = f"{statistics.fmean(values):.{DECIMALS}f}"
    return f"{mean} ± {statistics.stdev(values):.{DECIMALS}f}" if len(values) > 1 else mean


def _named(values: Values) -> str:
    pairs = (f"{name} = {json.dumps(x, ensure_ascii=False)}" for name, x in values.items())
    return ", ".join(pairs) or "the defaults"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)

"""What a reader needs to know beside the tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tdmer._report._comparable import OF_A_CODEC, protocol
from tdmer._report._groups import Group, Study, averaged, split_by
from tdmer._report._labels import describe, shared
from tdmer._report._text import plain

_MORE_UPDATES = 1.02  # than the baseline's, from which on it is worth a warning
_MOST_NAMED = 4


def make_notes(study: Study) -> list[str]:
    compressed = [group for group in study.groups if group.is_compressed]
    notes = list(_codec_settings(compressed))
    if study.averages_orders:
        notes += _about_orders(study.groups)
    if validated := [group for group in study.groups if group.settings.get("validation")]:
        notes.append(f"Held-out training images, not test images, scored {_listed(validated)}.")
    if longer := [
        x for x in compressed if x.baseline and x.updates > _MORE_UPDATES * x.baseline.updates
    ]:
        notes.append(
            f"More updates than the raw baseline went into {_listed(longer)}. "
            "That alone can raise accuracy; a run with --equal-updates takes no more."
        )
    if unpaired := [x for x in compressed if not any(x.gain(c, "avg") for c in study.classifiers)]:
        trial = "a class order, a seed" if study.averages_orders else "a seed"
        notes.append(f"No raw run shares {trial} and the other settings with {_listed(unpaired)}.")
    if untested := [group for group in study.groups if _has_untested_tasks(group)]:
        notes.append(
            f"Some old tasks had no test images in {_listed(untested)}. "
            "The accuracy after a task covers only the classes that had."
        )
    if mixed := [group for group in study.groups if len(_commits(group)) > 1]:
        notes.append(f"Different commits of tdmer ran the {averaged(mixed)} of {_listed(mixed)}.")
    return notes + [f"Left out: {plain(line)}." for line in study.left_out]


def _codec_settings(groups: list[Group]) -> Iterator[str]:
    """Those that the labels leave out, because all runs with that codec share them."""
    for same in split_by(groups, lambda settings: settings["codec"]):
        common = shared([group.settings for group in same])
        if same[0].left_to_auto:
            yield f"auto came to {describe(common, ['codec', *OF_A_CODEC]) or 'several codecs'}."
        elif settings := describe(common, OF_A_CODEC):
            yield f"{describe(common, ['codec'])} has {settings}."


def _about_orders(groups: list[Group]) -> Iterator[str]:
    """Which class orders were averaged, and where that makes the means harder to compare."""
    by_orders = defaultdict(list)
    for group in groups:
        by_orders[frozenset(group.order_names)].append(group)
    for same in by_orders.values():
        whose = f" of {_listed(same)}" if len(by_orders) > 1 else ""
        yield f"Class orders{whose}: {', '.join(same[0].order_names.values())}."
    if any(
        len({frozenset(x.order_names) for x in part}) > 1 for part in split_by(groups, protocol)
    ):
        yield (
            "The groups did not all run the same class orders, and some orders are easier than "
            "others. Only Δ compares runs in the same order."
        )
    if subsets := [x for x in groups if len({frozenset(order) for order in x.order_names}) > 1]:
        yield (
            f"The class orders of {_listed(subsets)} select different classes. "
            "The deviation therefore includes the choice of classes."
        )
    if uneven := [x for x in groups if len({*Counter(n.order for n in x.runs).values()}) > 1]:
        yield (
            f"Some class orders have more seeds than others in {_listed(uneven)}. "
            "Every run counts once, so these orders weigh more."
        )
    if varied := [group for group in groups if group.varied]:
        names = ", ".join(dict.fromkeys(name for group in varied for name in group.varied))
        yield f"The automatic choice of {names} differs between the runs of {_listed(varied)}."


def _has_untested_tasks(group: Group) -> bool:
    matrices = (scores.matrix for run in group.runs.values() for scores in run.scores.values())
    return any(np.isnan(np.tril(matrix)).any() for matrix in matrices if matrix is not None)


def _commits(group: Group) -> set[str]:
    """Older results name none."""
    return {str(x) for run in group.runs.values() if (x := run.machine.get("commit"))}


def _listed(groups: list[Group]) -> str:
    names = "; ".join(group.label for group in groups[:_MOST_NAMED])
    return names + f" and {len(groups) - _MOST_NAMED} more" * (len(groups) > _MOST_NAMED)

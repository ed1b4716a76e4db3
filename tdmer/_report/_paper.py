"""The published figure for a group, if its settings are those of a paper."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tdmer._report._comparable import Config, effective, key
from tdmer.experiment import (
    PRESETS,
    PUBLISHED,
    PUBLISHED_RIVALS,
    Role,
    Values,
    fill_codec_defaults,
    load_settings,
    names_with,
)
from tdmer.learners import LEARNERS

# Classes, side of an image, and the stem of a resnet18 for that side.
_WHOLE_DATA_SETS = {
    "cifar100": (100, 32, "3x3"),
    "tiny-imagenet": (200, 64, "3x3-pool"),
    "imagenet100-first": (100, 224, "7x7"),
    "imagenet1k": (1000, 224, "7x7"),
}
_OF_THE_MACHINE = ("processes", *names_with(Role.MACHINE))  # presets leave these open


class PaperFigure(NamedTuple):
    avg: float
    last: float | None
    source: str


def paper_figure(settings: Config) -> PaperFigure | None:
    wanted = key(settings, _OF_THE_MACHINE)
    method = settings["learner"], settings.get("codec", "raw")
    for preset, flags, figure in _figures():
        is_candidate = (flags["learner"], flags["codec"]) == method
        if is_candidate and key(preset_settings(preset, flags), _OF_THE_MACHINE) == wanted:
            return figure
    return None


def preset_settings(preset: str, flags: Values) -> Config:
    """The effective settings of the preset's run, worked out without its data."""
    settings = load_settings(preset, None, flags)
    learner = LEARNERS[settings.learner]
    classes, side, stem = _WHOLE_DATA_SETS[str(PRESETS[preset]["dataset"])]
    backbone = learner.own_backbone or settings.backbone
    settings = replace(
        fill_codec_defaults(settings),
        classes=classes,
        image_size=side,
        backbone=backbone,
        stem=settings.stem or (stem if backbone == "resnet18" else None),
        batch_size=settings.batch_size or learner.default_batch_size,
    )
    return effective(settings.config(), 1, learner.uses_memory)


def _figures() -> Iterator[tuple[str, Values, PaperFigure]]:
    for preset, rows in PUBLISHED.items():
        for row in rows:
            for codec, figures in (("raw", row.raw), ("cp", row.cp)):
                if figures:
                    flags: Values = {"learner": row.learner, "codec": codec}
                    yield preset, flags, PaperFigure(*figures, row.source)
    for preset, rivals in PUBLISHED_RIVALS.items():
        for rival in rivals:
            yield preset, rival.flags, PaperFigure(*rival.figures, rival.source)

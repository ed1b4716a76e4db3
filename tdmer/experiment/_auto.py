"""`--codec auto`: the best use of a budget that has been found. docs/auto.md has the evidence."""

from dataclasses import replace

from tdmer.experiment._codec_choice import Sample
from tdmer.experiment._settings import Settings


def choose_automatically(
    settings: Settings, needed_ratio: float | None, sample: Sample
) -> Settings:
    return replace(settings, codec="sparse-tucker", chosen_by_auto=True)

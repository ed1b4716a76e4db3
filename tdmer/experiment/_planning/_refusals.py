"""Combinations of a learner's hooks and a run's settings that make no sense."""

from tdmer.codecs import Codec
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._settings import Settings
from tdmer.learners import Learner


def check_combination(learner: Learner, settings: Settings, codec: Codec) -> None:
    """Raise SettingsError for the first fault. The settings must have their final values."""
    if fault := learner._objection(settings.config()) or _fault(learner, settings, codec):
        raise SettingsError(fault)


def _fault(learner: Learner, settings: Settings, codec: Codec) -> str | None:
    if not learner.herds_exemplars and (codec._wants_boxes or settings.mrdc):
        return (
            f"{'mrdc' if settings.mrdc else codec.name} needs a trained network, but "
            f"{settings.learner} chooses its exemplars without one; give another --codec"
        )
    return None

"""Combinations of a learner's hooks and a run's settings that make no sense."""

from tdmer.codecs import Codec, Patches
from tdmer.experiment._errors import SettingsError
from tdmer.experiment._planning._compression import Compression
from tdmer.experiment._settings import Settings
from tdmer.learners import Learner, Stage, overrides


def check_combination(learner: Learner, settings: Settings, codec: Codec) -> None:
    """Raise SettingsError for the first fault. The settings must have their final values."""
    if fault := learner._objection(settings.config()) or _fault(learner, settings, codec):
        raise SettingsError(fault)


def check_stage(stage: Stage, compression: Compression, has_halves: bool) -> None:
    """Raise SettingsError if the run cannot serve the stage's `paired` or `after_epoch`."""
    if (stage.paired or stage.after_epoch) and has_halves:
        raise SettingsError(
            "this method needs batches of images, but the learner trains on feature maps; "
            "give another --learner"
        )
    changes_images = compression.adaptive_share or compression.decoded_share
    if stage.paired and changes_images and not compression.codec.lossless:
        raise SettingsError(
            "each new image is already paired with its decoded copy; "
            "give --adaptive-share 0 --decoded-share 0"
        )


def _fault(learner: Learner, settings: Settings, codec: Codec) -> str | None:
    if settings.freeze and learner.own_backbone:
        return f"{settings.learner} builds its own backbone, which cannot be frozen; drop freeze"
    if not learner.herds_exemplars and (codec._wants_boxes or settings.mrdc):
        return (
            f"{'mrdc' if settings.mrdc else codec.name} needs a trained network, but "
            f"{settings.learner} chooses its exemplars without one; give another --codec"
        )
    if overrides(learner, Learner.revise_exemplars) and learner.halves() is not None:
        return f"{settings.learner} trains on feature maps, so its exemplars cannot be tuned"
    if isinstance(codec, Patches) and not overrides(learner, Learner.restore_exemplars):
        return (
            f"{codec.name} stores a part of each image, which {settings.learner} cannot restore; "
            "give --learner mae-cil, or another --codec"
        )
    return None

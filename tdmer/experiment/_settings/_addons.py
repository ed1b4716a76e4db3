"""The methods that settings add to any learner."""

from collections.abc import Mapping
from typing import Any

from tdmer.experiment._errors import SettingsError
from tdmer.learners import ADDONS, LEARNERS, Learner, combined


def addons_of(values: Mapping[str, Any]) -> dict[str, type[Learner]]:
    """The methods that these settings ask for, by their switch or as their codec."""
    return {
        name: addon
        for name, addon in ADDONS.items()
        if values.get(name) is True or values.get("codec") == name
    }


def learner_type(values: Mapping[str, Any]) -> type[Learner]:
    """The class of the settings' learner, with their methods mixed in."""
    host, addons = LEARNERS[values["learner"]], addons_of(values)
    if addons and not host.uses_memory:
        raise SettingsError(
            f"{next(iter(addons))} acts on exemplars, but {values['learner']} keeps none"
        )
    return combined(*addons.values(), host)

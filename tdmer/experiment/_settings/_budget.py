"""The memory's budget, as the user states it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tdmer.experiment._errors import SettingsError
from tdmer.experiment._settings._request import Settings

DEFAULT_IMAGES = 2000
_MAX_BYTES = 2**50
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Budget:
    """The memory's bytes: the total, or each class's if `per_class`."""

    nbytes: int
    per_class: bool
    added: Mapping[int, int] = field(default_factory=dict)  # to the total, by the classes stored

    @classmethod
    def of(cls, settings: Settings, image_bytes: int) -> "Budget":
        """The settings' budget, less the share that validation takes from the training images."""
        sizes = settings.memory_per_class, settings.memory, DEFAULT_IMAGES
        nbytes = parse_size(next(size for size in sizes if size is not None), image_bytes)
        kept = 1 - Decimal(str(settings.validation or 0))
        return cls(int(nbytes * kept), per_class=settings.memory_per_class is not None)

    def keywords(self) -> dict[str, Any]:
        """The budget as `ReplayMemory` takes it."""
        return {"bytes_per_class" if self.per_class else "budget_bytes": self.nbytes}

    def class_bytes(self, classes: int) -> int:
        """The bytes of each class, when the memory holds this many classes."""
        return self.size(classes) // (1 if self.per_class else classes)

    def size(self, classes: int) -> int:
        """`nbytes`, with what forgone images add when the memory holds this many classes."""
        return self.nbytes + self.added.get(classes, 0) // (classes if self.per_class else 1)


def parse_size(size: int | str, image_bytes: int) -> int:
    """Bytes in `size`: a bare number counts raw images, and one with a unit counts bytes."""
    nbytes = _count_bytes(size, image_bytes)
    if nbytes > _MAX_BYTES:
        raise SettingsError(f"a memory of {size} is past the limit of 1 PiB; give a smaller size")
    return int(nbytes)


def _count_bytes(size: int | str, image_bytes: int) -> Decimal:
    text = str(size).strip().lower()
    if text.isdecimal():
        return Decimal(text) * image_bytes
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text)
    if match is None or match[2] not in _UNITS:
        raise SettingsError(
            f"{size!r} is not a memory size; give a number of raw images, such as 2000, "
            "or of B, kB, MB, GB, KiB, MiB or GiB, such as 6MiB"
        )
    return Decimal(match[1]) * _UNITS[match[2]]

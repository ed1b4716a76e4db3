"""Opening saved codes and memories."""

import torch

from tdmer.codecs import Codes
from tdmer.codecs._files import UPGRADE, PathLike, open_record
from tdmer.memory._replay import ReplayMemory
from tdmer.ops._checks import as_device


def load(path: PathLike, device: torch.device | str = "cpu") -> Codes | ReplayMemory:
    """Read what `Codes.save` or `ReplayMemory.save` wrote, onto `device`."""
    target = as_device(device)
    with open_record(path) as record:
        kind = record.fields.get("kind")
        if kind == Codes._kind:
            return Codes._from_record(record, target)
        if kind == ReplayMemory._kind:
            return ReplayMemory._from_record(record, target)
        raise ValueError(f"it holds {kind!r}, not codes or a memory. {UPGRADE}")

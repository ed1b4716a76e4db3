"""A backend with some of its ops turned off."""

from collections.abc import Callable, Mapping
from typing import Any

from tdmer.ops._backend import Backend


class PartialBackend:
    """Sends each op in `faults` to the backend that `fall_back` gives for its reason."""

    def __init__(
        self, backend: Backend, faults: Mapping[str, str], fall_back: Callable[[str], Backend]
    ) -> None:
        self.name, self.faults = f"{backend.name}-partial", faults
        self._backend, self._fall_back = backend, fall_back

    def __getattr__(self, op: str) -> Any:
        return getattr(self._fall_back(self.faults[op]) if op in self.faults else self._backend, op)

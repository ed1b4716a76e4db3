"""Collects what a reader of the user's data has to tell about it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tdmer.data._dataset import SHOWN, Found, some
from tdmer.data._files import plain_name


class Notes:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.hints: list[str] = []
        self.warnings: list[str] = []
        self.test_splits: list[str] = []  # all that could be tested on
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def name(self, path: Path) -> str:
        return plain_name(
            str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)
        )

    def pass_over(self, kind: str, what: Path | str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= SHOWN:
            example = what if isinstance(what, str) else self.name(what)
            self._examples.setdefault(kind, []).append(example)

    def found(self, layout: str, used: Sequence[str], record: Mapping[str, Any]) -> Found:
        passed = [f"{kind}: {some(x, self._counts[kind])}" for kind, x in self._examples.items()]
        return Found(layout, passed, self.hints, self.warnings, self.test_splits, used, record)

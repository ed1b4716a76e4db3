"""Changes of mind about a finished run's classes and images, and what they do to its memories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

from tdmer.data import FILE, file_names, is_same_file, labels_of, some
from tdmer.experiment._errors import SettingsError, require_known
from tdmer.memory import ReplayMemory


@dataclass(frozen=True)
class Changes:
    """Each class is given by its name in the finished run."""

    forget: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    merge: Mapping[str, str] = field(default_factory=dict)  # each key joins its value
    remove: Sequence[str] = ()  # files

    @property
    def moves_images(self) -> bool:
        return bool(self.forget or self.merge or self.remove)

    def new_names(self, names: Sequence[str]) -> list[str | None]:
        """What each class is called afterwards, or None if it is forgotten."""
        changed = [*self.forget, *self.rename, *self.merge]
        for name in (*changed, *self.merge.values()):
            require_known("class", name, names)
        for name in (*self.rename, *self.merge):
            if changed.count(name) > 1:
                raise SettingsError(f"the class {name!r} has two changes; give one")
        for target in self.merge.values():
            if target in self.forget or target in self.merge:
                raise SettingsError(f"no class can join {target!r}, which is itself going away")
        kept = {x: self.rename.get(x, x) for x in names if x not in {*self.forget, *self.merge}}
        if not kept:
            raise SettingsError("that would forget every class; delete the run's folder instead")
        for old, new in self.rename.items():
            if not new.strip():
                raise SettingsError(f"the new name of {old!r} is empty")
            if [x.casefold() for x in kept.values()].count(new.casefold()) > 1:
                raise SettingsError(f"two classes would be called {new!r}; --merge joins classes")
        return [kept.get(self.merge.get(name, name)) for name in names]


def typed_name(text: str) -> str:
    """A class's name in the form in which the data's readers give it."""
    return normalize("NFC", text)


def remove_files(memories: Sequence[ReplayMemory], typed: Sequence[str]) -> None:
    """Each typed name must stand for exactly one stored path."""
    stored = [file_names(x.get_extras(range(len(x)))[FILE]) if x else [] for x in memories]
    paths, unwanted = {path for own in stored for path in own}, set()
    by_ending: dict[str, list[str]] = {}
    for path in sorted(paths):
        by_ending.setdefault(path.rpartition("/")[2], []).append(path)
    for name in typed:
        alike = (x for end, own in by_ending.items() if typed_name(name).endswith(end) for x in own)
        found = [name] if name in paths else [x for x in alike if is_same_file(x, name)]
        if not found:
            raise SettingsError(f"the run holds no image from a file {name}")
        if len(found) > 1:
            raise SettingsError(f"{name} could be {some(found)}; give more of its path")
        unwanted.update(found)
    for memory, own in zip(memories, stored, strict=True):
        memory.remove([position for position, path in enumerate(own) if path in unwanted])


def renumber(memory: ReplayMemory, labels: Sequence[int | None]) -> None:
    """Give each class its new label, and remove those that have none."""
    present = labels_of(memory).tolist()
    memory.remove([position for position, x in enumerate(present) if labels[x] is None])
    mapping = {x: new for x in memory.counts() if (new := labels[x]) is not None}
    parts = max(map(list(mapping.values()).count, set(mapping.values())), default=1)
    if memory.bytes_per_class is not None:  # so that a merged class keeps all its images
        memory.resize(bytes_per_class=parts * memory.bytes_per_class)
    memory.relabel(mapping)

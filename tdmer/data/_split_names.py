"""The names that people give to a data set's splits."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tdmer.data._dataset import DataError, some

# By preference: "test" often has no labels.
USUAL_TESTS = ("val", "validation", "valid", "test")
TEST_WORDS = (*USUAL_TESTS, "testing", "eval", "evaluation", "dev", "holdout", "heldout")
TRAIN_WORDS = ("train", "training", "trainval")
_UNLABELLED = ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled")
_SPLIT_WORDS = (*TRAIN_WORDS, *TEST_WORDS, *_UNLABELLED)
_FILLERS = ("set", "data", "dataset", "split", "image", "images", "img", "imgs", "labels", "list")
_GLUED = re.compile(f"({'|'.join(_SPLIT_WORDS)})(?:{'|'.join(_FILLERS)})")
_SYNONYMS = {"validation": "val", "valid": "val", "testing": "test", "evaluation": "eval"}


class SplitName(NamedTuple):
    """`seg_train` has the word "train" and the rest ("seg",); `TestSet2` has "test" alone."""

    word: str | None
    rest: tuple[str, ...]

    @classmethod
    def of(cls, name: str) -> "SplitName":
        spaced = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
        words = [
            glued[1] if (glued := _GLUED.fullmatch(word)) else word
            for word in re.findall(r"[^\W\d_]+", spaced)
        ]
        last = next((word for word in reversed(words) if word in _SPLIT_WORDS), None)
        return cls(last, tuple(x for x in words if x not in (*_SPLIT_WORDS, *_FILLERS)))

    @property
    def trains(self) -> bool:
        return self.word in TRAIN_WORDS

    @property
    def tests(self) -> bool:
        return self.word in TEST_WORDS

    def goes_with(self, train: "SplitName") -> bool:
        """`seg_test` goes with `seg_train`, but `test_tube` not with `bullet_train`."""
        return self.word is not None and self.rest in ((), train.rest)


def is_generic(name: str) -> bool:
    """Whether it says nothing about its images, as `train` or `images` does."""
    return not SplitName.of(name).rest and any(map(str.isalpha, name))


def are_splits(names: Collection[str]) -> bool:
    """Whether these are a training split and its companions, and nothing else."""
    parsed = [SplitName.of(name) for name in names]
    return len(parsed) > 1 and any(x.trains and all(y.goes_with(x) for y in parsed) for x in parsed)


def by_preference(names: Collection[str]) -> list[str]:
    """The test splits among `names`, the one to use first."""
    words = {name: word for name in names if (word := SplitName.of(name).word) in TEST_WORDS}
    return sorted(words, key=lambda x: (x.lower() not in USUAL_TESTS, TEST_WORDS.index(words[x])))


def find_split(wanted: str, names: Collection[str]) -> str | None:
    """The one of `names` that `wanted` means: `test` also finds `Testing` or `seg_test`."""

    def meaning(name: str) -> str | None:
        word = SplitName.of(name).word
        return word and _SYNONYMS.get(word, word)

    wanted = wanted.rstrip("/")
    found = [name for name in names if name.casefold() == wanted.casefold()]
    if not found and wanted.lower() in TEST_WORDS:
        found = [name for name in names if meaning(name) == meaning(wanted)]
    return found[0] if len(found) == 1 else None


def require_split(wanted: str, names: Collection[str]) -> str:
    if (found := find_split(wanted, names)) is None:
        remedy = f"choose from {some(names)}" if names else "the data has none, so drop the flag"
        raise DataError(f"--test-split {wanted} names no single test split; {remedy}")
    return found

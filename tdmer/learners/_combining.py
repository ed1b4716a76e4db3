"""A method that works on any learner is a class that is mixed into that learner's class."""

from functools import cache
from typing import Any

from tdmer.learners._base import Learner


@cache
def combined(*parts: type[Learner]) -> type[Learner]:
    """A subclass of all the parts, of which the last is the host. Each may call `super()`."""
    if len(parts) == 1:
        return parts[0]

    def reduce(learner: Learner, _protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find this class by its name, so it is told to make the class again."""
        return _blank, parts, learner.__getstate__()

    name = "".join(part.__name__ for part in parts)
    return type(name, parts, {"__reduce_ex__": reduce, "__module__": parts[-1].__module__})


def _blank(*parts: type[Learner]) -> Learner:
    return object.__new__(combined(*parts))

"""What makes a memory safe under threads, and across a fork."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class Locks:
    """One memory's locks, which are taken in the order `change`, `access`, `no_fork`.

    A change is planned under `change` alone, so batches go on while images are encoded. Only its
    last step writes. A fork waits for that step, so a child gets whole memories with free locks.
    """

    no_fork: ClassVar[threading.RLock] = threading.RLock()
    _all: ClassVar[weakref.WeakSet["Locks"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._renew()
        Locks._all.add(self)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock out readers and forks. The caller must hold `change` and run no user code."""
        with self.access, Locks.no_fork:
            yield

    def _renew(self) -> None:
        self.change = threading.RLock()  # from a change's first read to its last write
        self.access = threading.RLock()  # while the exemplars or the random state are in use

    @classmethod
    def _renew_all(cls) -> None:
        """The threads that held the locks do not exist in a forked child."""
        cls.no_fork = threading.RLock()
        for locks in cls._all:
            locks._renew()


def reads(method: Method) -> Method:
    """Marks a method of a memory that must not see a change half written."""

    @wraps(method)
    def locked(memory: Any, /, *arguments: Any, **named: Any) -> Any:
        with memory._locks.access:
            return method(memory, *arguments, **named)

    return cast(Method, locked)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(
        before=lambda: Locks.no_fork.acquire(),
        after_in_parent=lambda: Locks.no_fork.release(),
        after_in_child=Locks._renew_all,
    )

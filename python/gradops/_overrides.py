"""Replaces the few methods that a torch function mode cannot see, for as long as anyone needs that."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

_lock = threading.Lock()


class Override:
    def __init__(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        self.owner, self.name, self.wrap = owner, name, wrap
        self.users = 0
        self.original: Any = None
        self.replacement: Any = None

    def apply(self) -> None:
        found = getattr(self.owner, self.name)
        if found is not self.original:  # else the old one serves, on which compiled code has its guards
            self.original, self.replacement = found, functools.wraps(found)(self.wrap(found))
        setattr(self.owner, self.name, self.replacement)

    def revert(self) -> None:
        if getattr(self.owner, self.name) is self.replacement:  # else another library has wrapped ours
            setattr(self.owner, self.name, self.original)


def acquire(overrides: Iterable[Override]) -> None:
    with _lock:
        for override in overrides:
            override.users += 1
            if override.users == 1:
                override.apply()


def release(overrides: Iterable[Override]) -> None:
    with _lock:
        for override in overrides:
            override.users -= 1
            if override.users == 0:
                override.revert()

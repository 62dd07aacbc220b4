"""Replaces methods and functions of other packages, for as long as anyone needs that."""

import functools
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

_lock = threading.RLock()  # a generator that is collected may end its block at any time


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


class CodeOverride(Override):
    """For a function that a model may have imported by name. `handler` gets a copy of it, and all its arguments."""

    def __init__(self, function: Any, handler: Callable[..., Any]) -> None:
        super().__init__(function, "__code__", handler)
        self.function, self.original = function, function.__code__
        self.copy = functools.wraps(function)(
            FunctionType(self.original, function.__globals__, None, function.__defaults__)
        )
        del self.copy.__wrapped__
        # The new code runs among the function's globals, so it finds the handler in a constant.
        names = ", ".join(self.original.co_varnames[: self.original.co_argcount])
        scope: dict[str, Any] = {}
        exec(f"def {function.__name__}({names}): return 'handler'.__call__({names})", scope)
        code = scope[function.__name__].__code__
        constants = tuple(functools.partial(handler, self.copy) if x == "handler" else x for x in code.co_consts)
        self.replacement = code.replace(co_consts=constants, co_filename=__file__)

    def apply(self) -> None:
        self.function.__code__ = self.replacement
        self.function.__wrapped__ = self.copy  # TorchScript reads the source through it

    def revert(self) -> None:
        self.function.__code__ = self.original
        del self.function.__wrapped__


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

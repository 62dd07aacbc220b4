"""The ways to turn on a patch or an audit: for a block, for a function or a module, or for the whole process."""

import abc
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._scopes.switch import Switch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Scope = TypeVar("_Scope", bound="Scope")


class Scope(abc.ABC):
    """The base of patch and audit. It keeps no per-block state, so threads may share an instance."""

    _switch: ClassVar[Switch]

    @property
    @abc.abstractmethod
    def _settings(self) -> Any:
        """The settings for a block that begins now."""

    def _end_in_graph(self) -> None:  # noqa: B027
        """Takes the place of a block's end in code that torch.compile traces."""

    @_compat.never_compiled_alone
    def __exit__(self, *exception: object) -> None:
        if is_dynamo_compiling():
            self._end_in_graph()
        else:
            self._switch.end(self, sys._getframe(1))

    def __call__(self, function: _Function) -> _Function:
        if isinstance(function, torch.nn.Module):
            return cast(_Function, ScopedModule(self, function))
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if not callable(function) or inspect.isclass(function) or is_async:
            raise TypeError(
                f"gradops.{type(self).__name__}: can decorate only a module, or a plain or generator function"
            )
        return cast(_Function, _compat.within_context(lambda: _Entry(self), function))

    def install(self: _Scope) -> _Scope:
        """Turns this on until `undo()`, in this thread and in every thread that starts later."""
        self._switch.install(self._settings, self)
        return self

    def undo(self) -> None:
        """Ends `install()` in all threads. Does nothing if this is not installed."""
        self._switch.undo(self)

    @classmethod
    def undo_all(cls) -> None:
        """Ends every `install()` of this class, also where no variable holds the object any more."""
        for scope in list(cls._switch.installed):
            cls._switch.undo(scope)


class _Entry:
    """torch.compile can enter only a context manager that it saw being made."""

    def __init__(self, scope: Any) -> None:
        self.scope = scope

    @_compat.never_compiled_alone
    def __enter__(self) -> None:
        self.scope.__enter__()

    @_compat.never_compiled_alone
    def __exit__(self, *exception: object) -> None:
        self.scope.__exit__()


class ScopedModule(torch.nn.Module):
    """Runs `module` within a patch or an audit. Its other attributes are those of `module`."""

    def __init__(self, scope: Scope, module: torch.nn.Module) -> None:
        super().__init__()
        self.add_module("module", module)
        vars(self).update(_scope=scope, training=module.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Entry(self._scope):
            return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        if name.startswith("__"):  # such as __deepcopy__, which would drop this wrapper
            raise AttributeError(name)
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "forward") or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

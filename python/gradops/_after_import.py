"""Waits for the user to import a part of torch, since importing it here would take seconds."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


class _Finder:
    """An import hook that lets one module load as usual, and then calls a function.

    If the function is interrupted, Python drops the module but keeps its submodules, and it could not run again. So
    the next import gets the module as it was, and only repeats the function.
    """

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self.name, self.function = name, function
        self.searching = False
        self.unfinished: ModuleType | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            if module.__name__ != self.name:  # a loader may serve other modules too
                return execute(module)
            if self.unfinished is None:
                execute(module)
            else:
                module = sys.modules[self.name] = self.unfinished
            self.unfinished = module
            self.function()
            self.unfinished = None

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def after_import(name: str, function: Callable[[], None]) -> None:
    """Calls `function` once the module has loaded. If torch has changed under it, that is a warning and no error."""

    def call() -> None:
        try:
            function()
        except (AttributeError, ImportError, KeyError, NotImplementedError, TypeError) as error:
            warnings.warn(f"gradops does not work with {name} of torch {torch.__version__}: {error!r}", stacklevel=1)

    if name in sys.modules:
        call()
    else:
        sys.meta_path.insert(0, _Finder(name, call))

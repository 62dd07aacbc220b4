"""Turns a torch function mode on for a block, for a function or for the whole process."""

import abc
import inspect
import threading
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._contextlib import context_decorator

from gradops import _overrides

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Scope = TypeVar("_Scope", bound="Scope")


def never_compiled_alone(function: _Function) -> _Function:
    """After a graph break, Dynamo would compile this function by itself. It may still inline it into a model."""
    frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Mode(TorchFunctionMode):
    """A thread runs at most one mode of each kind: an inner one stands in for the outer one until it ends."""

    rank: ClassVar[int]  # a higher one sees a call first
    installed: ClassVar[list["Scope"]]  # the scopes of this kind that hold for the whole process, oldest first
    overrides: ClassVar[tuple[_overrides.Override, ...]] = ()  # in force while any thread runs this kind

    def __init__(self, settings: Any = (), is_shared: bool = False) -> None:
        self.settings = settings  # with none, the mode passes every call on
        self.is_shared = is_shared
        self.outer: Mode | None = None


_shared: dict[type[Mode], Mode] = {}  # one mode of each kind serves all threads, so that undo() reaches them all
_lock = threading.RLock()


def _current(kind: type[Mode]) -> Mode | None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, kind):
            return mode
    return None


def _lies_below(mode: object, ours: Mode) -> bool:
    """Our modes lie under all others, which may thus end at any time. Only set_default_device's must be lowest."""
    return mode.rank < ours.rank if isinstance(mode, Mode) else hasattr(mode, "old_device")


def _replace(kind: type[Mode], new: Mode | None) -> None:
    stack = [_pop_mode() for _ in range(len(_get_current_function_mode_stack()))]
    stack = [mode for mode in reversed(stack) if not isinstance(mode, kind)]
    if new is not None:
        below = [m for m in stack if _lies_below(m, new)]
        stack.insert(len(below), new)
    for mode in stack:
        _push_mode(mode)


def settings_of(kind: type[Mode]) -> Any:
    """Those in force in this thread."""
    mode = _current(kind)
    return () if mode is None else mode.settings


def enter(kind: type[Mode], settings: Any) -> None:
    mode = kind(settings)
    mode.outer = _current(kind)
    _replace(kind, mode)
    if not torch.compiler.is_dynamo_compiling():
        _overrides.acquire(mode.overrides)


def leave(kind: type[Mode]) -> None:
    mode = _current(kind)
    if mode is None or mode.is_shared:
        raise RuntimeError("gradops: a patch() or audit() block must end in the thread in which it began")
    is_outermost = mode.outer is None or mode.outer.is_shared
    _replace(kind, _process_mode(kind) if is_outermost else mode.outer)
    if not torch.compiler.is_dynamo_compiling():
        _overrides.release(mode.overrides)


class Block:
    """Dynamo can enter only a context manager that it saw being made."""

    def __init__(self, kind: type[Mode], settings: Any) -> None:
        self.kind, self.settings = kind, settings

    @never_compiled_alone
    def __enter__(self) -> None:
        enter(self.kind, self.settings)

    @never_compiled_alone
    def __exit__(self, *exception: object) -> None:
        leave(self.kind)


def _process_mode(kind: type[Mode]) -> Mode | None:
    return _shared[kind] if kind.installed else None


def _follow_process(kind: type[Mode]) -> None:
    """Brings this thread up to date with install() and undo(). Inside a block, that waits for the block's end."""
    if _current(kind) in (None, _shared[kind]):
        _replace(kind, _process_mode(kind))


def _start_following_process(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def start_thread(thread: threading.Thread) -> None:
        run = thread.run

        def follow_and_run() -> None:
            vars(thread).pop("run", None)
            for kind in list(_shared):
                _follow_process(kind)
            run()

        thread.run = follow_and_run  # type: ignore[method-assign]
        start(thread)

    return start_thread


_THREADS = _overrides.Override(threading.Thread, "start", _start_following_process)


class Scope(abc.ABC):
    """The ways to turn on a patch or an audit. It keeps no state of a block, so threads may share it."""

    _kind: ClassVar[type[Mode]]

    @property
    @abc.abstractmethod
    def _settings(self) -> Any:
        """Those of the mode in a block that begins now."""

    @never_compiled_alone
    def __exit__(self, *exception: object) -> None:
        leave(self._kind)

    def __call__(self, function: _Function) -> _Function:
        if not callable(function) or inspect.isclass(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"gradops.{type(self).__name__}: can decorate only a plain or generator function")
        return cast(_Function, context_decorator(lambda: Block(self._kind, self._settings), function))

    def install(self: _Scope) -> _Scope:
        """Turns this on until `undo()`, in this thread and in every thread that starts later."""
        kind = self._kind
        with _lock:
            _shared.setdefault(kind, kind(is_shared=True))
            if self not in kind.installed:
                kind.installed.append(self)
                _overrides.acquire((_THREADS, *kind.overrides))
            self._publish()
        return self

    def undo(self) -> None:
        """Ends `install()` in all threads. Does nothing if this is not installed."""
        with _lock:
            if self in self._kind.installed:
                self._kind.installed.remove(self)
                _overrides.release((_THREADS, *self._kind.overrides))
                self._publish()

    def _publish(self) -> None:
        kind = self._kind
        _shared[kind].settings = kind.installed[-1]._settings if kind.installed else ()
        _follow_process(kind)

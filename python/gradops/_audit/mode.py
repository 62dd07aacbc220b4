"""The torch function mode through which audits see a model's calls."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradops import _compat
from gradops._audit.composites import BACKWARD_PASSES, WITH_ARITHMETIC, call_within
from gradops._audit.report import Report
from gradops._audit.watching import blame_missing_derivative, check_results, watch, watch_roots
from gradops._extension import _C
from gradops._scopes.switch import Switch

_ATTRIBUTES = frozenset(
    ["__get__", "__set__", "__len__", "size", "dim", "numel", "item", "is_floating_point", "is_complex"]
)


class _Mode(TorchFunctionMode):
    def __init__(self, inherited: tuple[Report, ...] | None = None) -> None:
        self.inherited = inherited  # within a backward pass, which may run in the engine's threads

    @_compat.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or (name := getattr(func, "__name__", "")) in _ATTRIBUTES:
            return func(*args, **kwargs)
        reports = self.inherited if self.inherited and not AUDITS.blocks_here() else AUDITS.in_force()
        if not reports or _C.is_tracing():  # the function of a loop gets tensors with no entries
            return func(*args, **kwargs)
        if name == "_unpack_dual":  # where forward mode hands out a tangent
            check_results((), (dual := func(*args, **kwargs))[1:], reports, "jvp")
            return dual
        if func not in BACKWARD_PASSES and func not in WITH_ARITHMETIC:
            return watch(func, args, kwargs, reports)
        if func in WITH_ARITHMETIC:
            return call_within(self, func, args, kwargs)
        watch_roots(args, reports)
        try:
            returned = call_within(_Mode(reports), func, args, kwargs)
        except RuntimeError as error:
            blame_missing_derivative(error)
            raise
        check_results(args, returned, reports)
        return returned


def _following_installations(start: Callable[[threading.Thread], None]) -> Any:
    @wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        run = thread.run

        def follow_and_run() -> None:
            vars(thread).pop("run", None)
            AUDITS.follow()
            run()

        thread.run = follow_and_run  # type: ignore[method-assign]
        start(thread)

    return start_thread


class _ThreadEnd:
    """Takes the mode off a thread that ends. torch would free it later, which aborts a Python that is exiting."""

    current_thread = staticmethod(threading.get_ident)  # at exit, a module's names may be gone

    def __init__(self) -> None:
        self.thread = self.current_thread()

    def __del__(self) -> None:
        if self.thread == self.current_thread():  # a fork, or Python's exit, frees those of other threads
            with _compat.function_mode_stack() as stack:
                stack[:] = [mode for mode in stack if not isinstance(mode, _Mode)]


class _Audits(Switch):
    """The settings are the reports to write to."""

    off = ()

    def __init__(self) -> None:
        super().__init__()
        self._mode = _Mode()
        self._local = threading.local()
        self._start_thread: Any = None  # our replacement of Thread.start, while it is in place

    def changed(self, known: object = None) -> None:
        thread_class: Any = threading.Thread
        if self.installed and self._start_thread is None:
            thread_class.start = self._start_thread = _following_installations(thread_class.start)
        elif not self.installed and thread_class.start is self._start_thread:  # else another package has wrapped ours
            thread_class.start, self._start_thread = self._start_thread.__wrapped__, None
        self.follow()

    def follow(self) -> None:
        """Keeps our mode under all others, so that they can exit at any time, except that of set_default_device."""
        is_wanted = self.installed_here() or any(block.thread == threading.get_ident() for block in self.open)
        with _compat.function_mode_stack() as stack:
            stack[:] = [mode for mode in stack if mode is not self._mode]
            if is_wanted and not any(isinstance(mode, _Mode) for mode in stack):
                stack.insert(sum(hasattr(mode, "old_device") for mode in stack[:1]), self._mode)
                if threading.get_ident() != threading.main_thread().ident and not hasattr(self._local, "end"):
                    self._local.end = _ThreadEnd()


AUDITS = _Audits()

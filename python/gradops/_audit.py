"""Finds where the gradients of an existing model go wrong."""

import numbers
from typing import Any, ClassVar

import torch

from gradops import _checkpoint, _modes
from gradops._composites import COMPOSITES
from gradops._report import Report
from gradops._routes import ROUTES
from gradops._watching import watch, watch_roots


class AuditMode(_modes.Mode):
    """Its settings are the reports to write to."""

    rank = 1
    installed: ClassVar[list[_modes.Scope]] = []

    @_modes.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self.settings or getattr(func, "__name__", "") in _ATTRIBUTES:
            return func(*args, **(kwargs or {}))
        if func in COMPOSITES and func not in ROUTES:
            watch_roots(args, self.settings)
            return COMPOSITES[func](self, args, kwargs or {})
        return watch(func, args, kwargs or {}, self.settings)


_ATTRIBUTES = ("__get__", "__set__", "size", "dim", "numel")


class audit(_modes.Scope):
    """Runs code unchanged, and records in `report` where its gradients go wrong.

    `with audit() as report:` watches the calls of this thread; their backward pass may run later. It is also a
    decorator, and has `install()` and `undo()` for the whole process. Each NaN or infinity is blamed on the op that
    made it. Gradients that saturate or lose their digits count if they are at least `min_share` of those of a call.
    """

    _kind = AuditMode

    @_modes.never_compiled_alone
    def __init__(self, *, min_share: float = 0.1) -> None:
        if not isinstance(min_share, numbers.Real) or not 0 <= min_share <= 1:
            raise ValueError(f"gradops.audit: min_share must be a number from 0 to 1, but got {min_share!r}")
        self.report: Report = Report(min_share)
        _checkpoint.carry(AuditMode, only_if_differentiated=True)

    @property
    def _settings(self) -> tuple[Report, ...]:
        """An outer audit goes on recording."""
        return self.report, *(report for report in _modes.settings_of(AuditMode) if report is not self.report)

    @_modes.never_compiled_alone
    def __enter__(self) -> Report:
        _modes.enter(AuditMode, self._settings)
        return self.report

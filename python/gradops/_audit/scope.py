import numbers
import sys

from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._audit.mode import AUDITS
from gradops._audit.report import Report
from gradops._patch.switch import start
from gradops._scopes import checkpoint
from gradops._scopes.scope import Scope


def _start() -> None:
    start()
    checkpoint.carry(AUDITS, only_if_differentiated=True)


class audit(Scope):
    """Runs code unchanged, and records in `report` where its gradients go wrong.

    `with audit() as report:` watches the calls of this thread; their backward pass may run later. It is also a
    decorator, and has `install()` and `undo()` for the whole process. Each NaN or infinity is blamed on the op that
    made it. Gradients that saturate or lose their digits count if they are at least `min_share` of those of a call.
    """

    _switch = AUDITS

    @_compat.never_compiled_alone
    def __init__(self, *, min_share: float = 0.1) -> None:
        if not isinstance(min_share, numbers.Real) or not 0 <= min_share <= 1:
            raise ValueError(f"gradops.audit: min_share must be a number from 0 to 1, but got {min_share!r}")
        self.report: Report = Report(min_share)
        _start()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _start()

    @property
    def _settings(self) -> tuple[Report, ...]:
        """The reports to write to: this audit's, and those of the enclosing audits."""
        return self.report, *(report for report in AUDITS.in_force() if report is not self.report)

    @_compat.never_compiled_alone
    def __enter__(self) -> Report:
        if not is_dynamo_compiling():
            self._switch.begin(self._settings, self, sys._getframe(1))
        return self.report

"""What an audit found."""

import enum
import html
import os
import threading
from dataclasses import dataclass, replace
from typing import Any


class Problem(str, enum.Enum):
    NAN_VALUE = "NaN value"
    INFINITE_VALUE = "infinite value"
    BAD_INPUT = "NaN or infinite input"
    NAN_GRADIENT = "NaN gradient"
    INFINITE_GRADIENT = "infinite gradient"
    ZERO_RULE = "NaN from a zero gradient"
    SINGULARITY = "zero times an infinite slope"
    SATURATED = "gradient saturated to 0"
    INACCURATE = "gradient lost its digits"
    KINK = "a kink decides a second derivative"
    DROPPED = "gradient dropped"
    WRONG_BACKWARD = "wrong backward"
    DETACHED = "gradient cut off"
    DELIBERATE = "gradient changed on purpose"
    GUARDED = "a guard hides a slope"
    KINKS_CANCEL = "kinks that cancel"
    UNDECIDED = "could not decide"
    ROUNDED_VALUE = "exact slope meets a rounded value"  # only in reports that were pickled in format 2


_FINITE_PROBLEMS = (Problem.SATURATED, Problem.INACCURATE, Problem.KINK, Problem.DROPPED, Problem.ROUNDED_VALUE)
_HEADINGS = ("where", "op", "problem", "count", "sample", "remedy")
_EMPTY = (
    "gradops.audit: no findings. It looked for NaN, infinities, dropped gradients, and lost digits in the ops and "
    "formulas that gradops knows. A gradient may still be finite and wrong: gradops.verify(loss, tensors) checks that."
)


@dataclass(frozen=True)
class Finding:
    """One problem of one op at one line. `sample` has a number for each operand, from the first call that had it.

    If that line is in an installed library, `called_from` has the file and the line of the program that led there.
    A finding of `verify` has no sample, but the gradient that it `found`, and the one that it `expected`.
    """

    op: str
    file: str
    line: int
    problem: str
    count: int
    sample: tuple[float, ...]
    remedy: str
    called_from: tuple[str, int] | None = None
    found: float | None = None
    expected: float | None = None


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.file, finding.line, finding.called_from, finding.op, finding.problem


class Report:
    """`findings` lists what went wrong, in the order in which it was found. `str()` gives a table of them."""

    def __init__(self, min_share: float, if_empty: str = _EMPTY) -> None:
        self._min_share, self._if_empty = min_share, if_empty
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._lock = threading.Lock()

    @property
    def findings(self) -> list[Finding]:
        with self._lock:
            return list(self._findings.values())

    def _count(self, finding: Finding, change: int, has_better_remedy: bool = False) -> None:
        key = _key(finding)
        with self._lock:
            known = self._findings.get(key) or replace(finding, count=0)
            self._findings[key] = replace(
                known, count=known.count + change, remedy=(finding if has_better_remedy else known).remedy
            )
            if self._findings[key].count <= 0:
                del self._findings[key]

    def _has_bad_numbers(self) -> bool:
        return any(finding.problem not in _FINITE_PROBLEMS for finding in self.findings)

    def _explains(self, finding: Finding) -> bool:
        """Whether an earlier finding accounts for a NaN in the weights."""
        earlier = [_key(known) for known in self.findings if known.problem not in _FINITE_PROBLEMS]
        return bool(earlier) and _key(finding) not in earlier

    def __repr__(self) -> str:
        findings = self.findings
        if not findings:
            return self._if_empty
        rows = [_HEADINGS, *map(_row, findings)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str | None:
        """For notebooks."""
        rows = [("th", _HEADINGS), *(("td", _row(finding)) for finding in self.findings)]
        cells = ["".join(f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in row) for tag, row in rows]
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>" if rows[1:] else None

    def __getstate__(self) -> dict[str, Any]:
        return {"min_share": self._min_share, "findings": self.findings, "if_empty": self._if_empty}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, state["min_share"], state.get("if_empty", _EMPTY))
        self._findings = {_key(finding): finding for finding in state["findings"]}


def _place(file: str, line: int) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def _row(finding: Finding) -> tuple[str, ...]:
    where = _place(finding.file, finding.line)
    if finding.called_from:
        where = f"{_place(*finding.called_from)} > {where.rpartition('-packages' + os.sep)[2]}"
    sample = ", ".join(f"{number:.6g}" for number in finding.sample)
    if finding.found is not None:
        sample = f"found {finding.found:.4g}, expected {finding.expected:.4g}"
    return where, finding.op, finding.problem, str(finding.count), sample, finding.remedy

"""What an audit found."""

import enum
import os
import threading
from dataclasses import dataclass, replace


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


_FINITE_PROBLEMS = (Problem.SATURATED.value, Problem.INACCURATE.value)


@dataclass(frozen=True)
class Finding:
    """One problem of one op at one line. `sample` has a number for each operand, from the first call that had it."""

    op: str
    file: str
    line: int
    problem: str
    count: int
    sample: tuple[float, ...]
    remedy: str


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.file, finding.line, finding.op, finding.problem


class Report:
    """`findings` lists what went wrong, in the order in which it was found. `str()` gives a table of them."""

    def __init__(self, min_share: float) -> None:
        self._min_share = min_share
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._lock = threading.Lock()

    @property
    def findings(self) -> list[Finding]:
        with self._lock:
            return list(self._findings.values())

    def _count(self, finding: Finding, change: int) -> None:
        key = _key(finding)
        with self._lock:
            known = self._findings.get(key) or replace(finding, count=0)
            self._findings[key] = replace(known, count=known.count + change)
            if self._findings[key].count <= 0:
                del self._findings[key]

    def _explains(self, finding: Finding) -> bool:
        """Whether an earlier finding accounts for a NaN in the weights."""
        earlier = [_key(known) for known in self.findings if known.problem not in _FINITE_PROBLEMS]
        return bool(earlier) and _key(finding) not in earlier

    def __repr__(self) -> str:
        findings = self.findings
        if not findings:
            return "gradops.audit: no findings"
        rows = [("where", "op", "problem", "count", "sample", "remedy"), *map(_row, findings)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(finding: Finding) -> tuple[str, ...]:
    where = f"{finding.file.removeprefix(os.getcwd() + os.sep)}:{finding.line}"
    sample = ", ".join(f"{number:.6g}" for number in finding.sample)
    return where, finding.op, finding.problem, str(finding.count), sample, finding.remedy

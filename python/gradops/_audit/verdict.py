"""What the reports say of one call."""

from collections.abc import Sequence
from dataclasses import replace

from gradops._audit.remedies import remedy
from gradops._audit.report import Finding, Problem, Report
from gradops._scopes.sites import Frame, Line, line_of

Sample = tuple[float, ...]
_OF_GRADIENTS = (Problem.NAN_GRADIENT, Problem.INFINITE_GRADIENT, Problem.ZERO_RULE, Problem.SINGULARITY)


class Verdict:
    """A call counts towards at most one finding, however many backward passes run through it."""

    def __init__(
        self,
        op: str,
        frames: tuple[Frame, Frame | None],
        reports: Sequence[Report],
        can_widen: bool,
        site: Line | None = None,
    ) -> None:
        self.op, self.frames, self.reports, self.can_widen, self._site = op, frames, reports, can_widen, site
        self.problem: Problem | None = None  # once it is settled
        self.has_bad_weight = False  # a weight is non-finite, which an earlier finding may explain
        self.hint = ""  # appended to the remedy
        self._advice: str | None = None  # takes the place of the op's own remedy
        self._reported: list[tuple[Report, Finding]] = []

    @property
    def site(self) -> Line:
        return self._site or line_of(self.frames[0])

    def advise(self, advice: str | None) -> str | None:
        """Sets the advice that replaces the remedy, and returns the previous one."""
        before, self._advice = self._advice, advice
        if advice:
            self._replace([(report, replace(finding, remedy=advice)) for report, finding in self._reported])
        return before

    def propose(self, problem: Problem, sample: Sample, is_cured: bool = False) -> None:
        """Reports a problem that the backward pass may yet show to be harmless."""
        advice = self._advice or remedy(self.op, problem, is_cured, self.can_widen) + self.hint
        called_from = self.frames[1] and line_of(self.frames[1])
        finding = Finding(self.op, *self.site, problem.value, 1, sample, advice, called_from)
        wanting = [report for report in self.reports if not (self.has_bad_weight and report._explains(finding))]
        self._replace([(report, finding) for report in wanting])

    def withdraw_proposal(self) -> None:
        if self.problem is None:
            self._replace([])

    def settle(self, problem: Problem, sample: Sample, is_cured: bool = False) -> None:
        if self.problem is None:
            self.problem = problem
            self.propose(problem, sample, is_cured)

    def withdraw_if_of_gradient(self) -> None:
        """Called once ops such as relu have dropped every non-finite gradient for which this call was blamed."""
        if self.problem in _OF_GRADIENTS:
            self.problem = None
            self._replace([])

    def _replace(self, reported: list[tuple[Report, Finding]]) -> None:
        before, self._reported = self._reported, reported
        for report, finding in reported:
            report._count(finding, 1, has_better_remedy=finding.remedy == self._advice)
        for report, finding in before:
            report._count(finding, -1)

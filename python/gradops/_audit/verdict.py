"""What the reports say of one call."""

from collections.abc import Sequence

from gradops._audit.remedies import remedy
from gradops._audit.report import Finding, Problem, Report

Sample = tuple[float, ...]
_OF_GRADIENTS = (Problem.NAN_GRADIENT, Problem.INFINITE_GRADIENT, Problem.ZERO_RULE, Problem.SINGULARITY)


class Verdict:
    """A call counts towards at most one finding, however many backward passes run through it."""

    def __init__(self, op: str, site: tuple[str, int], reports: Sequence[Report]) -> None:
        self.op, self.site, self.reports = op, site, reports
        self.problem: Problem | None = None  # once it is settled
        self.has_bad_weight = False  # which an earlier finding may explain
        self._reported: list[tuple[Report, Finding]] = []

    def propose(self, problem: Problem, sample: Sample, is_cured: bool = False) -> None:
        """Reports a problem that the backward pass may yet show to be harmless."""
        finding = Finding(self.op, *self.site, problem.value, 1, sample, remedy(self.op, problem, is_cured))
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
        """Ops such as relu have dropped every bad gradient for which this call was blamed."""
        if self.problem in _OF_GRADIENTS:
            self.problem = None
            self._replace([])

    def _replace(self, reported: list[tuple[Report, Finding]]) -> None:
        before, self._reported = self._reported, reported
        for change, entries in [(1, reported), (-1, before)]:
            for report, finding in entries:
                report._count(finding, change)

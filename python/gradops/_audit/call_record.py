"""One call, and what is known against it. The other modules here each look for one kind of fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from gradops._audit.recording import Recording
from gradops._audit.report import Problem, Report
from gradops._audit.verdict import Sample, Verdict
from gradops._scopes.sites import Line, call_site, own_line


class Fault(NamedTuple):
    problem: Problem
    sample: Sample
    is_cured: bool = False  # by patch(), as a replay has shown


@dataclass
class Evidence:
    """What a call keeps for its backward pass, and lets go of after it."""

    producers: list["CallRecord"] = field(default_factory=list)  # the calls that made its operands
    grad: Tensor | None = None  # of its result
    bad_entries: Tensor | None = None  # of its result: those that it made NaN or infinite
    inherited: Tensor | None = None  # and those that are so because of its operands
    is_masked: bool = False  # the bad entries have no gradient
    is_swallowed: bool = False  # a smooth op further on has turned its infinity into a finite number
    smooth_zeros: Tensor | None = None  # where the gradient is 0 because a smooth op further on has a slope of 0
    pole_level: float | None = None  # a gradient over this comes from near the pole of an op further on
    is_in_formula: bool = False  # whose gradient has been judged as a whole


@dataclass(eq=False)
class CallRecord:
    call: Recording
    verdict: Verdict
    upstream: "CallRecord | None" = None  # the origin of a NaN or infinity among the inputs
    bad_value: Fault | None = None  # if this call is such an origin
    companions: list["CallRecord"] = field(default_factory=list)  # other origins whose infinities have met its own
    if_differentiated: Fault | None = None  # for the nodes of a gradient: what is wrong once they run
    evidence: Evidence = field(default_factory=Evidence)
    nodes_to_run: int = 0
    bad_edges: int = 0  # of the graph, on which a gradient that this call spoiled is still under way

    @classmethod
    def here(cls, call: Recording, reports: Sequence[Report]) -> "CallRecord":
        site = call_site()
        return cls(call, Verdict(call.op, site, own_line(site), reports, call.can_widen))

    def successor(self, call: Recording, site: Line | None = None) -> "CallRecord":
        """For nodes that this call has found, but did not make."""
        own = self.verdict
        verdict = Verdict(call.op, site or own.site, own.called_from, own.reports, call.can_widen)
        return CallRecord(call, verdict, self.upstream)

    def report(self, problem: Problem, sample: Sample, is_cured: bool = False) -> "CallRecord":
        self.verdict.settle(problem, sample, is_cured)
        return self

    def release(self) -> None:
        self.call.release()
        self.evidence, self.companions = Evidence(), []

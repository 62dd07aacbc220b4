"""The record of one call, with the faults found in it. The other modules here each look for one kind of fault."""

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
    is_cured: bool = False  # a replay under patch() does not have the problem


@dataclass
class Evidence:
    """What a call keeps for its backward pass, and releases afterwards."""

    producers: list["CallRecord"] = field(default_factory=list)  # the calls that made its operands
    grad: Tensor | None = None  # of its result
    bad_entries: Tensor | None = None  # mask of the result's entries that this call made NaN or infinite
    inherited: Tensor | None = None  # mask of the result's entries that are non-finite because an operand was
    is_masked: bool = False  # the bad entries got a gradient of 0
    is_swallowed: bool = False  # a later smooth op has turned this call's infinity into a finite number
    smooth_zeros: Tensor | None = None  # where the gradient is 0 because a later smooth op has a slope of 0
    pole_level: float | None = None  # a gradient larger than this comes from near the pole of a later op
    is_in_formula: bool = False  # part of a formula whose gradient has been checked as a whole


@dataclass(eq=False)
class CallRecord:
    call: Recording
    verdict: Verdict
    upstream: "CallRecord | None" = None  # the origin of a NaN or infinity among the inputs
    bad_value: Fault | None = None  # if this call is such an origin
    companions: list["CallRecord"] = field(default_factory=list)  # other origins that fed the same op as this one
    if_differentiated: Fault | None = None  # for nodes made under create_graph: the fault to report if they run
    evidence: Evidence = field(default_factory=Evidence)
    nodes_to_run: int = 0
    bad_edges: int = 0  # graph edges that still carry a non-finite gradient made by this call

    @classmethod
    def here(cls, call: Recording, reports: Sequence[Report]) -> "CallRecord":
        site = call_site()
        return cls(call, Verdict(call.op, site, own_line(site), reports, call.can_widen))

    def successor(self, call: Recording, site: Line | None = None) -> "CallRecord":
        """A record for nodes that this call did not make: those of a hidden call, or of its own gradient."""
        own = self.verdict
        verdict = Verdict(call.op, site or own.site, own.called_from, own.reports, call.can_widen)
        return CallRecord(call, verdict, self.upstream)

    def report(self, problem: Problem, sample: Sample, is_cured: bool = False) -> "CallRecord":
        self.verdict.settle(problem, sample, is_cured)
        return self

    def release(self) -> None:
        self.call.release()
        self.evidence, self.companions = Evidence(), []

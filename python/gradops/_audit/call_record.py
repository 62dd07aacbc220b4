"""The record of one call, with the faults found in it. The other modules here each look for one kind of fault."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from gradops import _compat
from gradops._audit.recording import Recording
from gradops._audit.report import Problem, Report
from gradops._audit.verdict import Sample, Verdict
from gradops._scopes.sites import Frame, Line, calling_frames


class Fault(NamedTuple):
    problem: Problem
    sample: Sample
    is_cured: bool = False  # a replay under patch() does not have the problem


@dataclass
class Evidence:
    """What a call keeps for its backward pass, and releases afterwards."""

    bad_entries: Tensor | None = None  # mask of the result's entries that this call made NaN or infinite
    inherited: Tensor | None = None  # mask of the result's entries that are non-finite because an operand was
    is_masked: bool = False  # the bad entries got a gradient of 0
    is_swallowed: bool = False  # a later smooth op has turned this call's infinity into a finite number
    smooth_zeros: Tensor | None = None  # where the gradient is 0 because a later smooth op has a slope of 0
    pole_level: float | None = None  # a gradient larger than this comes from near the pole of a later op
    is_in_formula: bool = False  # part of a formula whose gradient has been checked as a whole


# All that is kept of a call that looks healthy: its function, the patch in force, its frames and the reports.
Sighting = tuple[Any, str, tuple[Frame, Frame | None], Sequence[Report]]
Arguments = tuple[Sequence[Any], dict[str, Any]]  # with detached tensors


class CallRecord:
    """It sleeps while it has no evidence. Its sentries then have it judged only at a sign of trouble."""

    is_awake = False
    node_of_ours = ""  # its name, if the call made one
    grad: Tensor | None = None  # of its result
    upstream: "CallRecord | None" = None  # the origin of a NaN or infinity among the inputs
    bad_value: Fault | None = None  # if this call is such an origin
    companions: Sequence["CallRecord"] = ()  # other origins that fed the same op as this one
    if_differentiated: Fault | None = None  # for nodes made under create_graph: the fault to report if they run
    nodes_to_run = 0
    bad_edges = 0  # graph edges that still carry a non-finite gradient made by this call

    def __init__(
        self, sighting: Sighting | None = None, arguments: Arguments | None = None, in_graph: bool = True
    ) -> None:
        self.sighting, self.arguments, self.in_graph = sighting, arguments, in_graph
        self.producers: list[CallRecord] = []  # the calls that made its operands

    @classmethod
    def of(cls, call: Recording, verdict: Verdict) -> "CallRecord":
        record = cls()
        record.call, record.verdict = call, verdict
        return record

    @classmethod
    def here(cls, call: Recording, reports: Sequence[Report]) -> "CallRecord":
        record = cls.of(call, Verdict(call.op, calling_frames(), reports, call.can_widen))
        record.is_awake = True
        return record

    @cached_property
    def call(self) -> Recording:
        assert self.sighting
        (func, patch, _, _), (args, kwargs) = self.sighting, self.arguments or ((), {})
        with _compat.unobserved():
            call = Recording(func, args, kwargs, self.in_graph and self.arguments is not None, patch, is_safe=True)
        if self.node_of_ours:
            call.note_node(self.node_of_ours)
        return call

    @cached_property
    def verdict(self) -> Verdict:
        assert self.sighting
        return Verdict(self.call.op, *self.sighting[2:], self.call.can_widen)

    @cached_property
    def evidence(self) -> Evidence:
        self.is_awake = True
        return Evidence()

    def note_node(self, name: str) -> None:
        self.node_of_ours = name
        if "call" in vars(self):
            self.call.note_node(name)

    def successor(self, call: Recording, site: Line | None = None) -> "CallRecord":
        """A record for nodes that this call did not make: those of a hidden call, or of its own gradient."""
        frames, reports = self.sighting[2:] if self.sighting else (self.verdict.frames, self.verdict.reports)
        record = CallRecord.of(call, Verdict(call.op, frames, reports, call.can_widen, site))
        record.upstream = self.upstream
        return record

    def of_gradient(self) -> "CallRecord":
        """A record for the nodes that the call's gradient makes under `create_graph`."""
        if self.sighting and not self.is_awake:
            return CallRecord(self.sighting, self.arguments, in_graph=False)
        call = copy.copy(self.call)
        call.forbid_replay()
        call.ran_on_gradops = call.is_direct
        return self.successor(call)

    def report(self, problem: Problem, sample: Sample, is_cured: bool = False) -> "CallRecord":
        self.verdict.settle(problem, sample, is_cured)
        return self

    def end_node(self, grad: Tensor | None, is_last: bool) -> bool:
        """After each of its nodes has run. Returns whether the record is released."""
        if grad is not None:
            self.grad = grad
        self.nodes_to_run -= is_last
        if is_released := is_last and self.nodes_to_run == 0:
            self.release()
        return is_released

    def release(self) -> None:
        self.arguments, self.grad, self.producers = None, None, []
        if "call" in vars(self):
            self.call.release()
        if self.is_awake:
            self.evidence, self.companions = Evidence(), ()

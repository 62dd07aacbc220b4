"""Decides whether a call is at fault, from its values in the forward pass and its gradients in the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradops._audit.recording import PIECEWISE_LINEAR, Recording, Slopes, anywhere, is_finite
from gradops._audit.report import Problem, Report
from gradops._audit.verdict import Sample, Verdict

# Their overflow is so far out that a quotient is right to turn it into 0.
_EXPONENTIALS = ("exp", "expm1", "sinh", "cosh")
_QUOTIENTS = ("div", "reciprocal", "rsqrt", "pow")
# These move or add up all entries of their input, so they mask none. Indexing does if it keeps their number.
_SUMS = ("sum", "mean", "expand", "expand_as")
_MOVES = "getitem get view reshape flatten squeeze unsqueeze t transpose permute contiguous clone to float double half"


@dataclass
class Evidence:
    """What a call keeps for its backward pass, and lets go of after it."""

    producers: list["Suspect"] = field(default_factory=list)  # the calls that made its operands
    grad: Tensor | None = None  # of its result
    smooth_zeros: Tensor | None = None  # where that is 0 because a smooth op further on has a slope of 0
    bad_entries: Tensor | None = None  # of its result: those that it made NaN or infinite
    inherited: Tensor | None = None  # and those that are so because of its operands


@dataclass(eq=False)
class Suspect:
    """One call, while it is not known whether it spoils a gradient."""

    call: Recording
    verdict: Verdict
    upstream: "Suspect | None" = None  # the origin of a NaN or infinity among the inputs
    bad_value: tuple[Problem, Sample] | None = None  # if this call is such an origin
    evidence: Evidence = field(default_factory=Evidence)
    nodes_to_run: int = 0
    bad_edges: int = 0  # of the graph, on which a gradient that this call spoiled is still under way

    @classmethod
    def of(cls, call: Recording, site: tuple[str, int], reports: Sequence[Report]) -> "Suspect":
        return cls(call, Verdict(call.op, site, reports))

    def successor(self, call: Recording, site: tuple[str, int] | None = None) -> "Suspect":
        """For nodes that this call has found, but did not make."""
        return Suspect(call, Verdict(call.op, site or self.verdict.site, self.verdict.reports), self.upstream)

    def release(self) -> None:
        self.call.release()
        self.evidence = Evidence()

    def origin_of(self, output: Tensor, in_graph: bool, has_bad_leaf: bool) -> "Suspect | None":
        """Who made the entries of an output that are not finite. An infinity that the model asked for has no one."""
        call, bad = self.call, ~output.isfinite()
        made = bad & ~call.bad_inputs() if call.is_elementwise else bad & call.has_finite_inputs()
        if not made.any():
            if self.upstream or not in_graph:
                self.evidence.inherited = bad if in_graph else None
                return self.upstream
            if has_bad_leaf or call.has_nan_input():
                self._note_bad_input()
                return self
            made = output.isnan()
            if not made.any():
                return None
        problem = Problem.NAN_VALUE if output[made].isnan().any() else Problem.INFINITE_VALUE
        self.bad_value = problem, call.sample(made)
        if in_graph:  # it stands unless the backward pass shows that the model masks these entries
            self.evidence.bad_entries = made
            self.verdict.propose(*self.bad_value)
        return self

    def _note_bad_input(self) -> None:
        call = self.call
        self.bad_value = Problem.BAD_INPUT, call.sample()
        self.verdict.has_bad_weight = any(id(x) in call.wants_gradient and not is_finite(x) for x in call.operands)

    def receive(self, grad: Tensor) -> None:
        """Takes the gradient of the call's result."""
        evidence = self.evidence
        zeros, bad = evidence.smooth_zeros, evidence.bad_entries
        evidence.grad = grad if self.call.can_replay else None
        if zeros is not None and zeros.shape != grad.shape:
            zeros = None
        if zeros is not None and not self.call.is_elementwise and (~zeros & (grad == 0)).any():
            zeros = None  # beyond this call, they could not be told from those of a mask
        self._check_overflow(grad)
        if self.bad_value and bad is not None and bad.shape == grad.shape:
            zeros = None if zeros is None else zeros & ~bad  # a pole is not removable
            if grad[bad].any():
                self._convict(*self.bad_value)
            else:
                self.verdict.withdraw_proposal()
        evidence.smooth_zeros = zeros

    def _check_overflow(self, grad: Tensor) -> None:
        """An infinity gets a gradient of 0 from a later `log` or division too, but these are no masks."""
        call, origin, infinite = self.call, self.upstream, self.evidence.inherited
        if not origin or not origin.bad_value or origin.bad_value[0] is not Problem.INFINITE_VALUE:
            return
        if call.is_elementwise and call.op in _QUOTIENTS and origin.call.op not in _EXPONENTIALS:
            infinite = call.bad_inputs().expand(grad.shape)
        if infinite is not None and infinite.shape == grad.shape and (infinite & grad.isfinite() & (grad != 0)).any():
            origin._convict(*origin.bad_value)

    def check_finite(self, incoming: Sequence[Tensor], emitted: Sequence[Tensor]) -> "Suspect | None":
        """Takes the gradients into and out of one of the call's nodes. Returns who is to blame, if it spoiled them."""
        if all(map(is_finite, emitted)):
            return None
        call, grad = self.call, self.evidence.grad
        if grad is not None and call.is_elementwise:
            slopes = call.gradients(grad, Slopes.EXACT if call.ran_on_gradops else Slopes.STOCK) or []
            made = anywhere(~slope.isfinite() for slope in slopes) & grad.isfinite()
            if made.any():
                return self._judge_entries(made, grad, slopes)
        if not all(map(is_finite, incoming)):
            return None
        cure = None if call.is_elementwise else self._cure()
        is_cured = cure is not None and all(map(is_finite, cure))
        origin = None if call.has_finite_inputs() else self._origin_of_input(is_cured)
        if origin and origin.bad_value:
            return origin._convict(*origin.bad_value)
        return self._convict(_problem_of(emitted), call.sample(), is_cured)

    def _judge_entries(self, made: Tensor, grad: Tensor, slopes: list[Tensor]) -> "Suspect":
        own = made & ~self.call.bad_inputs()
        where = own if own.any() else made
        is_masked = not grad[where].any()
        where = where if is_masked else where & (grad != 0)
        cure = self._cure()
        is_cured = cure is not None and all(is_finite(slope.expand(where.shape)[where]) for slope in cure)
        origin = None if own.any() else self._origin_of_input(is_cured)
        if origin and origin.bad_value:
            problem, sample = origin.bad_value
            return origin._convict(
                Problem.ZERO_RULE if is_masked and is_cured else problem, sample, is_masked and is_cured
            )
        problem = _problem_of([slope.expand(where.shape)[where] for slope in slopes])
        if is_masked and is_cured:
            is_smooth_zero = self.evidence.smooth_zeros is not None and bool((self.evidence.smooth_zeros & where).any())
            problem = Problem.SINGULARITY if is_smooth_zero else Problem.ZERO_RULE
        return self._convict(problem, self.call.sample(where), is_cured)

    def _cure(self) -> list[Tensor] | None:
        call, grad = self.call, self.evidence.grad
        return None if grad is None or call.ran_on_gradops else call.gradients(grad, Slopes.PATCHED)

    def _origin_of_input(self, is_cured: bool) -> "Suspect | None":
        """Who answers for a bad gradient that comes of a bad input. None if this call does."""
        if self.upstream is None and self.bad_value is None and self.call.has_nan_input():
            self._note_bad_input()
        origin = self.upstream or self
        if is_cured and origin.bad_value and origin.bad_value[0] is Problem.BAD_INPUT:
            self.verdict.has_bad_weight = origin.verdict.has_bad_weight
            return None  # as with masked gaps in the data: the input is legitimate
        return origin

    def check_singularity(self, emitted: Sequence[Tensor]) -> None:
        """Follows the zeros that no mask explains back through the calls, to an infinite slope."""
        call, grad, smooth_zeros = self.call, self.evidence.grad, self.evidence.smooth_zeros
        if (
            smooth_zeros is not None
            and len(emitted) == len(self.evidence.producers) == 1
            and _masks_nothing(call, smooth_zeros, emitted[0])
        ):
            self.evidence.producers[0].evidence.smooth_zeros = emitted[0] == 0
        if grad is None or not call.is_elementwise:
            return
        if smooth_zeros is not None and self.call.ran_on_gradops and self.verdict.problem is None:
            slopes = call.gradients(torch.ones_like(grad), Slopes.EXACT) or []
            where = smooth_zeros & (grad == 0) & anywhere(slope.isinf() for slope in slopes)
            if where.any():
                self._convict(Problem.SINGULARITY, call.sample(where))
        is_product = call.op == "mul" and len(call.wants_gradient) == 2  # a mask would have no gradient
        is_smooth = call.op not in PIECEWISE_LINEAR or is_product
        if not self.evidence.producers or not (is_smooth or smooth_zeros is not None):
            return
        zeros = anywhere(slope == 0 for slope in emitted if slope.shape == grad.shape and not slope.all())
        zeros = zeros & anywhere(([grad != 0] if is_smooth else []) + ([] if smooth_zeros is None else [smooth_zeros]))
        if zeros.any():
            for producer in self.evidence.producers:
                producer.evidence.smooth_zeros = zeros

    def check_digits(self) -> None:
        """Compares torch's gradients with those of gradops. An entry is lost if under half of its digits agree."""
        call, grad = self.call, self.evidence.grad
        if self.verdict.problem or grad is None or not call.may_lose_digits:
            return
        info = torch.finfo(grad.dtype)
        truths = call.gradients(grad, Slopes.EXACT) or []
        stocks = call.gradients(grad, Slopes.STOCK) if truths else None
        for truth, stock in zip(truths, stocks or [], strict=False):
            noise = 16 * info.tiny * info.eps  # the rounding of a few subnormal steps
            counts = truth.isfinite() & (truth.abs() > noise)
            lost = counts & ((stock - truth).abs() > (info.eps**0.5 * truth.abs()).clamp(min=noise))
            if call.op == "det":  # a small cofactor is noise in both, but torch drops all of a singular matrix
                lost &= (stock == 0).all(-1, True).all(-2, True)
            share = int(lost.sum()) / max(int(counts.sum()), 1)
            reports = [report for report in self.verdict.reports if share > 0 and share >= report._min_share]
            if reports:
                self.verdict.reports, saturated = reports, lost & (stock == 0)
                problem, where = (Problem.SATURATED, saturated) if saturated.any() else (Problem.INACCURATE, lost)
                self._convict(problem, call.sample(where), is_cured=True)
                return

    def _convict(self, problem: Problem, sample: Sample, is_cured: bool = False) -> "Suspect":
        self.verdict.settle(problem, sample, is_cured)
        return self


def _problem_of(gradients: Sequence[Tensor]) -> Problem:
    return Problem.NAN_GRADIENT if any(x.isnan().any() for x in gradients) else Problem.INFINITE_GRADIENT


def _masks_nothing(call: Recording, result: Tensor, input: Tensor) -> bool:
    return call.op in _SUMS or (call.op in _MOVES.split() and result.numel() == input.numel())

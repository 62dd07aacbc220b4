"""Decides whether a call is at fault, from its values in the forward pass and its gradients in the backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradops._audit.recording import PIECEWISE_LINEAR, Recording, anywhere, is_finite
from gradops._audit.remedies import remedy
from gradops._audit.report import Finding, Problem, Report

_OF_GRADIENTS = (Problem.NAN_GRADIENT, Problem.INFINITE_GRADIENT, Problem.ZERO_RULE, Problem.SINGULARITY)
# Their overflow is so far out that a quotient is right to turn it into 0.
_EXPONENTIALS = ("exp", "expm1", "sinh", "cosh")
_QUOTIENTS = ("div", "reciprocal", "rsqrt", "pow")
# These move or add up all entries of their input, so they mask none. Indexing does if it keeps their number.
_SUMS = ("sum", "mean", "expand", "expand_as")
_MOVES = "getitem get view reshape flatten squeeze unsqueeze t transpose permute contiguous clone to float double half"


class Suspect:
    """One call. It counts towards at most one finding, however many backward passes run through it."""

    def __init__(self, call: Recording, site: tuple[str, int], reports: Sequence[Report]) -> None:
        self.call, self.site, self.reports = call, site, reports
        self.ran_on_gradops = call.is_direct
        self.upstream: Suspect | None = None  # the origin of a NaN or infinity among the inputs
        self.producers: list[Suspect] = []
        self.grad: Tensor | None = None
        self.flat: Tensor | None = None  # where the gradient is 0 because a smooth op further on has a slope of 0
        self.bad_value: tuple[Problem, tuple[float, ...]] | None = None
        self.bad_entries: Tensor | None = None
        self.inherited: Tensor | None = None  # the entries of the result that are not finite because of `upstream`
        self.has_bad_weight = False
        self.nodes_to_run = 0
        self.bad_edges = 0  # of the graph, on which a gradient that this call spoiled is still under way
        self._verdict: Problem | None = None
        self._reported: list[tuple[Report, Finding]] = []

    def release(self) -> None:
        self.call.release()
        self.producers, self.grad, self.flat, self.bad_entries, self.inherited = [], None, None, None, None

    def origin_of(self, output: Tensor, in_graph: bool, has_bad_leaf: bool) -> "Suspect | None":
        """Who made the entries of an output that are not finite. An infinity that the model asked for has no one."""
        call, bad = self.call, ~output.isfinite()
        made = bad & ~call.bad_inputs() if call.is_elementwise else bad & call.has_finite_inputs()
        if not made.any():
            if self.upstream or not in_graph:
                self.inherited = bad if in_graph else None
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
            self.bad_entries = made
            self._report(self._finding(*self.bad_value))
        return self

    def _note_bad_input(self) -> None:
        call = self.call
        self.bad_value = Problem.BAD_INPUT, call.sample()
        self.has_bad_weight = any(id(x) in call.wants_gradient and not is_finite(x) for x in call.operands)

    def receive(self, grad: Tensor) -> None:
        """Takes the gradient of the call's result."""
        self.grad = grad if self.call.can_replay else None
        if self.flat is not None and self.flat.shape != grad.shape:
            self.flat = None
        if self.flat is not None and not self.call.is_elementwise and (~self.flat & (grad == 0)).any():
            self.flat = None  # beyond this call, its zeros could not be told from those of the mask
        self._check_overflow(grad)
        if self.bad_value and self.bad_entries is not None and self.bad_entries.shape == grad.shape:
            self.flat = None if self.flat is None else self.flat & ~self.bad_entries  # a pole is not removable
            if grad[self.bad_entries].any():
                self._convict(*self.bad_value)
            elif self._verdict is None:
                self._report(None)

    def _check_overflow(self, grad: Tensor) -> None:
        """An infinity gets a gradient of 0 from a later `log` or division too, but these are no masks."""
        call, origin, felt = self.call, self.upstream, self.inherited
        if not origin or not origin.bad_value or origin.bad_value[0] is not Problem.INFINITE_VALUE:
            return
        if call.is_elementwise and call.op in _QUOTIENTS and origin.call.op not in _EXPONENTIALS:
            felt = call.bad_inputs().expand(grad.shape)
        if felt is not None and felt.shape == grad.shape and (felt & grad.isfinite() & (grad != 0)).any():
            origin._convict(*origin.bad_value)

    def check_finite(self, incoming: Sequence[Tensor], emitted: Sequence[Tensor]) -> "Suspect | None":
        """Takes the gradients into and out of one of the call's nodes. Returns who is to blame, if it spoiled them."""
        if all(map(is_finite, emitted)):
            return None
        call, grad = self.call, self.grad
        if grad is not None and call.is_elementwise:
            slopes = call.gradients(grad, by_gradops=self.ran_on_gradops) or []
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
            is_flat = self.flat is not None and bool((self.flat & where).any())
            problem = Problem.SINGULARITY if is_flat else Problem.ZERO_RULE
        return self._convict(problem, self.call.sample(where), is_cured)

    def _cure(self) -> list[Tensor] | None:
        return None if self.grad is None or self.ran_on_gradops else self.call.gradients(self.grad, by_gradops=True)

    def _origin_of_input(self, is_cured: bool) -> "Suspect | None":
        """Who answers for a bad gradient that comes of a bad input. None if this call does."""
        if self.upstream is None and self.bad_value is None and self.call.has_nan_input():
            self._note_bad_input()
        origin = self.upstream or self
        if is_cured and origin.bad_value and origin.bad_value[0] is Problem.BAD_INPUT:
            self.has_bad_weight = origin.has_bad_weight  # as with masked gaps in the data: the input is legitimate
            return None
        return origin

    def check_singularity(self, emitted: Sequence[Tensor]) -> None:
        """Follows the zeros that no mask explains back through the calls, to an infinite slope."""
        call, grad, flat = self.call, self.grad, self.flat
        if flat is not None and len(emitted) == len(self.producers) == 1 and _masks_nothing(call, flat, emitted[0]):
            self.producers[0].flat = emitted[0] == 0
        if grad is None or not call.is_elementwise:
            return
        if flat is not None and self.ran_on_gradops and self._verdict is None:
            slopes = call.gradients(torch.ones_like(grad), by_gradops=True) or []
            where = flat & (grad == 0) & anywhere(slope.isinf() for slope in slopes)
            if where.any():
                self._convict(Problem.SINGULARITY, call.sample(where))
        is_smooth = call.op not in PIECEWISE_LINEAR or (
            call.op == "mul" and len(call.wants_gradient) == 2
        )  # no mask has one
        if not self.producers or not (is_smooth or flat is not None):
            return
        zeros = anywhere(slope == 0 for slope in emitted if slope.shape == grad.shape and not slope.all())
        zeros = zeros & anywhere(([grad != 0] if is_smooth else []) + ([] if flat is None else [flat]))
        if zeros.any():
            for producer in self.producers:
                producer.flat = zeros

    def check_digits(self) -> None:
        """Compares torch's gradients with those of gradops. An entry is lost if under half of its digits agree."""
        call, grad = self.call, self.grad
        if self._verdict or self.ran_on_gradops or grad is None or not call.may_lose_digits:
            return
        info = torch.finfo(grad.dtype)
        truths = call.gradients(grad, by_gradops=True) or []
        stocks = call.gradients(grad, by_gradops=False) if truths else None
        for truth, stock in zip(truths, stocks or [], strict=False):
            noise = 16 * info.tiny * info.eps  # the rounding of a few subnormal steps
            counts = truth.isfinite() & (truth.abs() > noise)
            lost = counts & ((stock - truth).abs() > (info.eps**0.5 * truth.abs()).clamp(min=noise))
            if call.op == "det":  # a small cofactor is noise in both, but torch drops all of a singular matrix
                lost &= (stock == 0).all(-1, True).all(-2, True)
            share = int(lost.sum()) / max(int(counts.sum()), 1)
            reports = [report for report in self.reports if share > 0 and share >= report._min_share]
            if reports:
                self.reports, saturated = reports, lost & (stock == 0)
                problem, where = (Problem.SATURATED, saturated) if saturated.any() else (Problem.INACCURATE, lost)
                self._convict(problem, call.sample(where), is_cured=True)
                return

    def _finding(self, problem: Problem, sample: tuple[float, ...], is_cured: bool = False) -> Finding:
        return Finding(self.call.op, *self.site, problem.value, 1, sample, remedy(self.call.op, problem, is_cured))

    def _convict(self, problem: Problem, sample: tuple[float, ...], is_cured: bool = False) -> "Suspect":
        if self._verdict is None:
            self._verdict = problem
            self._report(self._finding(problem, sample, is_cured))
        return self

    def acquit_of_gradient(self) -> None:
        """Ops such as relu have dropped every bad gradient for which this call was blamed."""
        if self._verdict in _OF_GRADIENTS:
            self._verdict = None
            self._report(None)

    def _report(self, finding: Finding | None) -> None:
        """Replaces what the reports hold of this call."""
        before, self._reported = self._reported, []
        if finding:
            wanting = [report for report in self.reports if not (self.has_bad_weight and report._explains(finding))]
            self._reported = [(report, finding) for report in wanting]
        for change, entries in [(1, self._reported), (-1, before)]:
            for report, entry in entries:
                report._count(entry, change)


def _problem_of(gradients: Sequence[Tensor]) -> Problem:
    return Problem.NAN_GRADIENT if any(x.isnan().any() for x in gradients) else Problem.INFINITE_GRADIENT


def _masks_nothing(call: Recording, result: Tensor, input: Tensor) -> bool:
    return call.op in _SUMS or (call.op in _MOVES.split() and result.numel() == input.numel())

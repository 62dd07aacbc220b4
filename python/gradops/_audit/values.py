"""Finds the call that made a NaN or an infinity in the forward pass, and whether the model masks it."""

from collections.abc import Sequence

from torch import Tensor

from gradops._audit.call_record import CallRecord, Fault
from gradops._audit.recording import Slopes, is_finite, is_readable
from gradops._audit.report import Problem
from gradops._audit.traits import PIECEWISE_LINEAR, traits_of

# Where these overflow, the true value is so large that a quotient by it is correctly 0.
_EXPONENTIALS = ("exp", "expm1", "sinh", "cosh")
_QUOTIENTS = ("div", "reciprocal", "rsqrt", "pow")


def origin_of(record: CallRecord, output: Tensor, in_graph: bool, has_bad_leaf: bool) -> CallRecord | None:
    """The call that made the output's non-finite entries. None for an infinity that the model asked for."""
    call, bad = record.call, ~output.isfinite()
    made = bad & ~call.bad_inputs() if call.is_elementwise else bad & call.has_finite_inputs()
    if not made.any():
        if record.upstream or not in_graph:
            record.evidence.inherited = bad if in_graph else None
            return record.upstream
        if has_bad_leaf or call.has_nan_input():
            note_bad_input(record)
            return record
        made = output.isnan()
        if not made.any():
            return None
    problem = Problem.NAN_VALUE if output[made].isnan().any() else Problem.INFINITE_VALUE
    patched = call.value(Slopes.PATCHED) if call.can_replay and not call.is_direct else None
    is_cured = patched is not None and patched.shape == made.shape and is_finite(patched[made].to(output.dtype))
    record.bad_value = Fault(problem, call.sample(made), is_cured)
    if in_graph:  # the finding stands unless the backward pass shows that the model masks these entries
        record.evidence.bad_entries = made
        record.verdict.propose(*record.bad_value)
    return record


def note_bad_input(record: CallRecord) -> None:
    call = record.call
    record.bad_value = Fault(Problem.BAD_INPUT, call.sample())
    record.verdict.has_bad_weight = any(id(x) in call.wants_gradient and not is_finite(x) for x in call.operands)


def check_masking(record: CallRecord, grad: Tensor) -> None:
    """Reports the call's non-finite entries, unless `grad`, the gradient of its result, is 0 at all of them."""
    _check_overflow(record, grad)
    bad = record.evidence.bad_entries
    if record.bad_value and bad is not None and bad.shape == grad.shape:
        record.evidence.is_masked = not grad[bad].any()
        if record.evidence.is_masked:
            record.verdict.withdraw_proposal()
        else:
            record.report(*record.bad_value)


def _check_overflow(record: CallRecord, grad: Tensor) -> None:
    """A later `log` or division also gives an infinity a gradient of 0. That must not count as masking it."""
    call, origin, infinite = record.call, record.upstream, record.evidence.inherited
    if not origin or not origin.bad_value or origin.bad_value.problem is not Problem.INFINITE_VALUE:
        return
    if call.is_elementwise and call.op not in PIECEWISE_LINEAR and (call.bad_inputs() & (grad != 0)).any():
        origin.evidence.is_swallowed = True
    if call.is_elementwise and call.op in _QUOTIENTS and origin.call.op not in _EXPONENTIALS:
        infinite = call.bad_inputs().expand(grad.shape)
    if infinite is not None and infinite.shape == grad.shape and (infinite & grad.isfinite() & (grad != 0)).any():
        for culprit in [origin, *origin.companions]:
            if culprit.bad_value and culprit.bad_value.problem is Problem.INFINITE_VALUE:
                culprit.report(*culprit.bad_value)


def check_dropped(record: CallRecord, outputs: Sequence[Tensor]) -> None:
    """Reports a call whose input requires grad but whose output does not, as with much of torch.special."""
    if traits_of(record.call.func).needs_derivative and not any(y.requires_grad for y in outputs if is_readable(y)):
        record.report(Problem.DROPPED, record.call.sample())

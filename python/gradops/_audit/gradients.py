"""Finds the call that made a NaN or an infinity in the backward pass."""

from collections.abc import Sequence

from torch import Tensor

from gradops._audit.call_record import CallRecord
from gradops._audit.recording import Slopes, anywhere, is_finite
from gradops._audit.report import Problem
from gradops._audit.values import note_bad_input


def problem_of(gradients: Sequence[Tensor]) -> Problem:
    return Problem.NAN_GRADIENT if any(x.isnan().any() for x in gradients) else Problem.INFINITE_GRADIENT


def check_finite(record: CallRecord, incoming: Sequence[Tensor], emitted: Sequence[Tensor]) -> CallRecord | None:
    """Takes the gradients into and out of one node. If it made a non-finite one, returns the call to blame."""
    if all(map(is_finite, emitted)):
        return None
    call, grad = record.call, record.grad
    if grad is not None and call.is_elementwise:
        slopes = call.gradients(grad, Slopes.EXACT if call.ran_on_gradops else Slopes.STOCK) or []
        made = anywhere(~slope.isfinite() for slope in slopes) & grad.isfinite()
        if made.any():
            return _judge_entries(record, made, grad, slopes)
        zeros = record.evidence.smooth_zeros
        if call.ran_on_gradops and zeros is not None and is_finite(grad) and (zeros & (grad == 0)).any():
            return record.report(Problem.SINGULARITY, call.sample(zeros & (grad == 0)))  # it found no limit
    if not all(map(is_finite, incoming)):
        return None
    cure = None if call.is_elementwise else _patched_gradients(record)
    is_cured = cure is not None and all(map(is_finite, cure))
    origin = None if call.has_finite_inputs() else _origin_of_input(record, is_cured)
    if origin and origin.bad_value:
        if origin.evidence.is_masked and is_cured:
            return origin.report(Problem.ZERO_RULE, origin.bad_value.sample, is_cured)
        return origin.report(*origin.bad_value)
    return record.report(problem_of(emitted), call.sample(), is_cured)


def _judge_entries(record: CallRecord, made: Tensor, grad: Tensor, slopes: list[Tensor]) -> CallRecord:
    own = made & ~record.call.bad_inputs()
    where = own if own.any() else made
    is_masked = not grad[where].any()
    where = where if is_masked else where & (grad != 0)
    cure = _patched_gradients(record)
    is_cured = cure is not None and all(is_finite(slope.expand(where.shape)[where]) for slope in cure)
    origin = None if own.any() else _origin_of_input(record, is_cured)
    if origin and origin.bad_value:
        if is_masked and is_cured:
            return origin.report(Problem.ZERO_RULE, origin.bad_value.sample, is_cured)
        return origin.report(*origin.bad_value)
    problem = problem_of([slope.expand(where.shape)[where] for slope in slopes])
    if is_masked and is_cured:
        zeros = record.evidence.smooth_zeros
        has_vanished = record.evidence.is_swallowed or (zeros is not None and (zeros & where).any())
        problem = Problem.SINGULARITY if has_vanished else Problem.ZERO_RULE
    return record.report(problem, record.call.sample(where), is_cured)


def _patched_gradients(record: CallRecord) -> list[Tensor] | None:
    call, grad = record.call, record.grad
    return None if grad is None or call.ran_on_gradops else call.gradients(grad, Slopes.PATCHED)


def _origin_of_input(record: CallRecord, is_cured: bool) -> CallRecord | None:
    """The call to blame for a non-finite gradient caused by a non-finite input. None if it is this call."""
    if record.upstream is None and record.bad_value is None and record.call.has_nan_input():
        note_bad_input(record)
    origin = record.upstream or record
    if is_cured and origin.bad_value and origin.bad_value.problem is Problem.BAD_INPUT:
        record.verdict.has_bad_weight = origin.verdict.has_bad_weight
        return None  # as with masked gaps in the data: the input is legitimate
    return origin

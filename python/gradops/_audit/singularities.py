"""Finds the places where a convention decides the result: a slope of 0 meets an infinite slope, or a kink."""

from collections.abc import Sequence

from torch import Tensor

from gradops._audit.call_record import CallRecord, Fault
from gradops._audit.recording import MOVES, Recording, Slopes, anywhere
from gradops._audit.report import Problem
from gradops._audit.traits import PIECEWISE_LINEAR

_SUMS = ("sum", "mean", "expand", "expand_as")
_KINKED_AT_ZERO = ("abs", "hypot", "norm", "cdist")


def keep_own_zeros(record: CallRecord, grad: Tensor) -> None:
    """Keeps only those entries of `smooth_zeros` that this call should check for a singularity."""
    zeros, bad = record.evidence.smooth_zeros, record.evidence.bad_entries
    if zeros is not None and zeros.shape != grad.shape:
        zeros = None
    if zeros is not None and not record.call.is_elementwise and (~zeros & (grad == 0)).any():
        zeros = None  # upstream of this call they could not be told apart from a mask's zeros
    if zeros is not None and bad is not None and bad.shape == grad.shape:
        zeros = zeros & ~bad  # a non-finite value is a pole, not a removable singularity
    record.evidence.smooth_zeros = zeros


def follow_zeros(record: CallRecord, emitted: Sequence[Tensor]) -> None:
    """Passes zero gradients that no mask explains on to the producers."""
    call, evidence = record.call, record.evidence
    grad, smooth_zeros = record.grad, evidence.smooth_zeros
    has_one_producer = len(emitted) == len(record.producers) == 1
    if smooth_zeros is not None and has_one_producer and _masks_nothing(call, smooth_zeros, emitted[0]):
        record.producers[0].evidence.smooth_zeros = emitted[0] == 0
    if grad is None or not call.is_elementwise:
        return
    is_product = call.op == "mul" and len(call.wants_gradient) == 2  # a mask would have no gradient
    is_smooth = call.op not in PIECEWISE_LINEAR or is_product
    if not record.producers or not (is_smooth or smooth_zeros is not None):
        return
    zeros = anywhere(slope == 0 for slope in emitted if slope.shape == grad.shape and not slope.all())
    zeros = zeros & anywhere(([grad != 0] if is_smooth else []) + ([] if smooth_zeros is None else [smooth_zeros]))
    if zeros.any():
        for producer in record.producers:
            producer.evidence.smooth_zeros = zeros


def kink_of(record: CallRecord) -> Fault | None:
    """Finds cases like norm(x) ** 2 at 0: the gradient is right, but its derivative uses the kink's slope of 0."""
    call, zeros = record.call, record.evidence.smooth_zeros
    value = call.value(Slopes.STOCK) if zeros is not None and call.op in _KINKED_AT_ZERO else None
    if zeros is None or value is None or value.shape != zeros.shape or not (where := zeros & (value == 0)).any():
        return None
    return Fault(Problem.KINK, call.sample(where))


def _masks_nothing(call: Recording, result: Tensor, input: Tensor) -> bool:
    """Indexing masks nothing if it keeps the number of entries."""
    return call.op in _SUMS or (call.op in MOVES and result.numel() == input.numel())

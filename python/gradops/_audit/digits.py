"""Finds gradients that are finite but wrong: a slope has saturated, or has lost its digits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradops._audit.call_record import CallRecord
from gradops._audit.recording import MOVES, Slopes
from gradops._audit.remedies import for_rounded_value
from gradops._audit.report import Problem
from gradops._audit.traits import PIECEWISE_LINEAR, POLES

_CARRIERS = PIECEWISE_LINEAR | MOVES | {"square", "pow", "where", "gather"}
_SATURATING = ("sigmoid", "tanh", "expm1", "softmax")


def lost_entries(got: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Two masks: where under half of the digits agree, and where `truth` is large enough to compare at all."""
    info = torch.finfo(got.dtype)
    noise = 16 * info.tiny * info.eps  # the rounding of a few subnormal steps
    counts = truth.isfinite() & (truth.abs() > noise)
    return counts & ((got - truth).abs() > (info.eps**0.5 * truth.abs()).clamp(min=noise)), counts


def report_lost_digits(
    record: CallRecord, got: Tensor, lost: Tensor, counts: Tensor, where_sampled: bool = True
) -> bool:
    """Reports the lost entries to each audit whose `min_share` they reach. Returns whether there was one."""
    share = int(lost.sum()) / max(int(counts.sum()), 1)
    reports = [report for report in record.verdict.reports if share > 0 and share >= report._min_share]
    if reports:
        record.verdict.reports, saturated = reports, lost & (got == 0)
        problem, where = (Problem.SATURATED, saturated) if saturated.any() else (Problem.INACCURATE, lost)
        record.report(problem, record.call.sample(where if where_sampled else None), is_cured=True)
    return bool(reports)


def follow_pole(record: CallRecord, grad: Tensor, emitted: Sequence[Tensor]) -> None:
    """Sets `pole_level` on the calls that feed an op such as log.

    A gradient above that level means that the input of the op was within about sqrt(eps) of its pole.
    """
    level = record.evidence.pole_level if record.call.op in _CARRIERS else None
    if record.call.op in POLES and emitted and grad.numel() and emitted[0].numel():
        share = min(grad.numel() / emitted[0].numel(), 1)  # a mean has divided the gradient by this ratio
        own = float(grad.abs().max()) * share / torch.finfo(emitted[0].dtype).eps ** 0.5 / 4
        level = own if any(x.numel() and x.abs().max() > own for x in emitted) else level
    for producer in record.producers if level is not None else []:
        producer.evidence.pole_level = level


def near_pole(record: CallRecord, grad: Tensor) -> Tensor:
    level = record.evidence.pole_level
    return torch.zeros_like(grad, dtype=torch.bool) if level is None else grad.abs() > level


def check_digits(record: CallRecord) -> None:
    """Compares torch's gradients with those of gradops."""
    call, grad = record.call, record.grad
    if record.verdict.problem or grad is None or not call.may_lose_digits or record.evidence.is_in_formula:
        return
    truths = call.gradients(grad, Slopes.EXACT) or []
    stocks = call.gradients(grad, Slopes.STOCK) if truths else None
    for truth, stock in zip(truths, stocks or [], strict=False):
        lost, counts = lost_entries(stock, truth)
        lost &= stock.isfinite()  # gradients.py reports any other
        if call.op == "det":  # small cofactors are noise in both; flag only torch's all-zero singular case
            lost &= (stock == 0).all(-1, True).all(-2, True)
        if call.op in _SATURATING and (divides := lost & near_pole(record, grad)).any():
            lost &= ~divides | (stock == 0)  # the rounding of the slope cancels that of the divisor
            record.verdict.advise(for_rounded_value(call.op))  # an exact slope would do harm
        if report_lost_digits(record, stock, lost, counts):
            return

"""Checks a formula that patch() recognises, by comparing its gradient as written and in stable form."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradops import _compat
from gradops._audit.call_record import CallRecord
from gradops._audit.digits import lost_entries, near_pole, report_lost_digits
from gradops._audit.recording import is_finite, is_plain
from gradops._audit.remedies import for_formula
from gradops._audit.report import Problem
from gradops._extension import _C, ops
from gradops._patch.switch import PATCHES


class Formula:
    """`members` are the calls that made its intermediates."""

    def __init__(self, observed: _C.ObservedFormula, members: Sequence[CallRecord]) -> None:
        self.observed, self.members = observed, members
        observed.select()
        held = ops._formula_inputs()
        self.wanted = [x.requires_grad for x in held]
        self.inputs = [_compat.without_transforms(x).detach() for x in held]
        self.versions = self._versions() if all(map(is_plain, held)) else None

    def _versions(self) -> list[int]:
        return [_compat.version_of(x) for x in self.inputs]

    def judge(self, last: CallRecord, grad: Tensor) -> None:
        """`last` is the call that completed the formula, and `grad` the gradient of its result."""
        if last.evidence.is_in_formula or self._versions() != self.versions or not any(self.wanted):
            return
        grad = grad.where(grad.isfinite(), 1)  # a non-finite result makes its own incoming gradient non-finite
        swallowed = [record for record in [last, *self.members] if record.evidence.is_swallowed]
        leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(self.inputs, self.wanted, strict=True)]
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False), PATCHES.in_place_of_all(last.call.patch):
            self.observed.select()
            written, stable = ops._replay_formula(leaves)

            if swallowed:  # a gradient of 0 there does not mean that the model masks them
                grad = grad.where(written.isfinite(), 1)

            def gradients(y: Tensor, factor: float = 1) -> list[Tensor]:
                wanted = [x for x in leaves if x.requires_grad]
                found = torch.autograd.grad(y, wanted, (grad * factor).to(y), retain_graph=True, materialize_grads=True)
                return [x / factor for x in found]

            if not (written.requires_grad and stable.requires_grad):
                return
            got, truths, again = gradients(written), gradients(stable), gradients(stable, 0.75)
        if not all(map(is_finite, truths)) or not is_finite(stable.detach()[grad != 0]):
            return  # the stable form is not finite either
        advice = for_formula(self.observed.formula, self.observed.cure)
        is_broken = not all(map(is_finite, got)) or not is_finite(written.detach()[grad != 0])
        if any(member.bad_value for member in self.members):  # an overflow may also end in a wrong 0
            is_broken |= any(lost_entries(x, truth)[0].any() for x, truth in zip(got, truths, strict=True))
        for record in [last, *self.members]:
            record.evidence.is_in_formula = True
            if is_broken:
                record.verdict.advise(advice)
        for record in swallowed if not is_finite(written.detach()) else []:
            record.report(Problem.INFINITE_VALUE, record.call.sample(record.evidence.bad_entries))
        if not is_broken:
            _check_digits(last, grad, advice, zip(got, truths, again, strict=True))


def _check_digits(last: CallRecord, grad: Tensor, advice: str, gradients: Iterable[tuple[Tensor, ...]]) -> None:
    for got, truth, again in gradients:
        lost, counts = lost_entries(got, truth)
        lost &= ~lost_entries(truth + 64 * (again - truth), truth)[0]  # drop entries that are rounding noise in both
        if got.shape == grad.shape:
            lost &= ~near_pole(last, grad) | (got == 0)  # the rounding of the slope cancels that of the divisor
        if lost.any():
            before = last.verdict.advise(advice)
            if report_lost_digits(last, got, lost, counts, where_sampled=got.shape == grad.shape):
                return
            last.verdict.advise(before)

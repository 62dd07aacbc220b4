"""`verify`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradops import _compat
from gradops._audit.report import Finding, Problem, Report
from gradops._extension import _C
from gradops._patch import patch
from gradops._scopes.sites import call_site

_EMPTY = (
    "gradops.verify: no findings. At this point, the gradient agrees with differences of the loss and with the same "
    "code in float64. The gradients of Gamma and Dirichlet draws, and the slopes at kinks, were not checked."
)
_MEANT = "If that is meant, pass ignore={op!r}"
_ADVICE = {
    Problem.WRONG_BACKWARD: "its backward misses how its result changes, or an operand came through item() or NumPy",
    Problem.DETACHED: "the loss depends on a tensor that loses its history here. " + _MEANT,
    Problem.DELIBERATE: "the gradient is not that of the value. " + _MEANT,
    Problem.GUARDED: "the branch for this point lacks the slope of the one beside it. gradops knows no cure",
    Problem.KINKS_CANCEL: "the formula is smooth here, but its pieces are not. gradops knows no cure",
    Problem.INACCURATE: "gradops knows no cure but float64, which gives the expected gradient",
}
_AS_WRITTEN = (Problem.DETACHED, Problem.DELIBERATE)  # no other op can change these


def _leaves(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, Iterable):
        raise TypeError(
            f"gradops.verify: tensors must be tensors, as from model.parameters(), but got {type(tensors).__name__}"
        )
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for x in given:
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_meta:
            raise TypeError("gradops.verify: tensors must hold only dense tensors, as model.parameters() does")
        if not x.is_leaf:
            raise ValueError(
                "gradops.verify: one of the tensors was computed from others. Pass those, and compute it within loss()"
            )
    leaves = list({id(x): x for x in given if x.requires_grad and x.numel()}.values())
    if not leaves:
        raise ValueError("gradops.verify: none of the tensors requires grad")
    return leaves


def _is_ignored(finding: Finding, ignore: list[Any]) -> bool:
    names = [finding.op, finding.problem]
    for file, line in filter(None, [(finding.file, finding.line), finding.called_from]):
        parts = file.split(os.sep)
        names += [os.sep.join(parts[k:]) + end for k in range(len(parts)) for end in ("", f":{line}")]
    return finding.problem != Problem.UNDECIDED and any(getattr(x, "__name__", x) in names for x in ignore)


@_compat.never_compiled_alone
def verify(loss: Callable[[], Tensor], tensors: Tensor | Iterable[Tensor], *, ignore: Any = ()) -> Report:
    """Finds a gradient that is finite and wrong, and the line at fault.

    It compares the gradient with differences of the loss at nearby points, and with that of the same code in float64.
    It leaves parameters, buffers, `.grad` and the random state as they were.

    Args:
        loss: Takes no arguments, and returns a tensor with one entry. Each call computes it anew from the same data.
        tensors: Those in which the gradient is checked, such as `model.parameters()`.
        ignore: What to leave out of the report, or a list of such: the `op` or the `problem` of a finding, an
            `autograd.Function`, `"model.py"` or `"model.py:12"`.
    """
    from gradops._verify.trial import Trial  # its mode needs a private part of torch

    if not callable(loss):
        raise TypeError(
            f"gradops.verify: loss must be a function that computes the loss, but got {type(loss).__name__}"
        )
    ignore = [ignore] if isinstance(ignore, (str, type)) else list(ignore) if isinstance(ignore, Iterable) else [ignore]
    if not all(isinstance(x, (str, type)) for x in ignore):
        raise TypeError("gradops.verify: ignore takes names, lines and autograd.Function classes")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise NotImplementedError(
            "gradops.verify: it changes the types of the parameters for a while, which would unhook DDP and FSDP. "
            "Run it in a process with no process group"
        )
    leaves, site, report = _leaves(tensors), call_site(), Report(0, _EMPTY)

    def findings() -> list[Finding]:
        return [x for x in Trial(loss, leaves, site).findings() if not _is_ignored(x, ignore)]

    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
        found, is_cured = findings(), False
        if any(x.problem not in (*_AS_WRITTEN, Problem.UNDECIDED) for x in found) and not _C.settings_in_force():
            with patch():
                is_cured = all(x.problem in _AS_WRITTEN for x in findings())
    for x in found:
        advice = x.remedy or _ADVICE[Problem(x.problem)].format(op=x.op)
        if is_cured and x.problem not in _AS_WRITTEN:
            advice = "use gradops.patch(), under which this check passes"
        report._count(dataclasses.replace(x, remedy=advice), x.count)
    return report


verify.__module__ = "gradops"

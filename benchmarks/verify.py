"""Plant wrong gradients in other libraries' models, and count those that gradops.verify finds and places.

Also runs verify and the audit on the healthy models, and times both. Prints Markdown tables.
"""

import argparse
import contextlib
import inspect
import io
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from libraries import seed
from library_jobs import JOBS
from speed import best_seconds
from table import describe_machine
from torch import Tensor
from torch.overrides import TorchFunctionMode

import gradops

Fault = Callable[[Tensor, Tensor], Tensor]  # of a result, and of one more parameter, which is 0


class Slip(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return 0.9 * grad


def wrong_backward(y: Tensor, zero: Tensor) -> Any:
    return Slip.apply(y)  # type: ignore[no-untyped-call]


def stray_detach(y: Tensor, zero: Tensor) -> Tensor:
    return (y + y.detach()) / 2


def lost_digits(y: Tensor, zero: Tensor) -> Tensor:
    return y * 4194304.3 - y * 4194303.3


def guard(y: Tensor, zero: Tensor) -> Tensor:
    return y * torch.where(zero == 0, 1.0, torch.expm1(2 * zero) / torch.where(zero == 0, 1.0, 2 * zero))


def kinks(y: Tensor, zero: Tensor) -> Tensor:
    return y * (1 + zero.relu() - (-zero).relu())


# Each with a twin that has the right gradient.
FAULTS: dict[Fault, Fault] = dict.fromkeys([wrong_backward, stray_detach, lost_digits], lambda y, zero: y.clone())
FAULTS |= dict.fromkeys([guard, kinks], lambda y, zero: y * (1 + zero))


class Planted(TorchFunctionMode):
    """Passes the result of one call through the fault. It counts the calls that make a new differentiable tensor."""

    def __init__(self, fault: Fault | None, index: int, zero: Tensor) -> None:
        super().__init__()
        self.fault, self.index, self.zero, self.count = fault, index, zero, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if type(y) is not Tensor or y.grad_fn is None or y._is_view() or any(y is x for x in args):
            return y
        self.count += 1
        return self.fault(y, self.zero) if self.fault and self.count - 1 == self.index else y


def plant(loss: Callable[[], Tensor], weights: list[Tensor], fault: Fault, share: float) -> str | None:
    """What verify makes of a fault at that share of the calls. None if it moves no gradient by 1%."""
    zero = torch.zeros((), requires_grad=True)

    def planted(fault: Fault | None, index: int) -> Callable[[], Tensor]:
        def run() -> Tensor:
            with Planted(fault, index, zero):
                return loss()

        return run

    with Planted(None, 0, zero) as counting:
        loss()
    index, tensors, gradients = int(share * counting.count), [*weights, zero], []
    for version in (fault, FAULTS[fault]):
        seed(0)
        try:
            gradients.append(torch.autograd.grad(planted(version, index)(), tensors, materialize_grads=True))
        except (RuntimeError, ValueError):  # the model is loud by itself
            return None
    largest = max(x.norm() for x in gradients[1])  # a gradient that is only rounding does not count
    if not any((x - y).norm() > max(0.01 * y.norm(), 1e-5 * largest) for x, y in zip(*gradients, strict=True)):
        return None
    seed(0)
    findings = gradops.verify(planted(fault, index), tensors).findings
    source, first = inspect.getsourcelines(Slip if fault is wrong_backward else fault)
    if any(x.file == __file__ and first <= x.line < first + len(source) for x in findings):
        return "placed"
    return (
        "found"
        if any(x.problem not in ("could not decide", "gradient changed on purpose") for x in findings)
        else "missed"
    )


def look_at_healthy(loss: Callable[[], Tensor], weights: list[Tensor]) -> tuple[str, float, float]:
    """The findings of verify, and the times of it and of the audit, in plain steps."""

    def step() -> object:
        return torch.autograd.grad(loss(), weights, allow_unused=True)

    findings = gradops.verify(loss, weights).findings
    plain, audited, verified = best_seconds(
        [step, gradops.audit()(step), lambda: gradops.verify(loss, weights)], 0, "cpu", 3
    )
    return (
        "; ".join(sorted({f"{x.problem} in `{x.op}`" for x in findings})) or "none",
        verified / plain,
        audited / plain,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs that match this")
    parser.add_argument("--places", type=int, default=3, help="at which each kind of fault is planted in each model")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{describe_machine('cpu')}; float32. Times are in plain steps of forward plus backward.\n")
    print("| healthy model | findings | time of verify | time of the audit |\n| --- | --- | ---: | ---: |")
    outcomes, places, times = Counter[tuple[Fault, str | None]](), random.Random(0), []
    for job in (
        job for job in JOBS if re.search(options.pattern, job.name, re.IGNORECASE) and "compiled" not in job.name
    ):
        seed(0)
        weights, _, loss = job.set_up(torch.float32)
        if loss is None:
            continue
        with contextlib.redirect_stderr(io.StringIO()):  # verify shows its progress there
            findings, *own = look_at_healthy(loss, weights)
            for fault in FAULTS:
                outcomes.update((fault, plant(loss, weights, fault, places.random())) for _ in range(options.places))
        times.append(own)
        print(f"| {job.name} | {findings} | {own[0]:.0f} | {own[1]:.1f} |", flush=True)
    verified, audited = map(statistics.median, zip(*times, strict=True))
    print(f"| median | | {verified:.0f} | {audited:.1f} |\n")
    print("| fault | planted, and moves a gradient by 1% | found | at its line |\n| --- | ---: | ---: | ---: |")
    rows = {x.__name__.replace("_", " "): [outcomes[x, word] for word in ("missed", "found", "placed")] for x in FAULTS}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for name, (missed, found, placed) in rows.items():
        print(f"| {name} | {missed + found + placed} | {found + placed} | {placed} |")


if __name__ == "__main__":
    main()

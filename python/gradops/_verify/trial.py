"""The runs of one check. A healthy model takes five."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops._audit import audit
from gradops._audit.report import Finding, Problem
from gradops._ops.sampling import drawn_in_float64
from gradops._scopes.sites import Line
from gradops._verify import digits
from gradops._verify.differences import Differences
from gradops._verify.graph import Graph, Place, gradients_of
from gradops._verify.runs import WIDER, Run

# A move of this share of each entry leaves a difference nine digits in float64, and crosses few kinks. A second try
# takes a short move if the loss jumps, and a long one if rounding drowns it.
_USUAL, _SHORT, _LONG = 1e-7, 3e-9, 3e-5
# Of a typical tensor's flux. An error of 1% in that tensor's gradient then shows in 97% of all moves.
_LEAST_DEFECT = 3e-4
_PATIENCE = 2  # seconds


class Undecided(Exception):
    pass


class Comparison(NamedTuple):
    findings: list[Finding]
    truths: list[Tensor]  # the gradients in float64
    graph: Graph
    leaves: list[Any]  # the tensors' nodes in that
    has_same_draws: bool
    at_kinks: float = 0  # the excused defects per length of the move, if they are large
    retry: float | None = None  # the share to take, if the differences were of no use


def _agree(a: Finding, b: Finding) -> bool:
    errors = [(x.expected or 0) - (x.found or 0) for x in (a, b)]
    return (a.file, a.line, a.problem) == (b.file, b.line, b.problem) and math.isclose(*errors, rel_tol=0.1)


def _are_finite(*tensors: Tensor) -> bool:
    return all(x.isfinite().all() for x in tensors)


class Trial:
    def __init__(self, loss: Callable[[], Tensor], tensors: list[Tensor], site: Line) -> None:
        self.loss, self.tensors, self.site = loss, tensors, site
        self.start, self.runs, self.first = time.monotonic(), 0, Run()

    @contextlib.contextmanager
    def _repeatable(self, run: Run, purpose: str) -> Iterator[None]:
        self.runs += 1
        if time.monotonic() - self.start > _PATIENCE:
            print(f"gradops.verify: run {self.runs}, {purpose}", file=sys.stderr, flush=True)
        for x in self.tensors:
            run.state.keep(x)
        with run.state.restored(), torch.enable_grad(), drawn_in_float64():
            yield

    def _record(self, run: Run) -> Tensor:
        with run:
            value = self.loss()
        run.finish()
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            got = (
                f"a {value.dtype} tensor of the shape {list(value.shape)}"
                if isinstance(value, Tensor)
                else type(value).__name__
            )
            raise TypeError(f"gradops.verify: loss() must return a tensor with one float, but returned {got}")
        if value.grad_fn is None:
            raise ValueError(
                "gradops.verify: the result of loss() has no history. Compute it from the tensors within loss()"
            )
        return value

    @contextlib.contextmanager
    def _in_float64(self) -> Iterator[None]:
        given, listed, default = self.first.state.tensors.values(), set(self.tensors), torch.get_default_dtype()
        narrow = [(x, data, grad) for x, data, grad in given if x.dtype in WIDER or x in listed]
        try:
            torch.set_default_dtype(torch.float64)
            for x, data, _ in narrow:
                x.data = data.to(WIDER.get(data.dtype, data.dtype), copy=True)
                x.grad = None
            yield
        finally:
            torch.set_default_dtype(default)
            for x, data, grad in narrow:
                x.data = data
                x.grad = grad

    def findings(self) -> list[Finding]:
        with self._repeatable(self.first, "as it is"):
            first = self._record(self.first)
            Graph(self.first, first).backward(self.tensors)
        with self._repeatable(self.first, "as it is"):  # with no mode, torch and the patch take their usual paths
            gradients = gradients_of(value := self.loss(), self.tensors)
        if not _are_finite(value, *gradients):
            with self._repeatable(self.first, "under audit()"), audit() as report:
                gradients_of(self.loss(), self.tensors)
            return report.findings or [self._undecided("the loss or its gradient is not finite")]
        tolerance = min(1000 * self.first.epsilon, 0.02)
        if first.isfinite() and not math.isclose(first.item(), value.item(), rel_tol=tolerance, abs_tol=1e-12):
            losses = f"{first.item():.7g} and {value.item():.7g}"
            return [self._undecided(f"two runs gave the losses {losses}. Give each the same data and state")]
        try:
            with self._in_float64():
                wide = self._differences(gradients)
        except Undecided as reason:
            return [self._undecided(str(reason))]
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            return [self._undecided("the loss does not run in float64: " + str(error).partition("\n")[0])]

        found = wide.findings
        if not wide.has_same_draws:
            found.append(self._undecided("float64 drew other random numbers, so lost digits would not show"))
        elif (k := digits.least_accurate(gradients, wide.truths, self._sizes(), self.first.epsilon)) is not None:
            got, truth = gradients[k].flatten(), wide.truths[k].flatten()
            place = digits.place_of_loss(wide.graph, self.first, wide.leaves[k], digits.error_of(got, truth) or 1)
            worst = (got - truth).abs().argmax()
            found.append(self._finding(place, Problem.INACCURATE, float(got[worst].real), float(truth[worst].real)))
        if wide.retry:
            found.append(self._undecided("the loss jumps or is noisy at this point, so its differences show no slope"))
        return found

    def _sizes(self) -> list[float]:
        return [float(x.detach().abs().double().square().mean().sqrt()) or 1.0 for x in self.tensors]

    def _moves(self, gradients: list[Tensor], share: float) -> dict[Tensor, Tensor]:
        """Each tensor moves the loss by about as much, so that none hides another. No entry changes its sign."""
        sizes, generator = self._sizes(), torch.Generator().manual_seed(0)
        weights = [float(x.abs().double().norm()) * size for x, size in zip(gradients, sizes, strict=True)]
        usual, moves = statistics.median([x for x in weights if x > 1e-5 * max(weights)] or [1]), {}
        for x, size, weight in zip(self.tensors, sizes, weights, strict=True):
            noise = torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)
            scale = x.detach().abs().clamp_max(size).masked_fill(x.detach() == 0, size)
            move = noise * scale * share * min(max(usual / weight, 0.01), 30) if weight else noise * scale * share
            moves[x] = (x.detach() + move) - x.detach()
        return moves

    def _moved(self, moves: dict[Tensor, Tensor], sign: int) -> tuple[Run, float]:
        centres, run = [x.data for x in self.tensors], Run(self.first)
        try:
            for x, move in moves.items():
                x.data = x.data + sign * move
            with self._repeatable(run, "nearby in float64"):
                value = self._record(run).item()
        finally:
            for x, centre in zip(self.tensors, centres, strict=True):
                x.data = centre
        for result in run.results.values():  # so that its graph is freed
            result.edge = result.made_for = result.cut = None
        return run, value

    def _compare(self, gradients: list[Tensor], share: float) -> Comparison:
        moves = self._moves(gradients, share)
        (ahead, up), (behind, down), centre = self._moved(moves, 1), self._moved(moves, -1), Run(self.first)
        fluxes = [float((x * move).norm()) for x, move in zip(gradients, moves.values(), strict=True)]
        with self._repeatable(centre, "in float64"):
            graph = Graph(centre, value := self._record(centre))
            odd, even, rounding = (up - down) / 2, (up + down) / 2 - value.item(), 1000 * math.ulp(value.item())
            if not math.isfinite(even):
                raise Undecided("the loss is not finite right beside this point")
            if value.grad_fn not in graph.makers or (
                up == down == value.item() and not centre.read & set(self.tensors)
            ):
                raise Undecided("loss() does not compute its result from these tensors")
            is_curved = abs(even) < share**1.5 * max(abs(value.item()), 1)  # and no more, as at an optimum
            usual = statistics.median([x for x in fluxes if x > 1e-4 * max(fluxes)] or [abs(odd)])
            usual = max(usual, 30 * abs(even) * is_curved)
            differences = Differences(graph, ahead, behind, moves, _LEAST_DEFECT * usual)
            truths = graph.backward(self.tensors, differences.visit)
        if not _are_finite(*truths):
            raise Undecided("the point is singular, and the gradient of the ops as written is not finite")
        leaves = [torch.autograd.graph.get_gradient_edge(x).node for x in self.tensors]
        comparison = Comparison([], truths, graph, leaves, centre.has_same_draws)
        if not is_curved and abs(even) > max(30 * math.hypot(*fluxes) + rounding, abs(odd) / 100):
            return comparison._replace(retry=_SHORT)
        if differences.is_drowned:
            return comparison._replace(retry=_LONG)
        length = math.hypot(*(float(x.norm()) for x in moves.values()))
        for place, problem, x in differences.faults(truths, odd, even):
            comparison.findings.append(self._finding(place, problem, x.sent / length, x.got / length, len(x.nodes)))
        return comparison._replace(at_kinks=differences.at_kinks / length * (abs(differences.at_kinks) > usual / 10))

    def _differences(self, gradients: list[Tensor]) -> Comparison:
        first = self._confirmed(gradients, _USUAL)
        return self._confirmed(gradients, first.retry) if first.retry else first

    def _confirmed(self, gradients: list[Tensor], share: float) -> Comparison:
        """A true defect grows with the move, and so does that of a kink at the point. One from rounding does not."""
        first = self._compare(gradients, share)
        if first.retry or (not first.at_kinks and all(x.problem == Problem.DELIBERATE for x in first.findings)):
            return first
        second = self._compare(gradients, 2.7 * share)
        found = [x for x in first.findings if second.retry or any(_agree(x, y) for y in second.findings)]
        is_noisy = len(found) < len(first.findings) or not math.isclose(first.at_kinks, second.at_kinks, rel_tol=0.1)
        has_fault = any(x.problem != Problem.DELIBERATE for x in found)
        return first._replace(findings=found, retry=_LONG if is_noisy and not has_fault else None)

    def _finding(self, place: Place | None, problem: Problem, found: float, expected: float, count: int = 1) -> Finding:
        op, site, called_from = place or ("hook" if problem is Problem.DELIBERATE else "loss", self.site, None)
        return Finding(op, *site, problem.value, max(count, 1), (), "", called_from, found, expected)

    def _undecided(self, reason: str) -> Finding:
        return Finding("loss", *self.site, Problem.UNDECIDED.value, 1, (), reason)

"""Runs the checks on a device, and prints a Markdown table."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gradops._selftest.checks import CHECKS, Check, Function

# Of the largest error over the largest entry: several roundings in a half type, and a hundred in the others.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_OF_A_MEAN = 0.03  # of 2^17 draws, that is over six standard errors
_ROWS = 67
Runner = Callable[[Function, list[Tensor]], list[Tensor]]


def _operands(check: Check, dtype: torch.dtype, rows: int = _ROWS) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = [[rows if size < 0 else size for size in shape] for shape in check.shapes]
    return [torch.empty(shape).uniform_(0.2, 0.8, generator=generator).to(dtype) for shape in shapes]


def _differentiate(function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    """The value and the gradients. The incoming gradient is exact in every type."""
    leaves = [x.detach().requires_grad_() for x in operands]
    y = function(*leaves)
    grad = (torch.arange(y.numel(), device=y.device) % 7 + 1).view(y.shape).to(y.dtype) / 8
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


def _on_side_stream(function: Function, operands: list[Tensor]) -> list[Tensor]:
    """The operands arrive late, so a kernel on any other stream reads NaN."""
    late, stream = [torch.full_like(x, math.nan) for x in operands], torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.ones(2**23, device=late[0].device).cumsum(0).sort()
        results = _differentiate(function, [x.copy_(y) for x, y in zip(late, operands, strict=True)])
    stream.synchronize()
    return results


def _in_graph(function: Function, operands: list[Tensor]) -> list[Tensor]:
    """It is captured on other numbers than those of the replay."""
    static, graph = [torch.full_like(x, 0.5) for x in operands], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = _differentiate(function, static)
    for x, y in zip(static, operands, strict=True):
        x.copy_(y)
    graph.replay()
    return [y.clone() for y in results]


def _outcome(check: Check, dtype: torch.dtype, device: torch.device, run: Runner = _differentiate) -> tuple[str, bool]:
    """The text of a cell, and whether the check holds. The truth is stock torch on the CPU, in float64."""
    operands = _operands(check, dtype)
    truths = _differentiate(check.stock, [x.double() for x in operands])
    try:
        results = [y.cpu().double() for y in run(check.ours, [x.to(device) for x in operands])]
    except Exception as error:  # the table is for a bug report, so it goes on
        return f"**{type(error).__name__}: {' '.join(str(error).split())[:120].replace('|', '/')}**", False
    tiny = torch.finfo(dtype).tiny
    errors = [
        (y - truth).abs().max() / truth.abs().max().clamp(min=tiny) for y, truth in zip(results, truths, strict=True)
    ]
    worst = float(torch.stack(errors).max())
    holds = worst <= max(TOLERANCES[dtype], _OF_A_MEAN * check.is_random)
    return f"{worst:.0e}" if holds else f"**{worst:.0e}**", holds


def _speed_up(check: Check, device: torch.device) -> float:
    operands = [
        x.to(device).requires_grad_()
        for x in _operands(check, torch.float32, 2**16 if device.type == "cuda" else 2**10)
    ]
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    grad, best = torch.ones_like(check.stock(*operands)), [math.inf, math.inf]
    for k in [0, 1] * 10:
        wait()
        start = time.perf_counter()
        torch.autograd.grad([check.stock, check.ours][k](*operands), operands, grad)
        wait()
        best[k] = min(best[k], time.perf_counter() - start)
    return best[0] / best[1]


def _outcomes(check: Check, device: torch.device) -> Iterator[tuple[str, bool]]:
    yield from (_outcome(check, dtype, device) for dtype in TOLERANCES)
    if device.type == "cuda":
        in_float32 = partial(_outcome, check, torch.float32, device)
        yield in_float32(_on_side_stream)
        yield ("", True) if check.may_wait else in_float32(_in_graph)


def selftest(device: torch.device) -> bool:
    """Returns whether all checks hold."""
    torch.manual_seed(0)
    types = [str(dtype).removeprefix("torch.") for dtype in TOLERANCES]
    titles = ["check", *types, *["side stream", "CUDA graph"] * (device.type == "cuda"), "speed-up"]
    print("Relative errors of values and gradients, against torch on the CPU in float64. Those in bold are too large.")
    print("A speed-up is for forward plus backward in float32.\n")
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    failed = []
    for check in CHECKS:
        cells, verdicts = zip(*_outcomes(check, device), strict=True)
        speed_up = f"{_speed_up(check, device):.2f}x" if check.is_timed and all(verdicts) else ""
        print(f"| {' | '.join([check.name, *cells, speed_up])} |", flush=True)
        failed += [check.name] * (not all(verdicts))
    print(f"\nFAILED: {'; '.join(failed)}" if failed else f"\nAll {len(CHECKS)} checks hold on {device}.")
    return not failed

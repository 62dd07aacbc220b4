"""Train with other libraries, in stock torch and under gradops.patch(). Prints a Markdown table.

Exits with 1 if a job's results differ by more than rounding, or if the patch slows it down.
"""

import argparse
import contextlib
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from library_jobs import JOBS
from library_jobs.training import Job
from table import describe_machine
from torch import Tensor

import gradops

STEPS = 8
LEAST_SPEED_UP = 0.95
# A job may lose this much to rounding, and a few times what stock torch is seen to lose on it.
ROUNDING, TIMES_STOCK = 100 * torch.finfo(torch.float32).eps, 4
# Beyond this, the float64 run solves another problem, and the allowance would excuse anything.
MOST_STOCK_ERROR = 0.01


def seed(number: int) -> None:
    torch.manual_seed(number)
    np.random.seed(number)


class Run:
    """A job, trained for some steps. It is set up in stock torch, so that all its runs start alike.

    Gradients are comparable only at the same weights. So they are those of the first step, and those of one more step
    from the weights that the `leader` reached.
    """

    def __init__(self, job: Job, dtype: torch.dtype, scope: Callable[[], Any], leader: "Run | None" = None) -> None:
        seed(0)
        self.training, self.scope = job.set_up(dtype), scope
        losses, weights = [], []
        for number in range(1, STEPS + 1):
            losses.append(self.step(number))
            weights.append([x.detach().clone() for x in self.training.weights])
            if number == 1:
                self.gradients = self.last_gradients()
        self.losses = [torch.tensor(losses, dtype=torch.float64)]
        self.weights: list[list[Tensor]] = leader.weights if leader else weights  # after each step
        self.seconds_from_weights()
        self.gradients += self.last_gradients()

    def step(self, number: int) -> float:
        seed(number)
        with self.scope():
            return self.training.step()

    def last_gradients(self) -> list[Tensor]:
        return [x.grad.to(torch.float64, copy=True) for x in self.training.weights if x.grad is not None]

    def seconds_from_weights(self, step: int = -1) -> float:
        with torch.no_grad():
            for x, value in zip(self.training.weights, self.weights[step % STEPS], strict=True):
                x.copy_(value)
        seed(0)
        with self.scope():
            start = time.process_time()
            self.training.step()
            return time.process_time() - start


def distances(run: Run, reference: Run) -> Tensor:
    """The relative distance of the losses, and then of each gradient, so that a large one cannot hide a small one."""
    pairs = zip(run.losses + run.gradients, reference.losses + reference.gradients, strict=True)
    return torch.stack([(x - y).norm() / y.norm().clamp_min(sys.float_info.min) for x, y in pairs])


def cell(errors: Tensor) -> str:
    return f"{errors[0]:.0e}, {errors[1:].max():.0e}"


def speed_up(stock: Run, patched: Run, seconds: float) -> float:
    """The median of rounds in which each goes first once, so that noise hits both alike.

    The rounds start from different weights, since rounding alone can change how many steps an adaptive solver takes.
    """
    ratios: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(ratios) < STEPS or time.perf_counter() < deadline:
        times = [run.seconds_from_weights(len(ratios)) for run in (stock, patched, patched, stock)]
        ratios.append((times[0] + times[3]) / (times[1] + times[2]))
    return statistics.median(ratios)


def compare(job: Job, seconds: float) -> tuple[list[str], list[str]]:
    """The cells of a job's row, and its faults."""
    stock = Run(job, torch.float32, contextlib.nullcontext)
    patched = Run(job, torch.float32, gradops.patch, stock)
    apart = distances(patched, stock)
    if job.has_truth:
        truth = Run(job, torch.float64, contextlib.nullcontext, stock)
        stock_errors, errors = distances(stock, truth), distances(patched, truth)
        cells = [cell(stock_errors), cell(errors)]
    else:
        cells, stock_errors, errors = ["-", "-"], torch.zeros_like(apart), apart
    ratio = speed_up(stock, patched, seconds)
    checks = {
        "differs by more than rounding": not (errors <= ROUNDING + TIMES_STOCK * stock_errors).all(),  # or is NaN
        "is too far from float64 in stock torch to be judged": not (stock_errors <= MOST_STOCK_ERROR).all(),
        "is the same to the last bit, so the patch did not reach it": not apart.any(),
        f"runs at {ratio:.3f} of the stock speed": ratio < LEAST_SPEED_UP,
    }
    milliseconds = 1000 * min(stock.seconds_from_weights() for _ in range(3))
    return [cell(apart), *cells, f"{milliseconds:.0f}", f"{ratio:.2f}"], [
        text for text, is_so in checks.items() if is_so
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs that match this")
    parser.add_argument("--seconds", type=float, default=4, help="time spent on each speed-up")
    options = parser.parse_args()
    jobs = [job for job in JOBS if re.search(options.pattern, job.name, re.IGNORECASE)]
    if not jobs:
        parser.error(f"no job matches. The jobs are: {'; '.join(job.name for job in JOBS)}")
    torch.set_num_threads(1)
    print(f"{describe_machine('cpu')}; float32\n")
    print(f"Each pair is the relative distance of the losses of {STEPS} steps, and that of the worst gradient.\n")
    print("| job | patched from stock | stock from float64 | patched from float64 | stock step, ms | speed-up |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    faults, ratios = [], []
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for job in jobs:
            cells, found = compare(job, options.seconds)
            print(f"| {job.name} | {' | '.join(cells)} |", flush=True)
            faults += [f"{job.name}: {fault}" for fault in found]
            ratios.append(float(cells[-1]))
    print(f"| geometric mean | | | | | {statistics.geometric_mean(ratios):.2f} |")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()

"""Time the Bessel functions, quantiles and phases: with their gradient against torch, or else the value against SciPy.

Exits with 1 if a geometric mean is under --mean.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.special
import torch
from speed import Step, best_seconds, training_step
from table import describe_machine
from torch import Tensor

import gradops

Draw = Callable[[float, float], Tensor]


def with_gradient(draw: Draw) -> dict[str, list[Step]]:
    x, z = draw(-20, 20), torch.complex(draw(-1, 1), draw(-1, 1))
    operands = {"i0": x, "i1": x, "i0e": x, "i1e": x, "ndtri": draw(1e-6, 1 - 1e-6), "angle": z, "abs": z}
    return {
        f"{name}{', complex' * x.is_complex()}": [
            training_step(getattr(home, name), [x]) for home in (torch if x.is_complex() else torch.special, gradops)
        ]
        for name, x in operands.items()
    }


def value_alone(draw: Draw) -> dict[str, list[Step]]:
    x, size, a, b, p = draw(-20, 20), 10 ** draw(-1, 3), 10 ** draw(-1, 2), 10 ** draw(-1, 2), draw(0, 1)
    cases: list[tuple[str, Callable[..., object], list[Tensor | float]]] = [
        ("bessel_j0", scipy.special.j0, [x]),
        ("bessel_j1", scipy.special.j1, [x]),
        ("log_iv", lambda v, x: np.log(scipy.special.ive(v, x)) + x, [7.0, size]),
        ("gammaincinv", scipy.special.gammaincinv, [a, p]),
        ("betainc", scipy.special.betainc, [a, b, gradops.betaincinv(a, b, p)]),
        ("betaincinv", scipy.special.betaincinv, [a, b, p]),
    ]
    return {
        name: [
            partial(theirs, *(x.numpy() if isinstance(x, Tensor) else x for x in operands)),
            partial(getattr(gradops, name), *operands),
        ]
        for name, theirs, operands in cases
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=65536)
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each cell")
    parser.add_argument("--mean", type=float, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def draw(dtype: torch.dtype, low: float, high: float) -> Tensor:
        return torch.empty(options.size, dtype=dtype).uniform_(low, high)

    def times(steps: list[Step]) -> list[float]:
        return [seconds / options.size * 1e9 for seconds in best_seconds(steps, options.seconds, "cpu", least_runs=3)]

    print(f"{describe_machine('cpu')}, SciPy {scipy.__version__}; ns an element of {options.size}, one thread")
    means = []
    for title, peer, races in [("Forward + backward", "torch", with_gradient), ("Value", "SciPy", value_alone)]:
        print(f"\n| {title} | float32: {peer} | gradops | speed-up | float64: {peer} | gradops | speed-up |")
        print("| --- |" + " ---: |" * 6)
        columns = [
            {name: times(steps) for name, steps in races(partial(draw, dtype)).items()}
            for dtype in (torch.float32, torch.float64)
        ]
        for name in columns[0]:
            cells = [f"{theirs:.4g} | {ours:.3g} | {theirs / ours:.1f}" for theirs, ours in (c[name] for c in columns)]
            print(f"| {name} | {' | '.join(cells)} |")
        means += [statistics.geometric_mean(theirs / ours for theirs, ours in c.values()) for c in columns]
        print(f"| Geometric mean | | | **{means[-2]:.1f}** | | | **{means[-1]:.1f}** |")
    return int(min(means) < options.mean)


if __name__ == "__main__":
    sys.exit(main())

"""Compare the functions of 3 x 3 matrices with roma's, geoopt's and the usual recipes: errors, and then speed."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mpmath as mp
import roma
import torch
from geoopt import linalg as geoopt
from speed import best_seconds, training_step
from table import describe_machine, linalg_table
from table import spectral_truth as truth
from torch import Tensor

from gradops import linalg

Function = Callable[[Tensor], Tensor]
GAPS = [0, 1e-4, 0.5]
# The truth, and then the contenders.
FUNCTIONS: dict[str, tuple[Any, dict[str, Function]]] = {
    "rotation": (
        partial(truth.exact_polar, is_rotation=True),
        {"gradops": linalg.nearest_rotation, "roma": roma.special_procrustes, "svd": linalg_table.stock_rotation},
    ),
    "root": (truth.of_eigenvalues(mp.sqrt), {"gradops": linalg.sym_sqrtm, "geoopt": geoopt.sym_sqrtm}),
    "logarithm": (truth.of_eigenvalues(mp.log), {"gradops": linalg.sym_logm, "geoopt": geoopt.sym_logm}),
    "exponential": (truth.of_eigenvalues(mp.exp), {"gradops": linalg.sym_expm, "geoopt": geoopt.sym_expm}),
}


def problem(name: str, gap: float) -> tuple[Tensor, Tensor]:
    """A matrix whose values lie `gap` apart, and a direction."""
    a, direction = truth.with_eigenvalues([1, 1 + gap, 1 + 2 * gap]), torch.randn(3, 3)
    if name != "rotation":
        return a.float(), linalg_table.symmetric(direction)
    turn = truth.orthogonal(3, 3)
    return (turn * turn.det() @ a).float(), direction


def errors(function: Function, a: Tensor, direction: Tensor, truths: list[Tensor]) -> list[float]:
    """Of the first two derivatives along the direction, by reverse mode, in epsilons of their largest entry."""
    t = torch.zeros((), requires_grad=True)
    entries, found = list(function((a + t * direction)[None]).flatten()), []
    for exact in truths[1:]:
        entries = [torch.autograd.grad(y, t, create_graph=True)[0] for y in entries]
        error = (torch.stack(entries) - exact.flatten()).abs().max() / exact.abs().max() / torch.finfo().eps
        found.append(error.nan_to_num(math.inf, math.inf).item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20, help="matrices for each gap")
    parser.add_argument("--batch", type=int, default=4096, help="matrices that are timed together")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{describe_machine('cpu')}, roma {roma.__version__}; float32, a batch of {options.batch}\n")
    print("| function | by |" + "".join(f" gap {gap} |" for gap in GAPS) + " time |")
    print("| --- | --- |" + " ---: |" * (len(GAPS) + 1))
    for name, (exact, contenders) in FUNCTIONS.items():
        cells: dict[str, str] = dict.fromkeys(contenders, "")
        for gap in GAPS:
            problems = [problem(name, gap) for _ in range(options.samples)]
            cases = [(*pair, list(truth.true_derivatives(exact, *pair, 2))) for pair in problems]
            for by, function in contenders.items():
                worst = map(max, zip(*(errors(function, *case) for case in cases), strict=True))
                cells[by] += (
                    " "
                    + ", ".join("NaN" if math.isinf(x) else f"{x:.0f}" if x < 1e3 else f"{x:.0e}" for x in worst)
                    + " |"
                )
        batch = torch.stack([problem(name, GAPS[-1])[0] for _ in range(options.batch)])
        times = best_seconds([training_step(function, [batch]) for function in contenders.values()], 0.3, "cpu")
        for by, seconds in zip(contenders, times, strict=True):
            print(f"| {name} | {by} |{cells[by]} {seconds / times[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()

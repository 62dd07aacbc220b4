"""Time forward + backward of the reductions against torch. Prints a table of speed-ups.

torch has no angle_between, so that races the usual acos of cosine_similarity.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from speed import best_seconds, training_step
from table import describe_machine, reduction_table
from torch import Tensor

SHAPES = [((2**20, 3), 1), ((2**16, 32), 1), ((4096, 768), 1), ((2, 2**21), 1), ((32, 64, 1024), 1), ((4096, 768), 0)]


def usual_angle(u: Tensor, v: Tensor, dim: int) -> Tensor:
    return torch.cosine_similarity(u, v, dim).acos()


USUAL: dict[str, Callable[..., Tensor]] = {"angle_between": usual_angle, "logcumsumexp": torch.logcumsumexp}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a quick run")
    parser.add_argument("--grow", type=int, default=1, help="multiplies the largest size, to exceed a cache")
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each cell")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    grown = [([size * options.grow if size == max(shape) else size for size in shape], dim) for shape, dim in SHAPES]
    shapes = [([max(size // options.shrink, min(size, 3)) for size in shape], dim) for shape, dim in grown]

    print(f"{describe_machine(options.device)}; {options.dtype}\n")
    print("| op |" + "".join(f" {' x '.join(map(str, shape))}, dim {dim} |" for shape, dim in shapes))
    print("| --- |" + " ---: |" * len(shapes))
    ratios = []
    for name in reduction_table.NAMES:
        for shape, dim in shapes:
            case = reduction_table.Case(name, {"dim": dim})
            stock = partial(USUAL[name], dim=dim) if name in USUAL else case.in_torch
            operands = case.random(shape, getattr(torch, options.dtype), options.device)
            steps = [training_step(function, operands) for function in (stock, case)]
            theirs, ours = best_seconds(steps, options.seconds, options.device)
            ratios.append(theirs / ours)
        print(f"| {name} |" + "".join(f" {ratio:.1f} |" for ratio in ratios[-len(shapes) :]), flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x eager torch. Least: {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()

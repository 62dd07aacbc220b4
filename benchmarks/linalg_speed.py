"""Time forward + backward of gradops.linalg against torch.linalg, on one thread. Prints a table of speed-ups."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import torch
from speed import best_seconds, training_step
from table import describe_machine, linalg_table

NAMES = ["inv", "solve", "cholesky", "det", "slogdet"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=16384, help="1 means no batch dimension")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 3, 4, 6, 8, 16])
    parser.add_argument("--ops", nargs="+", default=NAMES, choices=[case.name for case in linalg_table.CASES])
    parser.add_argument("--columns", type=int, help="the right-hand sides of solve; the default is a vector")
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each cell")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batch = (options.batch,) if options.batch != 1 else ()

    print(f"{describe_machine(options.device)}; {options.dtype}, a batch of {options.batch}\n")
    print("| op |" + "".join(f" {n} x {n} |" for n in options.sizes) + "\n| --- |" + " ---: |" * len(options.sizes))
    ratios = []
    for name in options.ops:
        case = next(case for case in linalg_table.CASES if case.name == name)
        if name in ("svd", "polar"):
            case = replace(case, shapes="nn", stock=torch.linalg.svd if name == "svd" else case.stock)
        for n in options.sizes:
            operands = case.operands(n, batch, getattr(torch, options.dtype), options.device)
            if name == "solve" and options.columns:
                operands[1] = operands[1].new_empty(*batch, n, options.columns).normal_()
            steps = map(partial(training_step, operands=operands), (case.in_torch, case))
            theirs, ours = best_seconds(list(steps), options.seconds, options.device)
            ratios.append(theirs / ours)
        print(f"| {name} |" + "".join(f" {ratio:.2f} |" for ratio in ratios[-len(options.sizes) :]), flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x torch.linalg. Least: {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()

"""Time a chain of all 14 in-place ops on a tensor that needs no gradient, and measure its peak tensor memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from speed import best_seconds, peak_bytes
from table import describe_machine
from torch import Tensor

import gradops

# It maps positive numbers to positive numbers of a moderate size, so it can run on its own result.
BINARY = ["add", "mul", "sub", "div", "pow", "atan2"]
CHAIN = ["add", "mul", "square", "reciprocal", "neg", "sub", "abs", "div", "sqrt", "pow", "exp", "log", "atan", "atan2"]
WAYS: dict[str, Callable[[str], Callable[..., Tensor]]] = {
    "torch, in place": lambda name: getattr(Tensor, f"{name}_"),
    "gradops, in place": lambda name: getattr(gradops.inplace, f"{name}_"),
    "gradops, out of place": lambda name: getattr(gradops, name),
}


def run_chain(ops: list[Callable[..., Tensor]], x: Tensor, y: Tensor) -> None:
    for name, op in zip(CHAIN, ops, strict=True):
        x = op(x, y) if name in BINARY else op(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2**12, 2**16, 2**20, 2**24])
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each size")
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{describe_machine('cpu')}; float32. Each cell has the time, and the peak of new memory in tensors.\n")
    print("| elements |" + "".join(f" {way} |" for way in WAYS) + "\n| ---: |" + " ---: |" * len(WAYS))
    for size in options.sizes:
        x, y = torch.rand(2, size) + 0.5
        steps = [partial(run_chain, [find(name) for name in CHAIN], x, y) for find in WAYS.values()]
        times, peaks = best_seconds(steps, options.seconds, "cpu"), [peak_bytes(step) / x.nbytes for step in steps]
        print(f"| {size} |" + "".join(f" {t * 1e6:.0f} us, {n:.0f} |" for t, n in zip(times, peaks, strict=True)))


if __name__ == "__main__":
    main()

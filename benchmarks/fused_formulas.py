"""Race gradops.fuse, torch.compile and JAX's jit against eager torch, on formulas that people write by hand."""

import argparse
import math
import os
import statistics
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from speed import Step, best_seconds
from table import describe_machine
from torch import Tensor

import gradops

Formula = Callable[..., Any]  # its first argument has the functions: torch's, or JAX's


def gabor(f: Any, x: Any, width: Any) -> Any:
    return f.exp(-((width * x) ** 2)) * f.cos(10 * x)


def gru_cell(f: Any, reset: Any, update: Any, new: Any, hidden: Any) -> Any:
    keep = f.sigmoid(update)
    return (1 - keep) * f.tanh(new + f.sigmoid(reset) * hidden) + keep * hidden


def morse(f: Any, r: Any, depth: Any) -> Any:
    decay = f.exp(1.7 * (0.9 - r))
    return f.where(r < 1.1, depth * decay * (decay - 2) * (f.cos(r * (math.pi / 1.1)) + 1) / 2, 0)


def student_likelihood(f: Any, x: Any, mean: Any, scale: Any) -> Any:
    return (-2.5 * f.log1p(((x - mean) / scale) ** 2 / 4) - f.log(scale)).sum(-1)


def haversine(f: Any, north: Any, east: Any, other: Any) -> Any:
    share = f.sin((north - other) / 2) ** 2 + f.cos(north) * f.cos(other) * f.sin(east / 2) ** 2
    return 12742 * f.arcsin(f.sqrt(share))


def huber_quantile(f: Any, guess: Any, target: Any, level: Any) -> Any:
    gap = target - guess
    return (f.where(abs(gap) < 0.3, 0.5 * gap**2, 0.3 * (abs(gap) - 0.15)) * f.where(gap < 0, 1 - level, level)).mean()


def gating_current(f: Any, voltage: Any, gate: Any) -> Any:
    opening, closing = 0.07 * f.exp(-voltage / 20), 1 / (1 + f.exp(3 - voltage / 10))
    return gate + 0.01 * (opening * (1 - gate) - closing * gate), 36 * gate**4 * (voltage + 12)


# A letter for each operand: x has the whole shape, and r is a row.
FORMULAS: dict[Formula, str] = {gabor: "xr", gru_cell: "xxxx", morse: "xr", student_likelihood: "xrr"}
FORMULAS |= {haversine: "xxr", huber_quantile: "xxr", gating_current: "xx"}


def as_tuple(y: Any) -> tuple[Any, ...]:
    return y if isinstance(y, tuple) else (y,)


def torch_step(function: Formula, operands: list[Tensor], order: int) -> Step:
    grads, directions = ([torch.rand_like(y) for y in ys] for ys in (as_tuple(function(*operands)), operands))

    def step() -> object:
        first = torch.autograd.grad(as_tuple(function(*operands)), operands, grads, create_graph=order > 1)
        return first if order == 1 else torch.autograd.grad(first, operands, directions)

    return step


def jax_step(formula: Formula, operands: list[Tensor], order: int) -> Step:
    import jax  # only this contender needs it

    functions = SimpleNamespace(**vars(jax.numpy), sigmoid=jax.nn.sigmoid)
    arrays = [jax.dlpack.from_dlpack(x.detach()) for x in operands]

    def first(grads: Any, *given: Any) -> Any:
        values, pull_back = jax.vjp(lambda *x: as_tuple(formula(functions, *x)), *given)
        return values, pull_back(grads)

    def second(grads: Any, *given: Any) -> Any:
        slopes, pull_back, values = jax.vjp(lambda *x: first(grads, *x)[::-1], *given, has_aux=True)
        return values, slopes, pull_back(given)

    compiled, grads = jax.jit(first if order == 1 else second), as_tuple(formula(functions, *arrays))
    return lambda: jax.block_until_ready(compiled(grads, *arrays))


def race(formula: Formula, options: argparse.Namespace, peers: list[str]) -> list[float]:
    def function(*operands: Tensor) -> Any:
        return formula(torch, *operands)

    width = min(96, options.size // 4)
    shapes = [(width,) if letter == "r" else (options.size // width, width) for letter in FORMULAS[formula]]
    dtype = getattr(torch, options.dtype)
    operands = [(0.8 * torch.rand(shape) + 0.2).to(options.device, dtype).requires_grad_() for shape in shapes]
    torch.compiler.reset()
    functions: list[Formula] = [function, gradops.fuse(function)]
    functions += [torch.compile(function, dynamic=False)] * ("compile" in peers)
    steps = [torch_step(f, operands, options.order) for f in functions]
    steps += [jax_step(formula, operands, options.order)] if "jax" in peers else []
    eager, *others = best_seconds(steps, options.seconds, options.device)
    return [eager / other for other in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=98304)
    parser.add_argument("--order", type=int, default=1, choices=[1, 2])
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peers", nargs="+", default=[], choices=["compile", "jax"])
    parser.add_argument("--summary", action="store_true", help="print only the range and the mean, for many settings")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each formula")
    options = parser.parse_args()
    if options.order > 1 and "compile" in options.peers:
        parser.error("torch.compile has no second derivatives")
    os.environ["JAX_ENABLE_X64"] = str(options.dtype == "float64")
    if "jax" in options.peers:  # it has no setting for its threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    peers = [name for name in ["compile", "jax"] if name in options.peers]

    def table_for(**changes: Any) -> list[list[float]]:
        changed = argparse.Namespace(**vars(options) | changes)
        torch.set_num_threads(changed.threads)
        return [race(formula, changed, peers) for formula in FORMULAS]

    print(f"{describe_machine(options.device)}; speed-ups over eager torch.\n")
    if options.summary:
        print("| setting | least | geometric mean | most |\n| --- | ---: | ---: | ---: |")
        settings: list[dict[str, Any]] = [{}, {"size": 64}, {"size": 4096}, {"size": 1 << 22}, {"order": 2}]
        settings += [{"dtype": name} for name in ["float64", "bfloat16", "float16"]] + [{"size": 1 << 20, "threads": 2}]
        for changes in settings:
            ratios = [row[0] for row in table_for(**changes)]
            name = ", ".join(f"{key} {value}" for key, value in changes.items()) or "the defaults"
            print(f"| {name} | {min(ratios):.2f} | {statistics.geometric_mean(ratios):.2f} | {max(ratios):.2f} |")
        return
    rows = dict(zip([formula.__name__.replace("_", " ") for formula in FORMULAS], table_for(), strict=True))
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    names = ["fuse", *[{"compile": "torch.compile", "jax": "JAX"}[name] for name in peers]]
    print(f"| formula | {' | '.join(names)} |\n| --- |" + " ---: |" * len(names))
    for name, row in rows.items():
        print(f"| {name} |" + "".join(f" {ratio:.2f} |" for ratio in row))


if __name__ == "__main__":
    main()

"""Time training steps that are written in stock torch, with and without gradops.patch(). Prints a Markdown table.

Each step runs eagerly, and under torch.compile unless it differentiates twice.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from speed import best_seconds
from table import describe_machine
from torch import Tensor

import gradops

Loss = Callable[..., Tensor]


def gated_layer(x: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    value, gate = (F.normalize(x, dim=-1) * gain @ weight).chunk(2, -1)
    return (value * F.gelu(gate, approximate="tanh")).square().mean()


def mixture_density(raw: Tensor, points: Tensor) -> Tensor:
    logits, means, spreads = raw.unbind()
    scales = F.softplus(spreads) + 0.01
    return -(logits.log_softmax(-1) - ((points - means) / scales) ** 2 / 2 - scales.log()).logsumexp(-1).mean()


def beta_regression(raw: Tensor, shares: Tensor) -> Tensor:
    a, b = raw.exp().unbind()
    normaliser = a.lgamma() + b.lgamma() - (a + b).lgamma()
    return (normaliser - (a - 1) * F.logsigmoid(shares) - (b - 1) * F.logsigmoid(-shares)).mean()


def spherical_flow(x: Tensor, shift: Tensor) -> Tensor:
    radius = x.norm(dim=-1, keepdim=True)
    return torch.sum(torch.atan2(x + shift, radius).sin() * radius.tanh() - radius.log1p())


def rigid_elements(deformations: Tensor) -> Tensor:
    a = deformations / 8 + torch.eye(3, device=deformations.device)
    return torch.mean(torch.linalg.inv(a).square().sum((1, 2)) + (torch.linalg.det(a) - 1) ** 2)


def gradient_penalty(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    score = F.mish(F.mish(x @ first / 6) @ second / 6).sum()
    return torch.mean((torch.autograd.grad(score, x, create_graph=True)[0].norm(dim=-1) - 1).square())


def heat_equation(points: Tensor, first: Tensor, second: Tensor) -> Tensor:
    temperature = torch.tanh(torch.tanh(points @ first) @ second / 6).sum()
    in_time, in_space = torch.autograd.grad(temperature, points, create_graph=True)[0].unbind(-1)
    return (in_time - torch.autograd.grad(in_space.sum(), points, create_graph=True)[0][:, 1]).square().mean()


def alone(op: Callable[..., Tensor]) -> Loss:
    return lambda x, *rest: (
        (op(x + 3 * torch.eye(3, device=x.device) if x.dim() == 3 else x, *rest) * 0.3).square().sum()
    )


STEPS: dict[str, tuple[Loss, list[tuple[int, ...]]]] = {
    "a gated layer": (gated_layer, [(4096, 48), (48, 192), (48,)]),
    "a mixture density": (mixture_density, [(3, 16384, 16), (16384, 1)]),
    "beta regression": (beta_regression, [(2, 200000), (200000,)]),
    "a flow on spheres": (spherical_flow, [(8192, 32), (32,)]),
    "elastic elements": (rigid_elements, [(32768, 3, 3)]),
    "a gradient penalty": (gradient_penalty, [(8192, 32), (32, 32), (32, 32)]),
    "a physics-informed network": (heat_equation, [(8192, 2), (2, 32), (32, 32)]),
}
ROW_OPS: dict[str, Loss] = {"norm": torch.norm, "normalize": F.normalize, "logsumexp": torch.logsumexp}
ROW_AND_MATRIX_OPS: dict[str, tuple[Loss, list[tuple[int, ...]]]] = {
    **{
        f"{name}, rows of {width}": (alone(partial(op, dim=-1)), [(2**20 // width, width)])
        for name, op in ROW_OPS.items()
        for width in (3, 768)
    },
    **{f"{name}, 3 x 3": (alone(getattr(torch.linalg, name)), [(2**15, 3, 3)]) for name in ("inv", "det")},
}


def step(loss: Loss, operands: list[Tensor], scope: Callable[[], Any]) -> None:
    with scope():
        torch.autograd.grad(loss(*operands), operands)


def race(loss: Loss, operands: list[Tensor], seconds: float) -> tuple[float, float]:
    """The speed-up of the patched step, and how many times as long its first call takes."""
    steps, first_calls = [partial(step, loss, operands, x) for x in (contextlib.nullcontext, gradops.patch)], []
    for each in steps:
        start = time.perf_counter()
        each()
        first_calls.append(time.perf_counter() - start)
    stock, patched = best_seconds(steps, seconds, operands[0].device.type)
    return stock / patched, first_calls[1] / first_calls[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="time single row and matrix ops instead")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--grow", type=int, default=1, help="multiplies the batches, which are the sizes over 1,000")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each cell")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{describe_machine(options.device)}; float32\n")
    print("| step | eager | compiled | time to compile |\n| --- | ---: | ---: | ---: |")
    rows = []
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        if not options.eager:  # the first compilation also imports Inductor and precompiles its header
            ones = torch.ones(64, device=options.device, requires_grad=True)
            step(torch.compile(lambda x: x.cos().sum()), [ones], contextlib.nullcontext)
        for name, (loss, shapes) in (ROW_AND_MATRIX_OPS if options.rows else STEPS).items():
            grown = [[size * options.grow if size > 1000 else size for size in shape] for shape in shapes]
            operands = [torch.randn(shape, device=options.device, requires_grad=True) for shape in grown]
            row = [race(loss, operands, options.seconds)[0]]
            if not options.eager and loss not in (gradient_penalty, heat_equation):
                torch.compiler.reset()
                row += race(torch.compile(loss, fullgraph=True, dynamic=False), operands, options.seconds)
            rows.append(row)
            print(f"| {name} |" + "".join(f" {x:.2f} |" for x in row) + " - |" * (3 - len(row)), flush=True)
    columns = [[row[k] for row in rows if k < len(row)] for k in range(3)]
    print("| geometric mean |" + "".join(f" {statistics.geometric_mean(c):.2f} |" if c else " - |" for c in columns))


if __name__ == "__main__":
    main()

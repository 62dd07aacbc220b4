"""Race gradops.scan against a Python loop and JAX's lax.scan, or gradops.find_root against bisection and SciPy."""

import argparse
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

Job = Callable[..., Any]  # it takes the functions of a library, and then its arrays


def leaky_neurons(f: Any, current: Any, leak: Any) -> Any:
    def step(v: Any, i: Any) -> Any:
        v = leak * v + i
        fired = f.sigmoid(5 * (v - 1))
        return v * (1 - fired), fired

    return f.scan(step, f.zeros_like(current[0]), current)[1]


def state_space(f: Any, delta: Any, x: Any, decay: Any) -> Any:
    def step(h: Any, delta: Any, x: Any) -> Any:
        h = f.exp(-delta * decay) * h + delta * x
        return h, h

    return f.scan(step, f.zeros_like(x[:, 0]), delta, x, dim=1)[1]


def discounted_returns(f: Any, reward: Any, luck: Any) -> Any:
    def step(total: Any, reward: Any, luck: Any) -> Any:
        total = reward + f.where(luck > 0.25, 0.97 * total, 0 * luck)
        return total, total

    return f.scan(step, f.zeros_like(reward[0]), reward, luck, reverse=True)[1]


def biquad_filter(f: Any, sound: Any, feedback: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        y = 0.2 * x + state[0]
        return (0.4 * x + feedback * y + state[1], 0.2 * x - 0.3 * y), y

    return f.scan(step, (f.zeros_like(feedback), f.zeros_like(feedback)), sound, dim=-1)[1]


def kalman_filter(f: Any, seen: Any, noise: Any) -> Any:
    def step(state: Any, y: Any) -> Any:
        mean, spread = state[0], state[1] + 0.1
        gain = spread / (spread + noise)
        return (mean + gain * (y - mean), spread * (1 - gain)), (y - mean) ** 2 / (spread + noise)

    return f.scan(step, (f.zeros_like(noise), f.ones_like(noise)), seen)[1]


def lambert_w(f: Any, x: Any, y: Any) -> Any:
    return x * f.exp(x) - 20 * y


def bond_yield(f: Any, x: Any, coupon: Any, price: Any) -> Any:
    discount = (1 + x / 10) ** -10
    return coupon * (1 - discount) / x + discount - price


def logistic_mixture(f: Any, x: Any, share: Any, scale: Any) -> Any:
    return 0.4 * f.sigmoid((x - 2) / scale) + 0.6 * f.sigmoid(3 * (x - 5)) - 0.9 * share


def van_der_waals(f: Any, x: Any, pressure: Any, heat: Any) -> Any:
    return (2 * pressure + 3 / (x + 0.4) ** 2) * (3 * x + 0.2) - 8 * (1 + heat)


SCANS: dict[Job, list[tuple[int, ...]]] = {
    leaky_neurons: [(50, 64, 200), (200,)],
    state_space: [(4, 1024, 96), (4, 1024, 96), (96,)],
    discounted_returns: [(1000, 64), (1000, 64)],
    biquad_filter: [(8, 2048), (8,)],
    kalman_filter: [(2000, 1), (1,)],
}
ROOTS: dict[Job, list[tuple[int, ...]]] = {
    lambert_w: [(100_000,)],
    bond_yield: [(10_000,), (10_000,)],
    logistic_mixture: [(1000, 50), (50,)],
    van_der_waals: [(100,), (100,)],
}
LOW, HIGH = 0.001, 30.0


def scan_by_loop(step: Job, state: Any, *inputs: Tensor, dim: int = 0, reverse: bool = False) -> tuple[Any, Tensor]:
    order, outputs = -1 if reverse else 1, []
    for slices in list(zip(*(x.unbind(dim) for x in inputs), strict=True))[::order]:
        state, output = step(state, *slices)
        outputs.append(output)
    return state, torch.stack(outputs[::order], dim)


def root_by_bisection(f: Job, low: float, high: float, *args: Tensor) -> Tensor:
    with torch.no_grad():
        is_rising = f(args[0].new_tensor(low), *args) < 0
        x, width = torch.full_like(is_rising, low, dtype=args[0].dtype), high - low
        for _ in range(26):
            width /= 2
            x = x + width * ((f(x + width, *args) < 0) == is_rising)
    residual = f(x.requires_grad_(), *args)
    slope = torch.autograd.grad(residual.sum(), x, retain_graph=True)[0]
    root: Tensor = x.detach() - (residual - residual.detach()) / slope
    return root


def with_gradients(function: Callable[[], Tensor], inputs: list[Tensor]) -> Step:
    grad = torch.ones_like(function())
    return lambda: (y := function(), torch.autograd.grad(y, inputs, grad, materialize_grads=True))


def jax_step(job: Job, inputs: list[Tensor]) -> Step:
    import jax  # only this contender needs it

    def scan(step: Job, state: Any, *given: Any, dim: int = 0, reverse: bool = False) -> Any:
        slices = [jax.numpy.moveaxis(x, dim, 0) for x in given]
        state, outputs = jax.lax.scan(lambda state, x: step(state, *x), state, slices, reverse=reverse)
        return state, jax.numpy.moveaxis(outputs, 0, dim)

    def run(grad: Any, *given: Any) -> Any:
        y, pull_back = jax.vjp(lambda *x: job(functions, *x), *given)
        return y, pull_back(grad)

    functions = SimpleNamespace(**vars(jax.numpy), sigmoid=jax.nn.sigmoid, scan=scan)
    arrays, compiled = [jax.dlpack.from_dlpack(x.detach()) for x in inputs], jax.jit(run)
    grad = jax.numpy.ones_like(job(functions, *arrays))
    return lambda: jax.block_until_ready(compiled(grad, *arrays))


def scipy_step(job: Job, inputs: list[Tensor]) -> Step:
    import numpy
    from scipy import special
    from scipy.optimize.elementwise import find_root

    functions, arrays = SimpleNamespace(exp=numpy.exp, sigmoid=special.expit), tuple(x.detach().numpy() for x in inputs)
    return lambda: find_root(lambda *x: job(functions, *x), (numpy.float32(LOW), numpy.float32(HIGH)), args=arrays)


def race(job: Job, options: argparse.Namespace) -> list[float]:
    inputs = [(0.7 * torch.rand(shape, device=options.device) + 0.2).requires_grad_() for shape in (SCANS | ROOTS)[job]]

    def step_with(scan: Job, find_root: Job) -> Step:
        if job in ROOTS:
            return with_gradients(lambda: find_root(lambda *x: job(torch, *x), LOW, HIGH, *inputs), inputs)
        functions = SimpleNamespace(**vars(torch), scan=scan)
        return with_gradients(lambda: job(functions, *inputs), inputs)

    steps = [step_with(scan_by_loop, root_by_bisection), step_with(gradops.scan, gradops.find_root)]
    torch.testing.assert_close(steps[1](), steps[0](), rtol=2e-3, atol=2e-3)
    steps += [(scipy_step if job in ROOTS else jax_step)(job, inputs)] if options.peer else []
    loop, *others = best_seconds(steps, options.seconds, options.device, least_runs=3)
    return [loop / other for other in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["scan", "root"])
    parser.add_argument("--peer", action="store_true", help="also time JAX or SciPy")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each job")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    if options.peer:  # JAX has no setting for its threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    jobs, peer = (SCANS, "JAX") if options.kind == "scan" else (ROOTS, "SciPy, with no gradient")
    print(f"{describe_machine(options.device)}; speed-ups over a loop in eager torch.\n")
    print("| job | first input | gradops |" + f" {peer} |" * options.peer)
    print("| --- | --- |" + " ---: |" * (1 + options.peer))
    rows = {(job.__name__, " x ".join(map(str, shapes[0]))): race(job, options) for job, shapes in jobs.items()}
    rows["geometric mean", ""] = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    for names, ratios in rows.items():
        print("|", " | ".join([*names, *(f"{x:.{1 if x < 100 else 0}f}" for x in ratios)]), "|")


if __name__ == "__main__":
    main()

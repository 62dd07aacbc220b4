"""Time forward + backward against eager torch, in one process. Prints a Markdown table.

The limit is torch's relu or multiplication, which move the same bytes and compute next to nothing.
On a GPU, the table also gives each pass's bandwidth as a share of a device copy's.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from table import chosen_ops, describe_machine, make_parser
from torch import Tensor

Step = Callable[[], object]
# Each turns the plain operands into the layout under test.
LAYOUTS: dict[str, Callable[[list[Tensor]], Sequence[Tensor | float]]] = {
    "dense": lambda xs: xs,
    "transposed": lambda xs: [xs[0].mT, *xs[1:]],
    "stepped": lambda xs: [x[:, ::2] for x in xs],
    "row": lambda xs: [xs[0], *(x[0] for x in xs[1:])],
    "number": lambda xs: [xs[0], *(1.5 for _ in xs[1:])],
}


def training_step(function: Callable[..., Tensor], operands: Sequence[Tensor | float]) -> Step:
    inputs = [x.detach().requires_grad_() if isinstance(x, Tensor) else x for x in operands]
    leaves, grad = [x for x in inputs if isinstance(x, Tensor)], torch.rand_like(function(*inputs)) + 0.5
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad)


def best_seconds(steps: Sequence[Step], budget: float, device: str, least_runs: int = 9) -> list[float]:
    """The steps take turns, so that noise hits all alike. On a GPU, a burst hides the cost of waiting."""
    burst, least_runs = (20, 3) if device == "cuda" else (1, least_runs)
    times: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_runs or time.perf_counter() < deadline:
        for step, record in zip(steps, times, strict=True):
            for _ in range(3):  # the first refills the caches
                start = time.perf_counter()
                for _ in range(burst):
                    step()
                if device == "cuda":
                    torch.cuda.synchronize()
                record.append((time.perf_counter() - start) / burst)
    return [min(record) for record in times]


def peak_bytes(step: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(itertools.accumulate(changes, initial=0)))


def bandwidth_shares(op: Any, operands: list[Tensor], budget: float) -> str:
    grad, spare, count = torch.rand_like(operands[0]), torch.empty_like(operands[0]), len(operands)
    steps = [partial(spare.copy_, grad), partial(op, *operands), partial(op.backward, grad, *operands)]
    copy, forward, backward = best_seconds(steps, budget, "cuda")
    # A copy moves two tensors. A pass moves its inputs and its outputs.
    return f" {copy / forward * (count + 1) / 2:.0%} | {copy / backward * (2 * count + 1) / 2:.0%} |"


def limit(x: Tensor, y: Tensor | float | None = None) -> Tensor:
    return torch.relu(x) if y is None else x * y


def plot(ratios: dict[str, float], picture: Path) -> None:
    import matplotlib.pyplot as plt  # a machine that only measures need not have it

    names = sorted(ratios, key=ratios.__getitem__)
    figure, axis = plt.subplots(figsize=(12, 4), layout="constrained")
    axis.bar(names, [ratios[name] - 1 for name in names], bottom=1)
    axis.set(yscale="log", ylabel="speed-up over eager torch", xmargin=0.01, axisbelow=True)
    axis.set_yticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axis.tick_params(axis="x", rotation=90)
    axis.grid(axis="y")
    figure.savefig(picture, dpi=80)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--side", type=int, default=256, help="operands are squares of this side")
    parser.add_argument("--layout", default="dense", choices=LAYOUTS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each op")
    parser.add_argument("--plot", type=Path, help="also draw the speed-ups in this file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    on_gpu = options.device == "cuda"

    print(f"{describe_machine(options.device)}; {options.side**2} {options.dtype} elements, {options.layout}\n")
    print("| op | torch, us | gradops, us | speed-up | of the limit |" + " forward / copy | backward / copy |" * on_gpu)
    print("| --- |" + " ---: |" * (4 + 2 * on_gpu))
    ratios, shares = {}, []
    for op in chosen_ops(options):
        if not op.stock or (options.layout in ("row", "number") and len(op.domains) == 1):
            continue
        plain = op.operands((options.side, options.side), getattr(torch, options.dtype), options.device)
        operands = LAYOUTS[options.layout](plain)
        # Not all of torch's ops take a number, but all take it as a 0-d tensor.
        numbers = [plain[0].new_tensor(x) for x in operands if not isinstance(x, Tensor)]
        stock = partial(
            lambda *xs, op, numbers: op.in_torch(*xs[: len(xs) - len(numbers)], *numbers), op=op, numbers=numbers
        )
        steps = [training_step(function, operands) for function in (stock, op, limit)]
        theirs, ours, floor = best_seconds(steps, options.seconds, options.device)
        ratios[str(op)] = theirs / ours
        shares.append(floor / ours)
        row = f"| {op} | {theirs * 1e6:.0f} | {ours * 1e6:.0f} | {theirs / ours:.2f} | {floor / ours:.0%} |"
        print(row + (bandwidth_shares(op, plain, options.seconds) if on_gpu else ""), flush=True)
    if not ratios:
        parser.error("torch has none of these ops in this layout")
    slowest = min(ratios, key=ratios.__getitem__)
    print(
        f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}x eager torch, "
        f"{statistics.geometric_mean(shares):.0%} of the limit. Least: {slowest}, {ratios[slowest]:.2f}x."
    )
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()

"""Count what each class of CUDA kernel does, without a GPU. Prints two Markdown tables. `./dev counts` runs it.

The simulator gives the launches and the sectors. The instructions are those of the first lane of the first and the last
warp in the first block, in the code for sm_90. Exits with 1 if the patch routes a class of call that has no timing on a
GPU, and whose counts do not allow that.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from patched_calls import layer_norm
from speed import Step, training_step
from table import cuda_table, op_table

import gradops
from gradops import _C

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
from cuda_binary import Kernel, kernels_in, plain_names
from walk_sass import count_instructions

# What real kernels issue while a copy moves a byte. On an H200, gelu in bfloat16 takes 35 instructions for 4 bytes, and
# runs at 82% of a copy's speed. An H100 has the same multiprocessors, and slower memory.
INSTRUCTIONS_A_BYTE = 0.82 * 35 / 4


def instructions_of(launch: Any, kernel: Kernel) -> float:
    sass, warps = kernel.instructions(), {0, (launch.threads - 1) // 32 * 32}
    each = statistics.mean(count_instructions(sass, launch.argument, launch.blocks, launch.threads, k) for k in warps)
    return float(each * launch.blocks * launch.threads)


def kernels_of(launches: list[Any], kernels: dict[str, Kernel]) -> list[Kernel]:
    return [kernels[name] for name in plain_names([launch.kernel for launch in launches])] if launches else []


def print_kernels(kernels: dict[str, Kernel], only: str) -> None:
    print("\n| call | launches | sectors over the least | instructions | memory allows | registers | stack |")
    print("| --- |" + " ---: |" * 6)
    for case in (case for case in cuda_table.CASES if only in case.name):
        launches, traffic, least_bytes, elements = case.count()
        used = kernels_of(launches, kernels)
        instructions = "-" if case.loops_on_data else f"{sum(map(instructions_of, launches, used)) / elements:.0f}"
        allowed = least_bytes * INSTRUCTIONS_A_BYTE
        print(
            f"| {case} | {len(launches)} | {traffic:.2f} | {instructions} | {allowed / elements:.0f} "
            f"| {max(x.registers for x in used)} | {max(x.stack_bytes for x in used)} |",
            flush=True,
        )


def time_in_bytes(step: Step, kernels: dict[str, Kernel]) -> float:
    """Our kernels are bound by memory or by their instructions. torch's own count as bound by memory alone."""
    with cuda_table.simulator(), cuda_table.TorchTraffic() as of_torch:
        launches = _C.count_simulated_launches(step)  # type: ignore[attr-defined]
    ours = (
        max(launch.sectors * cuda_table.SECTOR, instructions_of(launch, kernel) / INSTRUCTIONS_A_BYTE)
        for launch, kernel in zip(launches, kernels_of(launches, kernels), strict=True)
    )
    return float(of_torch.bytes + sum(ours))


def cross_entropy(rows: int, device: str) -> Step:
    labels = torch.arange(rows, device=device)
    return training_step(partial(F.cross_entropy, target=labels), [torch.randn(rows, 32000, device=device)])


def steps_of_torch() -> Iterator[tuple[str, Step, Step]]:
    """Each with one that shows its class, at a size that may be too large to simulate."""
    yield "32,000 classes", cross_entropy(16, "cpu"), cross_entropy(4096, "meta")
    for op in op_table.STOCK_OPS:
        for dtype in ("float32", "bfloat16"):
            step = training_step(op.in_torch, op.operands((cuda_table.N,), getattr(torch, dtype)))
            yield f"{op}, {dtype}", step, step
    near_one, square = lambda *shape: 1 + torch.randn(shape) / 500, cuda_table.square
    others: list[tuple[str, Callable[..., torch.Tensor], list[torch.Tensor]]] = [
        ("cumprod, rows of 192", partial(torch.cumprod, dim=-1), [near_one(1024, 192)]),
        ("cumprod, two long rows", partial(torch.cumprod, dim=-1), [near_one(2, 65536)]),
        ("slogdet, 3 x 3", lambda a: torch.slogdet(a)[1], [square(4096, 3)]),
        ("eigh, 8 x 8", lambda a: torch.linalg.eigh(a)[1], [square(512, 8)]),
        ("svd, 8 x 8", lambda a: torch.linalg.svd(a)[0], [square(512, 8)]),
        ("layer_norm, rows of 1,024", layer_norm, [near_one(128, 1024), near_one(1024)]),
    ]
    for name, function, operands in others:
        step = training_step(function, operands)
        yield name, step, step


def check_classes(kernels: dict[str, Kernel], only: str) -> bool:
    costs = defaultdict(list)
    for name, step, at_full_size in steps_of_torch():
        found = cuda_table.gpu_class_of(at_full_size) if only in name else None
        if found and not found.speedup:
            _C.override_gpu_classes(routes_all=True, holds_for_all_devices=True)
            ours = time_in_bytes(gradops.patch()(step), kernels)
            costs[found.name].append((ours / time_in_bytes(step, kernels), name))
    print("\n| class of call | runs on | least speed-up on an H100 | greatest cost by the counts |")
    print("| --- | --- | ---: | ---: |")
    failures = []
    for x in _C.gpu_classes():
        cost, name = max(costs[x.name], default=(None, ""))
        cells = [f"{x.speedup:.2f}" * bool(x.speedup), f"{cost:.2f} ({name})" if cost else ""]
        print(f"| {x.name} | {'gradops' if x.is_routed else 'torch'} | {' | '.join(cells)} |")
        if x.is_routed and not x.speedup and (cost > cuda_table.most_cost(x) if cost else not only):
            failures.append(x.name)
    if failures:
        print(f"Routed, but not counted or too costly: {'; '.join(failures)}", file=sys.stderr)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a build with CUDA")
    parser.add_argument("--only", default="", help="count the cases that have this in their name")
    options = parser.parse_args()
    kernels = kernels_in(options.build)
    print_kernels(kernels, options.only)
    return int(not check_classes(kernels, options.only))


if __name__ == "__main__":
    sys.exit(main())

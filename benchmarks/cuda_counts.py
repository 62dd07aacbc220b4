"""Count what each class of CUDA kernel does, without a GPU. Prints a Markdown table. `./dev counts` runs it.

The simulator gives the launches and the sectors. The instructions are those of the first lane of each warp in the first
block, in the code for sm_90.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from table import cuda_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
from cuda_binary import Kernel, kernels_in, plain_names
from walk_sass import count_instructions

# An H100 issues 128 instructions a cycle in each of its 132 multiprocessors at 1.755 GHz, and moves 3.35 TB/s.
INSTRUCTIONS_A_BYTE = 128 * 132 * 1.755e9 / 3.35e12


def instructions_of(launch: Any, kernel: Kernel) -> float:
    sass, warps = kernel.instructions(), range(0, launch.threads, 32)
    each = statistics.mean(count_instructions(sass, launch.argument, launch.blocks, launch.threads, k) for k in warps)
    return float(each * launch.blocks * launch.threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a build with CUDA")
    parser.add_argument("--only", default="", help="count the cases that have this in their name")
    options = parser.parse_args()
    kernels = kernels_in(options.build)
    print("\n| call | launches | sectors over the least | instructions | memory allows | registers | stack |")
    print("| --- |" + " ---: |" * 6)
    for case in (case for case in cuda_table.CASES if options.only in case.name):
        launches, traffic, least_bytes, elements = case.count()
        used = [kernels[name] for name in plain_names([launch.kernel for launch in launches])]
        instructions = "-" if case.loops_on_data else f"{sum(map(instructions_of, launches, used)) / elements:.0f}"
        allowed = least_bytes * INSTRUCTIONS_A_BYTE
        print(
            f"| {case} | {len(launches)} | {traffic:.2f} | {instructions} | {allowed / elements:.0f} "
            f"| {max(x.registers for x in used)} | {max(x.stack_bytes for x in used)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

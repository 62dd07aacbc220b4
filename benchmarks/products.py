"""Time matrix products of random shapes and layouts with and without patch(). Prints the speed-ups for each type."""

import argparse
import math
import random
import statistics
from functools import partial

import torch
from patched_calls import race
from table import describe_machine
from torch import Tensor


def matrix(batch: list[int], rows: int, columns: int, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    x = torch.randn([*batch, *([columns, rows] if is_transposed else [rows, columns])], dtype=dtype)
    return x.mT if is_transposed else x


def draw_factors(draw: random.Random, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Sizes up to 16,384, evenly in their logarithm. Half of them are powers of two."""
    while True:
        powers = [draw.uniform(0, 14) for _ in range(3)]
        m, k, n = (round(2 ** draw.choice([x, round(x)])) for x in powers)
        batch = draw.choice([[], [], [], [round(2 ** draw.uniform(1, 8))]])
        if math.prod([*batch, m, k, n]) <= 2**29 and math.prod(batch) * max(m * k, k * n, m * n) <= 2**23:
            return matrix(batch, m, k, dtype, draw.random() < 0.3), matrix(batch, k, n, dtype, draw.random() < 0.4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="of products in each type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--under", type=float, default=0, help="also list each product with a lower speed-up")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    draw = random.Random(options.seed)
    print(f"{describe_machine('cpu')}\n\n| type | least | geometric mean | most |\n| --- | ---: | ---: | ---: |")
    for dtype in (torch.float32, torch.float64):
        ratios = []
        for _ in range(options.count):
            a, b = draw_factors(draw, dtype)
            theirs, ours = race(partial(torch.bmm if a.dim() > 2 else torch.mm, a, b), 0.01, "cpu", 2)
            ratios.append(theirs / ours)
            if ratios[-1] < options.under:
                print(*(f"{list(x.shape)}{'' if x.is_contiguous() else 'T'}" for x in (a, b)), f"{ratios[-1]:.2f}")
        cells = [min(ratios), statistics.geometric_mean(ratios), max(ratios)]
        print(f"| {str(dtype).removeprefix('torch.')} | {' | '.join(f'{x:.2f}' for x in cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Time forward + backward on inputs full of extreme values, as a multiple of the time on everyday ones."""

import math
import statistics
from collections.abc import Callable

import torch
from speed import best_seconds, training_step
from table import chosen_ops, describe_machine, make_parser
from torch import Tensor


def magnitudes(like: Tensor, least: float, most: float) -> Tensor:
    """Log-uniform, with either sign."""
    sizes = torch.empty_like(like, dtype=torch.float64).uniform_(math.log(least), math.log(most)).exp()
    return sizes.copysign(torch.randn_like(sizes)).to(like.dtype)


def not_finite(like: Tensor, info: torch.finfo) -> Tensor:
    return like.new_tensor([math.inf, -math.inf, math.nan, 0])[torch.randint_like(like, 4, dtype=torch.int64)]


KINDS: dict[str, Callable[[Tensor, torch.finfo], Tensor]] = {
    "huge": lambda x, info: magnitudes(x, math.sqrt(info.max), info.max),
    "tiny": lambda x, info: magnitudes(x, info.tiny, math.sqrt(info.tiny)),
    "subnormal": lambda x, info: magnitudes(x, info.tiny * info.eps, info.tiny),
    "near the limits of exp": lambda x, info: magnitudes(x, 0.8 * math.log(info.max), 1.2 * math.log(info.max)),
    "all sizes": lambda x, info: magnitudes(x, info.tiny, info.max),
    "inf, NaN, 0": not_finite,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=int, default=65536)
    parser.add_argument("--over", type=float, default=2, help="list only the ops with a multiple over this")
    parser.add_argument("--seconds", type=float, default=0.1, help="time spent on each op")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)

    print(f"{describe_machine(options.device)}; {options.size} {options.dtype} elements\n")
    print("| op |" + "".join(f" {kind} |" for kind in KINDS) + " speed-up at the worst |")
    print("| --- |" + " ---: |" * (len(KINDS) + 1))
    worst = {}
    for op in chosen_ops(options):
        plain = op.operands((options.size,), dtype, options.device)
        inputs = [plain, *([draw(x, torch.finfo(dtype)) for x in plain] for draw in KINDS.values())]
        usual, *extreme = best_seconds([training_step(op, xs) for xs in inputs], options.seconds, options.device)
        worst[str(op)] = max(extreme) / usual
        if worst[str(op)] > options.over:
            cells = [f"{seconds / usual:.1f}" for seconds in extreme] + ["-"]
            if op.stock and op.name not in (
                "trigamma",
                "polygamma",
            ):  # torch takes a step for each whole number up to -x
                step = training_step(op.in_torch, inputs[1 + extreme.index(max(extreme))])
                cells[-1] = f"{best_seconds([step], options.seconds, options.device)[0] / max(extreme):.1f}"
            print(f"| {op} | {' | '.join(cells)} |", flush=True)
    slowest = max(worst, key=worst.__getitem__)
    print(
        f"\nEach op's worst kind, over {len(worst)} ops: median {statistics.median(worst.values()):.1f}x, "
        f"most {worst[slowest]:.1f}x ({slowest})."
    )


if __name__ == "__main__":
    main()

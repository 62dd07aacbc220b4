"""Time the second and third derivatives against eager torch, on one thread. Prints a Markdown table.

A step takes the value and each derivative up to that order, in reverse mode.
"""

import statistics
from collections.abc import Callable

import torch
from speed import Step, best_seconds
from table import chosen_ops, describe_machine, make_parser
from torch import Tensor


def differentiating_step(function: Callable[..., Tensor], operands: list[Tensor], order: int) -> Step:
    """Each incoming gradient requires grad, as it does within a network."""
    leaves = [x.detach().requires_grad_() for x in operands]
    grad, direction = torch.rand_like(operands[0]).requires_grad_(), torch.rand_like(operands[0])

    def step() -> None:
        outputs = torch.autograd.grad(function(*leaves), leaves, grad, create_graph=True)
        for taken in range(2, order + 1):
            live = [y for y in outputs if y is not None and y.requires_grad]
            if live:
                options = {"create_graph": taken < order, "allow_unused": True}
                outputs = torch.autograd.grad(live, [grad, *leaves], [direction] * len(live), **options)

    return step


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--side", type=int, default=256, help="operands are squares of this side")
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each cell")
    parser.add_argument("--summary", action="store_true", help="leave out the table")
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{describe_machine(options.device)}; {options.side**2} {options.dtype} elements\n")
    ratios: dict[int, dict[str, float]] = {2: {}, 3: {}}
    for op in (op for op in chosen_ops(options) if op.stock):
        operands = op.operands((options.side, options.side), getattr(torch, options.dtype), options.device)
        for order, of_order in ratios.items():
            steps = [differentiating_step(function, operands, order) for function in (op.in_torch, op)]
            theirs, ours = best_seconds(steps, options.seconds, options.device)
            of_order[str(op)] = theirs / ours
    if not options.summary:
        print("| op | second order | third order |\n| --- | ---: | ---: |")
        print("".join(f"| {name} | {ratios[2][name]:.2f} | {ratios[3][name]:.2f} |\n" for name in ratios[2]))
    for order, of_order in ratios.items():
        slowest, mean = min(of_order, key=of_order.__getitem__), statistics.geometric_mean(of_order.values())
        print(
            f"- Order {order}: {mean:.2f}x eager torch in geometric mean. Least: {slowest}, {of_order[slowest]:.2f}x."
        )


if __name__ == "__main__":
    main()

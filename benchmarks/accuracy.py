"""Measure the worst error against mpmath, of gradops and of torch. Prints a Markdown table.

Order 1 is the value and the slopes. Exits with 1 if gradops is over a budget.
"""

import contextlib
import sys

import torch
from table import chosen_ops, describe_machine, make_parser, truth


def cell(error: float) -> str:
    return f"{error:.1f}" if error < 1000 else f"{error:.0e}"


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--points", type=int, default=1000)
    parser.add_argument("--orders", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dtype, ops = getattr(torch, options.dtype), chosen_ops(options)

    print(f"{describe_machine(options.device)}; ulps of {options.dtype}, worst of {options.points} points\n")
    print("| op |" + "".join(f" order {order}: budget | gradops | torch |" for order in options.orders))
    print("| --- |" + " ---: |" * 3 * len(options.orders))
    ours_over, theirs_over = set(), set()
    for op in ops:
        row = f"| {op} |"
        for order in options.orders:
            if order > op.highest_order:
                row += " - | - | - |"
                continue
            sweep = (dtype, order, options.points, options.device, options.seed)
            budget = truth.budget(op, dtype, order) if order <= 2 else float("inf")
            ours, where = truth.worst_error(op, op, *sweep)
            theirs = None
            with contextlib.suppress(NotImplementedError):  # torch lacks a few kernels for the half types
                theirs = truth.worst_error(op, op.in_torch, *sweep)[0] if op.stock else None
            row += f" {budget} | {cell(ours)} | {'-' if theirs is None else cell(theirs)} |"
            if ours > budget:
                ours_over.add(op)
                print(f"{op}: {where}", file=sys.stderr)
            if theirs is not None and theirs > budget:
                theirs_over.add(op)
        print(row, flush=True)
    stock = sum(bool(op.stock) for op in ops)
    ours_within, theirs_within = len(ops) - len(ours_over), stock - len(theirs_over)
    print(f"\nWithin budget: gradops {ours_within} of {len(ops)}, torch {theirs_within} of {stock}.")
    return int(bool(ours_over))


if __name__ == "__main__":
    sys.exit(main())

"""Show how the time and the peak memory of forward + backward grow with the size."""

import torch
from speed import best_seconds, peak_bytes, training_step
from table import chosen_ops, describe_machine, make_parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[4_000_000, 10_000_000, 20_000_000, 40_000_000])
    parser.set_defaults(ops=["relu", "tanh", "hypot", "lgamma"])
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{describe_machine(options.device)}; {options.dtype}.")
    print("Each cell has the time an element, and the peak of new memory in tensors.\n")
    print("| op |" + "".join(f" {size:,} |" for size in options.sizes) + "\n| --- |" + " ---: |" * len(options.sizes))
    for op in chosen_ops(options):
        for name, function in {str(op): op, **({f"torch's {op}": op.in_torch} if op.stock else {})}.items():
            row = f"| {name} |"
            for size in options.sizes:
                operands = op.operands((size,), getattr(torch, options.dtype), options.device)
                step = training_step(function, operands)
                (seconds,) = best_seconds([step], 0, options.device, least_runs=3)
                row += f" {seconds / size * 1e9:.1f} ns, {peak_bytes(step) / operands[0].nbytes:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()

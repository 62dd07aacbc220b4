"""Race gradops, torch.compile and JAX's jit against eager torch: forward + backward of one op, on one core.

The last row is a chain of five ops, which the compilers fuse and eager gradops does not.
"""

import os
import statistics
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import torch
from speed import Step, best_seconds, training_step
from table import chosen_ops, describe_machine, make_parser
from torch import Tensor

import gradops

CONTENDERS = ["gradops", "torch.compile", "JAX"]


def in_jax(op: Any) -> Callable[..., Any] | None:
    if op.name == "gelu":
        return lambda x: jax.nn.gelu(x, approximate=op.parameters == ("tanh",))
    homes = (jax.numpy, jax.nn, jax.scipy.special, jax.lax)
    differs = op.name == "ldexp" or op.parameters  # its ldexp takes only whole exponents
    return None if differs else next((getattr(home, op.name) for home in homes if hasattr(home, op.name)), None)


def jax_step(function: Callable[..., Any], operands: Sequence[Tensor]) -> Step:
    def both(grad: Any, *arrays: Any) -> Any:
        value, pull_back = jax.vjp(function, *arrays)
        return value, pull_back(grad)

    compiled, arrays = jax.jit(both), [jax.dlpack.from_dlpack(x) for x in (torch.rand_like(operands[0]), *operands)]
    return lambda: jax.block_until_ready(compiled(*arrays))


def chain(home: ModuleType) -> Callable[[Any], Any]:
    return lambda x: home.sqrt(home.log1p(home.square(home.tanh(home.exp(x)))))


def race(stock: Any, ours: Any, theirs: Any, operands: list[Tensor], seconds: float) -> list[float]:
    torch.compiler.reset()
    steps = [training_step(f, operands) for f in (stock, ours, torch.compile(stock, dynamic=False))]
    eager, *others = best_seconds([*steps, jax_step(theirs, operands)], seconds, "cpu")
    return [eager / other for other in others]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=int, default=65536)
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each op")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX has no setting for its threads
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    dtype = getattr(torch, options.dtype)

    rows = {
        str(op): race(op.in_torch, op, in_jax(op), op.operands((options.size,), dtype), options.seconds)
        for op in chosen_ops(options)
        if op.stock and in_jax(op)
    }
    if not rows:
        parser.error("torch and JAX share none of these ops")
    table = {name: row for name, row in rows.items() if max(row) > row[0]}
    table[f"geometric mean of all {len(rows)}"] = [
        statistics.geometric_mean(c) for c in zip(*rows.values(), strict=True)
    ]
    x = torch.randn(options.size, dtype=dtype)
    table["a chain of five"] = race(chain(torch), chain(gradops), chain(jax.numpy), [x], options.seconds)

    print(f"{describe_machine('cpu')}, JAX {jax.__version__}; {options.size} {options.dtype} elements.")
    print("Speed-ups over eager torch, for the ops on which a compiler wins.\n")
    print(f"| op | {' | '.join(CONTENDERS)} |\n| --- |" + " ---: |" * len(CONTENDERS))
    for name, row in table.items():
        print(f"| {name} |" + "".join(f" {ratio:.2f} |" for ratio in row))


if __name__ == "__main__":
    main()

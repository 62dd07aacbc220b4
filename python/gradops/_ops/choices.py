"""Ops that choose between their operands. They have torch's results, types and ties."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, as_choices, call


def maximum(x: Tensor, y: Tensor) -> Tensor:
    """The larger of `x` and `y`, or NaN if either is. Gradient: 1 for the larger, and 1/2 for each at a tie."""
    return call(ops.maximum, x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    """The smaller of `x` and `y`, or NaN if either is. Gradient: 1 for the smaller, and 1/2 for each at a tie."""
    return call(ops.minimum, x, y)


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` is true, and else `y`. The other operand gets the gradient 0, whatever comes in."""
    return call(ops.where, condition, *as_choices(x, y))


def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    """`value` where `mask` is true, and else `x`."""
    return call(ops.masked_fill, x, mask, value)

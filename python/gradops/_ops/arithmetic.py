"""Sums, products, quotients, signs and shifts."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call


def neg(x: Tensor) -> Tensor:
    """`-x`. Slope: `-1`."""
    return call(ops.neg, x)


def abs(x: Tensor) -> Tensor:
    """`|x|`. Slope: the sign of `x`, which is 0 at 0 and NaN at NaN. For a complex `x`, `hypot` of its parts."""
    return call(ops.abs, x)


def add(x: Operand, y: Operand, alpha: float = 1) -> Tensor:
    """`x + alpha y`, rounded once. Partials: `1` and `alpha`."""
    return binary(ops.add, x, y, alpha)


def sub(x: Operand, y: Operand, alpha: float = 1) -> Tensor:
    """`x - alpha y`, rounded once. Partials: `1` and `-alpha`."""
    return binary(ops.sub, x, y, alpha)


def mul(x: Operand, y: Operand) -> Tensor:
    """`x y`. Partials: `y` and `x`."""
    return binary(ops.mul, x, y)


def div(x: Operand, y: Operand) -> Tensor:
    """`x / y`. Partials: `1 / y` and `-x / y^2`, with no overflow of `y^2`."""
    return binary(ops.div, x, y)


def mod(x: Operand, y: Operand) -> Tensor:
    """`x - y floor(x / y)`, exactly, with the sign of `y`. Partials: `1` and `-floor(x / y)`.

    Second derivatives are 0. Integers stay integers: a zero divisor raises on the CPU and gives 0 on a GPU, and
    the lowest integer mod -1 is 0.
    """
    return binary(ops.mod, x, y)


def copysign(x: Operand, y: Operand) -> Tensor:
    """`|x|` with the sign of `y`. Partials: the product of the signs, in which `x = 0` counts as positive, and 0."""
    return binary(ops.copysign, x, y)


def rad2deg(x: Tensor) -> Tensor:
    """`180 x / pi`. Slope: `180 / pi`."""
    return call(ops.rad2deg, x)


def deg2rad(x: Tensor) -> Tensor:
    """`pi x / 180`. Slope: `pi / 180`."""
    return call(ops.deg2rad, x)


def ldexp(x: Operand, y: Operand) -> Tensor:
    """`x 2^y`, for an integer or float `y`. Partials: `2^y` and `x 2^y ln 2`.

    Each is right whenever it is representable, even if `2^y` is not.
    """
    return binary(ops.ldexp, x, y)


def bitwise_left_shift(x: Operand, y: Operand) -> Tensor:
    """`x << y` for integers, and otherwise `x 2^y`, differentiable as `ldexp` is.

    An integer shift by a negative count, or by the type's width or more, gives 0.
    """
    return binary(ops.bitwise_left_shift, x, y)


def bitwise_right_shift(x: Operand, y: Operand) -> Tensor:
    """`x >> y` for integers, and otherwise `x 2^-y`, differentiable as `ldexp` is.

    An integer shift by a negative count, or by the type's width or more, gives 0, or -1 for a negative `x`.
    """
    return binary(ops.bitwise_right_shift, x, y)

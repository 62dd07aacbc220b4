"""Logarithms of quantities that would overflow, underflow or round to 1."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call


def logit(x: Tensor) -> Tensor:
    """`ln(x / (1 - x))`: infinite at 0 and 1, NaN beyond. Slope: `1 / (x (1 - x))`."""
    return call(ops.logit, x)


def log1mexp(x: Tensor) -> Tensor:
    """`ln(1 - e^x)` for `x < 0`: `-inf` at 0, NaN above. Slope: `-1 / (e^-x - 1)`."""
    return call(ops.log1mexp, x)


def log_cosh(x: Tensor) -> Tensor:
    """`ln cosh(x)`, which does not overflow. Slope: `tanh(x)`."""
    return call(ops.log_cosh, x)


def log_ndtr(x: Tensor) -> Tensor:
    """`ln ndtr(x)`, accurate in both tails. Slope: the normal density over `ndtr(x)`."""
    return call(ops.log_ndtr, x)


def xlogy(x: Operand, y: Operand) -> Tensor:
    """`x ln y`, and 0 at `x = 0` unless `y` is NaN. Partials: `ln y` and `x / y`; both 0 if `x = 0` and `y <= 0`."""
    return binary(ops.xlogy, x, y)


def lbeta(a: Operand, b: Operand) -> Tensor:
    """`lgamma(a) + lgamma(b) - lgamma(a + b)`, without its cancellation: infinite at 0, NaN for a negative argument.

    Partials: `digamma(a) - digamma(a + b)` and `digamma(b) - digamma(a + b)`, accurate at any ratio of shapes.
    """
    return binary(ops.lbeta, a, b)

"""The error function and the gamma family."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call


def erf(x: Tensor) -> Tensor:
    """The error function. Slope: `2 e^(-x^2) / sqrt(pi)`."""
    return call(ops.erf, x)


def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`: infinite at -1 and 1, NaN beyond. Slope: `sqrt(pi) e^(erfinv(x)^2) / 2`."""
    return call(ops.erfinv, x)


def gamma(x: Tensor) -> Tensor:
    """The gamma function: infinite at 0, NaN at the negative integers. Slope: `gamma(x) digamma(x)`."""
    return call(ops.gamma, x)


def lgamma(x: Tensor) -> Tensor:
    """`ln |gamma(x)|`: infinite at 0 and the negative integers. Slope: `digamma(x)`."""
    return call(ops.lgamma, x)


def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`: `-inf` at 0, NaN at the negative integers. Slope: `trigamma(x)`."""
    return call(ops.digamma, x)


def trigamma(x: Tensor) -> Tensor:
    """The derivative of `digamma`: infinite at 0 and the negative integers. Slope: `polygamma(2, x)`."""
    return call(ops.trigamma, x)


def polygamma(n: int, x: Tensor) -> Tensor:
    """The `n`-th derivative of `digamma`, for `n` from 0 to 200. Slope: `polygamma(n + 1, x)`."""
    return call(ops.polygamma, n, x)


def gammainc(a: Operand, x: Operand) -> Tensor:
    """The regularised lower incomplete gamma function `P(a, x)`: the Gamma(a, 1) distribution function at `x`.

    Partials: `-gamma_implicit_grad(a, x) p` and `p`, where `p` is the density. NaN for a negative argument.
    A third derivative raises NotImplementedError, unless it is in `x` alone.
    """
    return binary(ops.gammainc, a, x)


def gammaincc(a: Operand, x: Operand) -> Tensor:
    """`1 - gammainc(a, x)`, accurate where that is near 0. Its derivatives are those of `gammainc`, negated."""
    return binary(ops.gammaincc, a, x)


def gamma_implicit_grad(a: Operand, x: Operand) -> Tensor:
    """`dx/da` of a Gamma(a, 1) draw `x` at a fixed quantile: `-(dP/da) / (dP/dx)` for `P = gammainc(a, x)`.

    It is 0 at `x = 0`, and NaN for `a <= 0` or `x < 0`. It has both first partials; a higher order raises
    NotImplementedError.
    """
    return binary(ops.gamma_implicit_grad, a, x)


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate where that is near 0. Slope: `-2 e^(-x^2) / sqrt(pi)`."""
    return call(ops.erfc, x)


def erfcx(x: Tensor) -> Tensor:
    """`e^(x^2) erfc(x)`. Slope: `2 x erfcx(x) - 2 / sqrt(pi)`, accurate for large `x` too."""
    return call(ops.erfcx, x)


def ndtr(x: Tensor) -> Tensor:
    """The standard normal distribution function, accurate far into the left tail. Slope: the density."""
    return call(ops.ndtr, x)

"""Quantile functions, and the incomplete beta function."""

from typing import Any

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call, ternary


def ndtri(p: Tensor) -> Tensor:
    """The inverse of `ndtr`: infinite at 0 and 1, NaN beyond. Slope: 1 over the normal density at the result."""
    return call(ops.ndtri, p)


def gammaincinv(a: Operand, p: Operand) -> Tensor:
    """The `x` at which `gammainc(a, x)` is `p`: a quantile of the Gamma(a, 1) distribution.

    Partials: `gamma_implicit_grad(a, x)`, and 1 over the density. NaN unless `a` is positive and finite, and `p` is
    from 0 to 1. A third derivative raises NotImplementedError, unless it is in `p` alone.
    """
    return binary(ops.gammaincinv, a, p)


def betainc(a: Operand, b: Operand, x: Operand) -> Tensor:
    """The regularised incomplete beta function: the Beta(a, b) distribution function at `x`.

    It has all three partials. NaN unless `a` and `b` are positive and finite, and `x` is from 0 to 1. A second
    derivative in the shapes alone raises NotImplementedError.
    """
    return ternary(ops.betainc, a, b, x)


def betaincinv(a: Operand, b: Operand, p: Operand) -> Tensor:
    """The `x` at which `betainc(a, b, x)` is `p`: a quantile of the Beta(a, b) distribution.

    It has all three partials, which stay accurate where `x` rounds to 0 or 1. NaN unless `a` and `b` are positive and
    finite, and `p` is from 0 to 1. A second derivative raises NotImplementedError.
    """
    return ternary(ops.betaincinv, a, b, p)


def student_t_cdf(df: Tensor, t: Operand) -> Tensor:
    return _in_float64(ops._student_t_cdf, df, t)


def student_t_icdf(df: Tensor, p: Operand) -> Tensor:
    return _in_float64(ops._student_t_icdf, df, p)


def _in_float64(op: Any, df: Tensor, x: Operand) -> Tensor:
    """The partial in `df` is a difference that cancels by a factor of `df`, up to 16."""
    # torch.result_type would break a compiled graph.
    dtype = (df.detach() * x).dtype if isinstance(x, Tensor) and x.dtype != df.dtype else df.dtype
    return binary(op, df.double(), x.double() if isinstance(x, Tensor) else x).to(dtype)

"""The Bessel functions."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import call


def i0(x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0. Slope: `i1(x)`."""
    return call(ops.i0, x)


def i1(x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1. Slope: `i0(x) - i1(x) / x`, which is 1/2 at 0."""
    return call(ops.i1, x)


def i0e(x: Tensor) -> Tensor:
    """`e^-|x| i0(x)`. Slope: `i1e(x) - sign(x) i0e(x)`, accurate for large `x` too."""
    return call(ops.i0e, x)


def i1e(x: Tensor) -> Tensor:
    """`e^-|x| i1(x)`. Slope: `i0e(x) - i1e(x) (sign(x) + 1 / x)`, accurate for large `x` too."""
    return call(ops.i1e, x)


def bessel_j0(x: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 0. Slope: `-bessel_j1(x)`."""
    return call(ops.bessel_j0, x)


def bessel_j1(x: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 1. Slope: `bessel_j0(x) - bessel_j1(x) / x`."""
    return call(ops.bessel_j1, x)


def log_iv(v: float, x: Tensor) -> Tensor:
    """The logarithm of the modified Bessel function `I_v(x)`, for a Python number `v >= 0`. It never overflows.

    Slope: `I_(v+1)(x) / I_v(x) + v / x`. NaN for a negative `x`. A third derivative raises NotImplementedError.
    """
    if isinstance(v, Tensor):
        raise TypeError("gradops.log_iv: v must be a Python number, since there is no derivative in it")
    return call(ops.log_iv, v, x)

"""Powers, roots, exponentials and logarithms."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call


def square(x: Tensor) -> Tensor:
    """`x^2`. Slope: `2 x`."""
    return call(ops.square, x)


def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`. Slope: `-1 / x^2`."""
    return call(ops.reciprocal, x)


def sqrt(x: Tensor) -> Tensor:
    """The square root, NaN below 0. Slope: `1 / (2 sqrt(x))`, infinite at 0.

    A zero gradient stays zero even there; `sqrt_with_gradeps` bounds the slope itself.
    """
    return call(ops.sqrt, x)


def sqrt_with_gradeps(x: Tensor, eps: float = 1e-6) -> Tensor:
    """The true square root, with the bounded slope `1 / (2 (sqrt(x) + eps))`.

    Higher orders soften the root in the same way: the second derivative is `-1 / (4 (sqrt(x) + eps)^3)`.
    `eps` must be finite and positive.
    """
    return call(ops.sqrt_with_gradeps, x, eps)


def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`. Slope: `-1 / (2 x sqrt(x))`."""
    return call(ops.rsqrt, x)


def cbrt(x: Tensor) -> Tensor:
    """The real cube root, negative for a negative `x`. Slope: `1 / (3 cbrt(x)^2)`, infinite at 0."""
    return call(ops.cbrt, x)


def rcbrt(x: Tensor) -> Tensor:
    """`1 / cbrt(x)`, negative for a negative `x`. Slope: `-1 / (3 cbrt(x)^4)`."""
    return call(ops.rcbrt, x)


def hypot(x: Operand, y: Operand) -> Tensor:
    """`sqrt(x^2 + y^2)`, with no overflow or underflow on the way. Partials: `x / hypot` and `y / hypot`.

    At the origin the derivatives of every order are 0.
    """
    return binary(ops.hypot, x, y)


def pow(x: Operand, y: Operand) -> Tensor:
    """`x^y`. Partials: `y x^(y - 1)` and `x^y ln x`.

    A negative `x` takes whole exponents. At `x = 0` a whole exponent acts as the polynomial does, at every
    order, and the partial in an exponent `y >= 0` is 0.
    """
    return binary(ops.pow, x, y)


def exp(x: Tensor) -> Tensor:
    """`e^x`. Slope: `e^x`."""
    return call(ops.exp, x)


def expm1(x: Tensor) -> Tensor:
    """`e^x - 1`, accurate near 0. Slope: `e^x`, accurate where the value has rounded to -1.

    If later code may divide by the rounded `1 + expm1(x)`, the slope is torch's, which cancels that rounding.
    """
    return call(ops.expm1, x)


def log(x: Tensor) -> Tensor:
    """`ln x`: `-inf` at 0, NaN below. Slope: `1 / x`."""
    return call(ops.log, x)


def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2: `-inf` at 0, NaN below. Slope: `1 / (x ln 2)`."""
    return call(ops.log2, x)


def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10: `-inf` at 0, NaN below. Slope: `1 / (x ln 10)`."""
    return call(ops.log10, x)


def log1p(x: Tensor) -> Tensor:
    """`ln(1 + x)`, accurate near 0: `-inf` at -1, NaN below. Slope: `1 / (1 + x)`."""
    return call(ops.log1p, x)


def logaddexp(x: Operand, y: Operand) -> Tensor:
    """`ln(e^x + e^y)`. Partials: `sigmoid(x - y)` and `sigmoid(y - x)`.

    Both are 1/2 for equal inputs, infinite ones included.
    """
    return binary(ops.logaddexp, x, y)

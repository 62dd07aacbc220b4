"""Trigonometric and hyperbolic functions, and their inverses."""

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call


def sin(x: Tensor) -> Tensor:
    """The sine, accurate for any finite `x`. Slope: `cos x`."""
    return call(ops.sin, x)


def cos(x: Tensor) -> Tensor:
    """The cosine, accurate for any finite `x`. Slope: `-sin x`."""
    return call(ops.cos, x)


def tan(x: Tensor) -> Tensor:
    """The tangent, accurate for any finite `x`. Slope: `1 / cos(x)^2`."""
    return call(ops.tan, x)


def asin(x: Tensor) -> Tensor:
    """The inverse sine, NaN outside [-1, 1]. Slope: `1 / sqrt(1 - x^2)`, infinite at both ends."""
    return call(ops.asin, x)


def acos(x: Tensor) -> Tensor:
    """The inverse cosine, NaN outside [-1, 1]. Slope: `-1 / sqrt(1 - x^2)`, infinite at both ends."""
    return call(ops.acos, x)


def atan(x: Tensor) -> Tensor:
    """The inverse tangent. Slope: `1 / (1 + x^2)`."""
    return call(ops.atan, x)


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point `(x, y)`, in [-pi, pi]. Partials: `x / (x^2 + y^2)` and `-y / (x^2 + y^2)`.

    The squares never overflow or underflow. At the origin the derivatives of every order are 0.
    """
    return binary(ops.atan2, y, x)


def angle(z: Tensor) -> Tensor:
    """The phase of a complex tensor: `atan2(z.imag, z.real)`. For a real one, pi where it is negative and else 0."""
    return call(ops.angle, z)


def sinh(x: Tensor) -> Tensor:
    """`(e^x - e^-x) / 2`. Slope: `cosh x`."""
    return call(ops.sinh, x)


def cosh(x: Tensor) -> Tensor:
    """`(e^x + e^-x) / 2`. Slope: `sinh x`."""
    return call(ops.cosh, x)


def tanh(x: Tensor) -> Tensor:
    """`sinh x / cosh x`. Slope: `1 / cosh(x)^2`, accurate where the value has rounded to 1.

    If later code may divide by the rounded `1 - tanh(x)**2`, the slope is torch's, which cancels that rounding.
    """
    return call(ops.tanh, x)


def asinh(x: Tensor) -> Tensor:
    """The inverse of `sinh`. Slope: `1 / sqrt(x^2 + 1)`, with no overflow of `x^2`."""
    return call(ops.asinh, x)


def acosh(x: Tensor) -> Tensor:
    """The inverse of `cosh`, NaN below 1. Slope: `1 / sqrt(x^2 - 1)`, infinite at 1."""
    return call(ops.acosh, x)


def atanh(x: Tensor) -> Tensor:
    """The inverse of `tanh`: infinite at -1 and 1, NaN beyond. Slope: `1 / (1 - x^2)`."""
    return call(ops.atanh, x)


def sinc(x: Tensor) -> Tensor:
    """`sin(pi x) / (pi x)`: 1 at 0, and 0 at the infinities. Slope: `(cos(pi x) - sinc(x)) / x`.

    Every derivative is accurate at 0 and near it.
    """
    return call(ops.sinc, x)


def asin_with_gradeps(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`asin(x)`, with the finite slope `s = 1 / (sqrt(1 - x^2) + eps)`. `eps` must be finite and positive.

    Higher orders differentiate that slope with the same softened root: `x s^3`.
    """
    return call(ops.asin_with_gradeps, x, eps)


def acos_with_gradeps(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`acos(x)`, with the finite slope `s = -1 / (sqrt(1 - x^2) + eps)`. `eps` must be finite and positive.

    Higher orders differentiate that slope with the same softened root: `x s^3`.
    """
    return call(ops.acos_with_gradeps, x, eps)


def acosh_with_gradeps(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`acosh(x)`, with the finite slope `s = 1 / (sqrt(x^2 - 1) + eps)`. `eps` must be finite and positive.

    Higher orders differentiate that slope with the same softened root: `-x s^3`.
    """
    return call(ops.acosh_with_gradeps, x, eps)

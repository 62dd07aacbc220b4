"""Activation functions."""

from typing import Literal

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, binary, call, clip_overload


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. Slope: 1 above 0, else 0; NaN at NaN. Where the slope is 0, any gradient is dropped."""
    return call(ops.relu, x)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """`x` above 0, else `slope x`. At 0 the derivative is `slope`."""
    return call(ops.leaky_relu, x, slope)


def prelu(x: Operand, weight: Operand) -> Tensor:
    """`x` above 0, else `weight x`. Partials: 1 above 0, else `weight`; and `min(x, 0)`.

    `weight` broadcasts like any operand: one weight a channel of an NCHW tensor has the shape (C, 1, 1).
    """
    return binary(ops.prelu, x, weight)


def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to [min, max], or `max` if the bounds cross. Slope: 1 within the bounds and at them, else 0.

    One bound may be None. A bound that is a tensor gets the gradient where it is strictly in force.
    Where the slope is 0, any gradient is dropped.
    """
    overload, low, high = clip_overload(ops.clip, x, min, max)
    result: Tensor = overload(x, low, high)
    return result


def smooth_l1(x: Tensor, sigma: float = 1.0) -> Tensor:
    """`(sigma x)^2 / 2` within `1 / sigma^2` of 0, and `|x| - 1 / (2 sigma^2)` outside.

    Slope: `sigma^2 x`, clipped to [-1, 1]. `sigma` must be finite and positive.
    """
    return call(ops.smooth_l1, x, sigma)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + e^-x)`. Slope: `sigmoid(x) sigmoid(-x)`, accurate where the value has rounded to 1.

    If later code may divide by the rounded `1 - sigmoid(x)`, the slope is torch's, which cancels that rounding.
    """
    return call(ops.sigmoid, x)


def log_sigmoid(x: Tensor) -> Tensor:
    """`ln sigmoid(x)`. Slope: `sigmoid(-x)`."""
    return call(ops.log_sigmoid, x)


def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    """`ln(1 + e^(beta x)) / beta`, with no threshold. Slope: `sigmoid(beta x)`.

    `beta` must be finite and not zero.
    """
    return call(ops.softplus, x, beta)


def softsign(x: Tensor) -> Tensor:
    """`x / (1 + |x|)`, and 1 or -1 at the infinities. Slope: `1 / (1 + |x|)^2`."""
    return call(ops.softsign, x)


def mish(x: Tensor) -> Tensor:
    """`x tanh(softplus(x))`. Slope: `tanh(softplus(x)) + x sigmoid(x) / cosh(softplus(x))^2`."""
    return call(ops.mish, x)


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x P(x)` for the normal distribution function `P`, accurate far into the left tail. Slope: `P(x) + x P'(x)`.

    `approximate="tanh"` takes `P(x) = (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`.
    """
    return call(ops.gelu, x, approximate)


def silu(x: Tensor) -> Tensor:
    """`x sigmoid(x)`. Slope: `sigmoid(x) (1 + x sigmoid(-x))`."""
    return call(ops.silu, x)

"""Ops that overwrite `x` where their own gradient does not need it, and otherwise return a new tensor.

Always use the result. Values and gradients are those of the op of the same name. A new tensor also comes back when
`x` cannot hold the result: it is a number, a leaf that requires grad or a view of one, or an expanded tensor; or the
shape grows, or the type promotes. Under `torch.no_grad()` no gradient is needed, so leaves are overwritten too.
If another op had saved `x`, backward raises autograd's version error.
"""

from torch import Tensor as _Tensor

from gradops._calls import Operand as _Operand
from gradops._calls import binary as _binary
from gradops._calls import unary as _unary
from gradops._extension import ops as _ops


def add_(x: _Operand, y: _Operand, alpha: float = 1) -> _Tensor:
    """`x + alpha y`, in `x`."""
    return _binary(_ops._add_if_safe, x, y, alpha)


def sub_(x: _Operand, y: _Operand, alpha: float = 1) -> _Tensor:
    """`x - alpha y`, in `x`."""
    return _binary(_ops._sub_if_safe, x, y, alpha)


def mul_(x: _Operand, y: _Operand) -> _Tensor:
    """`x y`, in `x` unless `y` requires grad."""
    return _binary(_ops._mul_if_safe, x, y)


def div_(x: _Operand, y: _Operand) -> _Tensor:
    """`x / y`, in `x` unless `y` requires grad."""
    return _binary(_ops._div_if_safe, x, y)


def pow_(x: _Operand, y: _Operand) -> _Tensor:
    """`x^y`, in `x` unless either operand requires grad."""
    return _binary(_ops._pow_if_safe, x, y)


def atan2_(x: _Operand, y: _Operand) -> _Tensor:
    """`atan2(x, y)`, in `x` unless either operand requires grad."""
    return _binary(_ops._atan2_if_safe, x, y)


def neg_(x: _Tensor) -> _Tensor:
    """`-x`, in `x`."""
    return _unary(_ops._neg_if_safe, x)


def square_(x: _Tensor) -> _Tensor:
    """`x^2`, in `x` unless it requires grad."""
    return _unary(_ops._square_if_safe, x)


def sqrt_(x: _Tensor) -> _Tensor:
    """`sqrt(x)`, in `x` unless it requires grad."""
    return _unary(_ops._sqrt_if_safe, x)


def reciprocal_(x: _Tensor) -> _Tensor:
    """`1 / x`, in `x` unless it requires grad."""
    return _unary(_ops._reciprocal_if_safe, x)


def abs_(x: _Tensor) -> _Tensor:
    """`|x|`, in `x` unless it requires grad or is complex."""
    return _unary(_ops._abs_if_safe, x)


def exp_(x: _Tensor) -> _Tensor:
    """`e^x`, in `x` unless it requires grad."""
    return _unary(_ops._exp_if_safe, x)


def log_(x: _Tensor) -> _Tensor:
    """`ln x`, in `x` unless it requires grad."""
    return _unary(_ops._log_if_safe, x)


def atan_(x: _Tensor) -> _Tensor:
    """`atan(x)`, in `x` unless it requires grad."""
    return _unary(_ops._atan_if_safe, x)


__all__ = [
    "abs_",
    "add_",
    "atan2_",
    "atan_",
    "div_",
    "exp_",
    "log_",
    "mul_",
    "neg_",
    "pow_",
    "reciprocal_",
    "sqrt_",
    "square_",
    "sub_",
]

"""Ops that overwrite `x` where their own gradient does not need it, and otherwise return a new tensor.

Always use the result. Values and gradients are those of the op of the same name. A new tensor also comes back when
`x` cannot hold the result: it is a number, a leaf that requires grad or a view of one, or an expanded tensor; or the
shape grows, or the type promotes. Under `torch.no_grad()` no gradient is needed, so leaves are overwritten too.
If another op had saved `x`, backward raises autograd's version error.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import torch as _torch
from torch import Tensor as _Tensor

from gradops._compat import forward_mode_depth as _forward_mode_depth
from gradops._extension import ops as _ops
from gradops._ops.calls import Operand as _Operand
from gradops._ops.calls import binary as _binary


def _op(name: str) -> _Any:
    """Under nested forward passes a tangent's tangent may be a constant zero, which torch cannot overwrite."""
    return getattr(_ops, name if _forward_mode_depth() > 1 else f"_{name}_if_safe")


def _unary(name: str, x: _Operand) -> _Tensor:
    result: _Tensor = _op(name).default(_torch.tensor(x) if isinstance(x, (int, float, complex)) else x)
    return result


def add_(x: _Operand, y: _Operand, alpha: float = 1) -> _Tensor:
    """`x + alpha y`, in `x`."""
    return _binary(_op("add"), x, y, alpha)


def sub_(x: _Operand, y: _Operand, alpha: float = 1) -> _Tensor:
    """`x - alpha y`, in `x`."""
    return _binary(_op("sub"), x, y, alpha)


def mul_(x: _Operand, y: _Operand) -> _Tensor:
    """`x y`, in `x` unless `y` requires grad."""
    return _binary(_op("mul"), x, y)


def div_(x: _Operand, y: _Operand) -> _Tensor:
    """`x / y`, in `x` unless `y` requires grad."""
    return _binary(_op("div"), x, y)


def pow_(x: _Operand, y: _Operand) -> _Tensor:
    """`x^y`, in `x` unless either operand requires grad."""
    return _binary(_op("pow"), x, y)


def atan2_(x: _Operand, y: _Operand) -> _Tensor:
    """`atan2(x, y)`, in `x` unless either operand requires grad."""
    return _binary(_op("atan2"), x, y)


def neg_(x: _Operand) -> _Tensor:
    """`-x`, in `x`."""
    return _unary("neg", x)


def square_(x: _Operand) -> _Tensor:
    """`x^2`, in `x` unless it requires grad."""
    return _unary("square", x)


def sqrt_(x: _Operand) -> _Tensor:
    """`sqrt(x)`, in `x` unless it requires grad."""
    return _unary("sqrt", x)


def reciprocal_(x: _Operand) -> _Tensor:
    """`1 / x`, in `x` unless it requires grad."""
    return _unary("reciprocal", x)


def abs_(x: _Operand) -> _Tensor:
    """`|x|`, in `x` unless it requires grad or is complex."""
    return _unary("abs", x)


def exp_(x: _Operand) -> _Tensor:
    """`e^x`, in `x` unless it requires grad."""
    return _unary("exp", x)


def log_(x: _Operand) -> _Tensor:
    """`ln x`, in `x` unless it requires grad."""
    return _unary("log", x)


def atan_(x: _Operand) -> _Tensor:
    """`atan(x)`, in `x` unless it requires grad."""
    return _unary("atan", x)


if not _TYPE_CHECKING:
    __all__ = [name for name in globals() if not name.startswith("_")]

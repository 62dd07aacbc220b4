"""Picks an op's overload. The dispatcher could, but it finds one by failing on the others, which is slow."""

import numbers
from typing import Any

import torch
from torch import Tensor

Operand = Tensor | float
_NUMBERS: tuple[Any, ...] = (int, float, complex, torch.SymInt, torch.SymFloat)


def call(op: Any, *arguments: object) -> Tensor:
    result: Tensor = op.default(*arguments)
    return result


def binary(op: Any, x: Operand, y: Operand, *parameters: object) -> Tensor:
    overload, x, y = binary_overload(op, x, y)
    result: Tensor = overload(x, y, *parameters)
    return result


def binary_overload(op: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """The overload for these operands, and the operands as it takes them."""
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return op.default, x, y
    x, y = _plain(x), _plain(y)
    if isinstance(y, _NUMBERS):
        return op.Tensor_Scalar, torch.tensor(x) if isinstance(x, _NUMBERS) else x, y
    return op.Scalar_Tensor if isinstance(x, _NUMBERS) else op.default, x, y


def clip_overload(op: Any, x: Tensor, low: Any, high: Any) -> tuple[Any, Any, Any]:
    """The same for the bounds of clip. A number beside a tensor bound becomes a tensor too."""
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return op.default, _plain(low), _plain(high)
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    low, high = (
        torch.scalar_tensor(bound, dtype=dtype) if isinstance(bound, _NUMBERS) else bound
        for bound in (_plain(low), _plain(high))
    )
    return op.Tensor, low, high


def ternary(op: Any, *operands: Operand) -> Tensor:
    """For an op with no overloads for numbers."""
    if not any(isinstance(_plain(x), _NUMBERS) for x in operands):
        return call(op, *operands)
    result = call(op, *as_tensors(*operands))
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    if any(x.dim() > 0 for x in floats):
        return result
    return result.to(max((x.dtype for x in floats), key=lambda type: type.itemsize, default=torch.get_default_dtype()))


def as_tensors(*operands: Any) -> list[Any]:
    """A number keeps all its digits. Beside a float tensor with dimensions, it does not change the result's type."""
    return [
        torch.scalar_tensor(x, dtype=torch.float64) if isinstance(x, _NUMBERS) else x for x in map(_plain, operands)
    ]


def as_choices(x: Any, y: Any) -> list[Any]:
    """A number takes the type that the result of torch.where has."""
    x, y = _plain(x), _plain(y)
    return [torch.scalar_tensor(z, dtype=torch.result_type(x, y)) if isinstance(z, _NUMBERS) else z for z in (x, y)]


def _plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, and anything else as it is."""
    if isinstance(value, (Tensor, *_NUMBERS)) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)

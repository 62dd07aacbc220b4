"""`find_root`."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradops import _compat
from gradops._extension import ops
from gradops._loops.tracing import check_function, traced


def _bound(name: str, x: Tensor | float) -> Tensor:
    if not isinstance(x, (Tensor, int, float, numbers.Real)):
        raise TypeError(f"gradops.find_root: {name} must be a tensor or a number, but got {type(x).__name__}")
    return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64, device="cpu")


@_compat.never_compiled_alone
def find_root(f: Callable[..., Tensor], low: Tensor | float, high: Tensor | float, *args: Any) -> Tensor:
    """The `x` between the bounds at which `f(x, *args)` changes sign, entry by entry, with implicit derivatives.

    The search ends at neighbouring floats, or where `f` is 0. An entry is NaN if `f` has the same sign at both of its
    bounds. The derivative in an argument `a` is `-(df/da) / (df/dx)`, and can be differentiated again.

    Args:
        f: An elementwise function. It may call functions that have a `slope=`, and read other tensors, which get
            gradients too. Its Python code runs once, to be recorded.
        low: One bound, which may be infinite. The root's derivative in it is 0.
        high: The other bound.
        args: The other arguments of `f`. The tensors among them broadcast with each other and the bounds.
    """
    check_function("gradops.find_root", "f", f)
    bounds, tensors = [_bound("low", low), _bound("high", high)], [x for x in args if isinstance(x, Tensor)]
    have_types = [isinstance(low, Tensor), isinstance(high, Tensor)]

    def body() -> Tensor:
        given = iter(ops._trace_root.default(bounds, tensors, have_types))
        x = next(given)
        fx = f(x, *[next(given) if isinstance(a, Tensor) else a for a in args])
        if not isinstance(fx, Tensor):
            raise TypeError(f"gradops.find_root: f must return one tensor, but returned {type(fx).__name__}")
        root: Tensor = ops._traced_root.default(bounds, tensors, x, fx)[0]
        return root

    return traced(body)


find_root.__module__ = "gradops"

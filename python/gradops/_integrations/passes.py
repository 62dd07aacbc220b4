"""Tells csrc/ops/singular/ of each backward pass. It otherwise sees a node only from a later op."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradops import _compat
from gradops._extension import _C


@_compat.never_compiled_alone
def _run_backward(stock: Callable[..., Any], outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    if not _C.awaits_pass():
        return stock(outputs, grads, *args, **kwargs)
    _, creates_graph, *rest = args
    inputs = rest[0] if rest else kwargs.get("inputs", ())
    roots = [pair for pair in zip(outputs, grads, strict=False) if isinstance(pair[0], Tensor)]
    _C.begin_pass(roots, bool(creates_graph), not all(isinstance(x, Tensor) and x.is_leaf for x in inputs))
    try:
        return stock(outputs, grads, *args, **kwargs)
    finally:
        _C.end_pass(bool(creates_graph))


@_compat.never_compiled_alone
def report() -> None:
    """Called from C++ at the first singular entry."""
    _compat.wrap_backward_passes(_run_backward)

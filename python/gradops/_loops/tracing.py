"""Runs the function of a loop on placeholders, eagerly or for a compiler. csrc/ops/fuse/trace.h does the work."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradops import _compat
from gradops._extension import _C
from gradops._fuse.call import start

_Result = TypeVar("_Result")
_CONCRETE: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _ConcreteNumbers(TorchFunctionMode):
    """A symbolic operand would reach the trace as a dummy number. This makes the compiler guard on its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def concrete(x: Any) -> Any:
            return _CONCRETE[type(x)](x) if type(x) in _CONCRETE else x

        return func(*map(concrete, args), **{name: concrete(x) for name, x in (kwargs or {}).items()})


def _in_trace(body: Callable[..., _Result]) -> Callable[..., _Result]:
    def run(*args: Any) -> _Result:
        with _ConcreteNumbers() if _compat.has_dispatch_mode() else nullcontext():
            return _C.call_traced(body, args)

    return run


@_compat.never_compiled_alone
def traced(body: Callable[[], _Result]) -> _Result:
    start()
    return _compat.wrapped_after_dynamo(_in_trace, body) if is_dynamo_compiling() else _in_trace(body)()


def check_function(title: str, name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{title}: {name} must be a function, but got {type(function).__name__}")

"""`fuse`, and the fused functions and modules that it makes."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch import nn

from gradops import _compat
from gradops._fuse.call import call_fused, start
from gradops._fuse.derivatives import Function, for_torchscript, with_rule
from gradops._fuse.explain import explain
from gradops._fuse.modules import fused_module

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Module = TypeVar("_Module", bound=nn.Module)


class Fused(Generic[_Parameters, _Result]):
    """A fused function."""

    def __init__(self, function: Function, slope: Function | None, backward: Function | None) -> None:
        self._parts, self._function = (function, slope, backward), with_rule(function, slope, backward)

    @_compat.never_compiled_alone
    def __call__(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result: _Result = call_fused(self._function, args, kwargs)
        return result

    def explain(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        """Calls the function, and prints its fused runs, their gradients, and what ended each."""
        explain(self._function, args, kwargs)

    def __get__(self, instance: object, owner: object = None) -> "Fused[..., _Result]":
        is_method = instance is not None and hasattr(type(self._parts[0]), "__get__")
        return _FusedMethod(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        """torch.export and other tools take these from a function."""
        if name not in ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__name__", "__qualname__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __prepare_scriptable__(self) -> object:
        return for_torchscript(*self._parts)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, which no longer leads to the plain one."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (_maker(*self._parts[1:]), self._parts[:1])  # type: ignore[attr-defined]


class _FusedMethod(Fused[..., _Result]):
    """Unlike a bound method, it passes the instance to `explain` too."""

    def __init__(self, function: Fused[..., _Result], instance: object) -> None:
        self.__func__, self.__self__ = function, instance
        self._function = functools.partial(function._function, instance)

    @property
    def __wrapped__(self) -> Function:
        return types.MethodType(self.__func__._parts[0], self.__self__)

    def __get__(self, instance: object, owner: object = None) -> Fused[..., _Result]:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FusedMethod) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(vars(self).get("__func__"))  # Dynamo 2.11 hashes an instance that it has not initialised

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__func__, self.__self__)


def _maker(slope: Function | None, backward: Function | None) -> Function:
    return functools.partial(fuse, slope=slope, backward=backward)


@overload
def fuse(function: _Module, *, slope: Function | None = None, backward: Function | None = None) -> _Module: ...  # type: ignore[overload-overlap]
@overload
def fuse(
    function: Callable[_Parameters, _Result], *, slope: Function | None = None, backward: Function | None = None
) -> Fused[_Parameters, _Result]: ...
@overload
def fuse(
    *, slope: Function | None = None, backward: Function | None = None
) -> Callable[[Callable[_Parameters, _Result]], Fused[_Parameters, _Result]]: ...
def fuse(function: Any = None, *, slope: Function | None = None, backward: Function | None = None) -> Any:
    """Makes a function, a method or a module faster, with no compiler. Its results and derivatives stay the same.

    Each run of elementwise ops becomes one pass over memory and one autograd node. All other ops run as they would
    under `patch()`. The Python code runs at every call, so branches, numbers and shapes may change freely. The result
    has a method `explain`, which takes the same arguments and prints what was fused. A fused module shares its
    parameters and all other attributes with the plain one.

    Args:
        function: Written in ordinary torch or gradops. Leave it out to get a decorator.
        slope: Replaces the derivative of an elementwise function. It takes the function's arguments, and returns the
            partial derivative in each tensor among them: a tensor, a number or None.
        backward: In place of `slope`, for a rule that is not linear in the incoming gradient. It takes that gradient
            and the function's arguments, and returns the gradient of each tensor among them. Forward mode then raises.
    """
    if isinstance(function, (classmethod, staticmethod, property)):
        raise TypeError(f"gradops.fuse: put @{type(function).__name__} above @gradops.fuse, and not below it")
    for name, given in [("the function", function), ("slope=", slope), ("backward=", backward)]:
        if given is not None and (not callable(given) or inspect.isclass(given)):
            raise TypeError(f"gradops.fuse: {name} must be a function or a module, but got {type(given).__name__}")
    if slope is not None and backward is not None:
        raise ValueError("gradops.fuse: give slope= or backward=, but not both")
    if function is None:
        return _maker(slope, backward)
    start()
    if isinstance(function, nn.Module):
        return fused_module(function, slope, backward, _maker(slope, backward))
    return functools.update_wrapper(Fused(function, slope, backward), function, updated=())


fuse.__module__ = "gradops"  # a pickle then holds no private name

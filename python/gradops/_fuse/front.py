"""`fuse`, and the fused functions and modules that it makes."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch import nn

from gradops import _compat
from gradops._fuse.call import call_fused, start
from gradops._fuse.derivatives import Function, WithBackward, WithSlope
from gradops._fuse.explain import explain

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Module = TypeVar("_Module", bound=nn.Module)


def _with_rule(function: Function, slope: Function | None, backward: Function | None) -> Function:
    return (
        WithSlope(function, slope)
        if slope is not None
        else WithBackward(function, backward)
        if backward is not None
        else function
    )


class Fused(Generic[_Parameters, _Result]):
    """A fused function or method."""

    def __init__(self, function: Function, slope: Function | None, backward: Function | None) -> None:
        self._parts, self._function = (function, slope, backward), _with_rule(function, slope, backward)

    @_compat.never_compiled_alone
    def __call__(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result: _Result = call_fused(self._function, args, kwargs)
        return result

    def explain(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        """Calls the function, and prints its fused runs, their gradients, and what ended each."""
        explain(self._function, args, kwargs)

    def __get__(self, instance: object, owner: object = None) -> "Fused[..., _Result]":
        function, slope, backward = self._parts
        if instance is None or not inspect.isfunction(function):
            return self
        return Fused(*[None if x is None else functools.partial(x, instance) for x in (function, slope, backward)])  # type: ignore[arg-type]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, which no longer leads to the plain one."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (_maker(*self._parts[1:]), self._parts[:1])  # type: ignore[attr-defined]


class _FusedModule:
    """The first base of a fused module's class. The second is the plain module's class."""

    _rules: tuple[Function | None, Function | None] = (None, None)

    def _forward(self) -> Function:
        return _with_rule(super().forward, *self._rules)  # type: ignore[misc]

    def explain(self, /, *args: Any, **kwargs: Any) -> None:
        explain(self._forward(), args, kwargs)

    def _plain(self) -> nn.Module:
        return _sharing(type(self).__bases__[1], self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _maker(*self._rules), (self._plain(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _maker(*self._rules)(copy.deepcopy(self._plain(), memo))


def _sharing(kind: type, module: object) -> Any:
    """A module of that class with the very attributes of the other, so that neither can go stale."""
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _fused_module(module: nn.Module, slope: Function | None, backward: Function | None) -> Any:
    kind: Any = type(module)

    @functools.wraps(kind.forward)
    @_compat.never_compiled_alone
    def forward(self: _FusedModule, /, *args: Any, **kwargs: Any) -> Any:
        return call_fused(self._forward(), args, kwargs)

    members = {"forward": forward, "_rules": (slope, backward), "__module__": kind.__module__}
    return _sharing(type(kind)(f"Fused{kind.__name__}", (_FusedModule, kind), members), module)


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
    for name, given in [("the function", function), ("slope=", slope), ("backward=", backward)]:
        if given is not None and (not callable(given) or inspect.isclass(given)):
            raise TypeError(f"gradops.fuse: {name} must be a function or a module, but got {type(given).__name__}")
    if slope is not None and backward is not None:
        raise ValueError("gradops.fuse: give slope= or backward=, but not both")
    if function is None:
        return _maker(slope, backward)
    start()
    if isinstance(function, _FusedModule):
        return fuse(function._plain(), slope=slope, backward=backward) if slope or backward else function
    if isinstance(function, nn.Module):
        return _fused_module(function, slope, backward)
    return functools.update_wrapper(Fused(function, slope, backward), function, updated=())


fuse.__module__ = "gradops"  # a pickle then holds no private name

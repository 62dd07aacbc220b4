"""A fused module has the very attributes of the plain one, and a subclass of its class with another `forward`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradops import _compat
from gradops._fuse.call import call_fused
from gradops._fuse.derivatives import Function, for_torchscript, with_rule
from gradops._fuse.explain import explain


def _sharing(kind: type, module: nn.Module) -> Any:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def fused_module(
    module: nn.Module, slope: Function | None, backward: Function | None, fuse: Callable[[Any], Any]
) -> Any:
    """`fuse` fuses another module in the same way, and can be pickled."""
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"gradops.fuse: the forward of this {type(module).__name__} is not a method of its class. Fuse a function "
            "that calls the module"
        )

    def subclass_of(kind: Any) -> type:
        def plain_forward(self: nn.Module) -> Function:
            # A lazy module changes its class at its first call, and a parametrization does too.
            if type(module) is not kind and type(self) is fused and vars(self) is vars(module):
                object.__setattr__(self, "__class__", subclass_of(type(module)))
                return with_rule(functools.partial(type(module).forward, self), slope, backward)
            return with_rule(functools.partial(kind.forward, self), slope, backward)

        @functools.wraps(kind.forward)
        @_compat.never_compiled_alone
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return call_fused(plain_forward(self), args, kwargs)

        def set_attribute(self: nn.Module, name: str, value: Any) -> None:
            if name == "__class__" and not issubclass(value, fused):
                module.__class__, value = value if vars(self) is vars(module) else type(module), subclass_of(value)
            kind.__setattr__(self, name, value)

        def deep_copy(self: nn.Module, memo: dict[int, Any]) -> Any:
            if type(self) is fused:
                return fuse(copy.deepcopy(_sharing(kind, self), memo))
            twin = memo[id(self)] = object.__new__(type(self))
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin

        def reduce(self: nn.Module, protocol: int) -> Any:
            return (fuse, (_sharing(kind, self),)) if type(self) is fused else kind.__reduce_ex__(self, protocol)

        members: dict[str, Any] = {"forward": forward, "__setattr__": set_attribute}
        members |= {"__deepcopy__": deep_copy, "__reduce_ex__": reduce}
        members["__prepare_scriptable__"] = lambda self: for_torchscript(_sharing(kind, self), slope, backward)
        if not hasattr(module, "explain"):
            members["explain"] = lambda self, /, *args, **kwargs: explain(plain_forward(self), args, kwargs)
        fused: type = type(kind)(kind.__name__, (kind,), {**members, "__module__": kind.__module__})
        return fused

    return _sharing(subclass_of(type(module)), module)

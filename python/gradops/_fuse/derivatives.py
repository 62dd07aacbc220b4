"""Functions with derivatives of the user's own: `slope=` and `backward=`."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._extension import _C, ops
from gradops._fuse.call import call_fused

Function = Callable[..., Any]


class Rule:
    """A function, and a rule that takes the same arguments and gives a result for each tensor among them."""

    keyword: str

    def __init__(self, function: Function, rule: Function) -> None:
        self.function, self.rule = function, rule
        try:
            self.names = list(inspect.signature(function).parameters)
        except ValueError:  # most of torch's own functions have no signature
            self.names = []

    def places_of_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The positions and then the keywords of the tensors, in the order of the function's parameters."""
        places: list[Any] = [k for k, x in enumerate(args) if isinstance(x, Tensor)]
        if kwargs:
            names = [name for name in self.names if name in kwargs] + [
                name for name in kwargs if name not in self.names
            ]
            places += [name for name in names if isinstance(kwargs[name], Tensor)]
        return places

    def value(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        detached = {name: x.detach() if isinstance(x, Tensor) else x for name, x in kwargs.items()}
        value = self.function(*[x.detach() if isinstance(x, Tensor) else x for x in args], **detached)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            got = f"the type {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise TypeError(f"gradops.fuse: a function with {self.keyword} must return one float tensor, but got {got}")
        has_tangent = _compat.may_have_tangents() and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        if value.requires_grad or has_tangent:
            raise ValueError(
                f"gradops.fuse: a function with {self.keyword} reads a tensor that requires grad and is no argument of "
                "its own, so its gradient would be lost. Pass that tensor as an argument, outside any list"
            )
        return value

    def tensors_at(self, places: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        tensors = [kwargs[k] if isinstance(k, str) else args[k] for k in places]
        if any(x.is_complex() for x in tensors):
            raise TypeError(f"gradops.fuse: a function with {self.keyword} takes no complex tensors")
        return tensors

    def results(self, given: Any, count: int, may_be_numbers: bool) -> list[Any]:
        results = list(given) if isinstance(given, (tuple, list)) else [given]
        if len(results) != count:
            raise ValueError(
                f"gradops.fuse: {self.keyword} must return one result for each tensor argument, which makes {count}, "
                f"but returned {len(results)}. Give None for a tensor with no gradient"
            )
        for x in results:
            is_tensor = isinstance(x, Tensor) and not x.is_complex()
            if not (is_tensor or x is None or (may_be_numbers and isinstance(x, (int, float, numbers.Real)))):
                kinds = "real tensors, numbers or None" if may_be_numbers else "real tensors or None"
                got = f"the type {x.dtype}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
                raise TypeError(f"gradops.fuse: {self.keyword} must return {kinds}, but got {got}")
        return results


def _broadcasts_to(shape: torch.Size, whole: torch.Size) -> bool:
    return len(shape) <= len(whole) and all(a == b or a == 1 for a, b in zip(shape[::-1], whole[::-1], strict=False))


def with_rule(function: Function, slope: Function | None, backward: Function | None) -> Function:
    if slope is not None:
        return WithSlope(function, slope)
    return function if backward is None else WithBackward(function, backward)


def for_torchscript(plain: Any, slope: Function | None, backward: Function | None) -> Any:
    if slope is not None or backward is not None:
        raise NotImplementedError("gradops.fuse: torch.jit.script cannot compile slope= or backward=. Use torch.export")
    return plain


class WithSlope(Rule):
    """The result is a custom node of a graph, which every mode and every compiler already knows."""

    keyword = "slope="

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        value = self.value(args, kwargs)
        # A recorded program may be differentiated later.
        is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        is_recorded = is_recorded or (not is_dynamo_compiling() and _C.is_tracing())
        if not (torch.is_grad_enabled() or _compat.may_have_tangents() or is_recorded):
            return value
        tensors = self.tensors_at(self.places_of_tensors(args, kwargs), args, kwargs)
        partials = self.results(self.rule(*args, **kwargs), len(tensors), may_be_numbers=True)
        pairs = [(x, y) for x, y in zip(tensors, partials, strict=True) if y is not None and x.is_floating_point()]
        if not pairs:
            return value
        inputs, shape = [value, *[x for x, _ in pairs], *[y for _, y in pairs]], value.shape
        for k, x in enumerate(inputs):
            if k and isinstance(x, Tensor) and x.shape != shape and not _broadcasts_to(x.shape, shape):
                which = "a partial" if k > len(pairs) else "an argument"
                raise ValueError(
                    f"gradops.fuse: slope= is for elementwise functions, but {which} has the shape "
                    f"{list(x.shape)}, which does not broadcast to the result's {list(shape)}"
                )
        letters = "".join(["t" if isinstance(x, Tensor) else "n" for x in inputs])
        # An outer transform may differentiate the value unseen, through a tensor that is no argument. That gives NaN.
        words = [f"${k}" for k in range(len(inputs))]
        places = " ".join([words[0], *words[: len(pairs) + 1], str(math.nan), *words[len(pairs) + 1 :]])
        text = f"v1 {letters}; custom {places}; return ${len(inputs)}:{_TYPES[value.dtype]}"
        floats = [float(x) for x in inputs if not isinstance(x, Tensor)]
        result: Tensor = ops._graph.default([x for x in inputs if isinstance(x, Tensor)], floats, text)[0]
        return result


_TYPES = {getattr(torch, name): name for name in ["float16", "bfloat16", "float32", "float64"]}


class _Traced(torch.autograd.Function):
    """Takes the rule, the call without its tensors, the value, and the tensors. Dynamo refuses one with a jvp."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: "WithBackward", call: Any, value: Tensor, *tensors: Tensor) -> Tensor:
        return value.clone()  # it may be an argument itself. Within a run, a copy costs nothing

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.rule, context.call = inputs[:2]
        context.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = call_fused(context.rule.gradients, (context.call, grad, *context.saved_tensors), {})
        return None, None, grad * math.nan if context.needs_input_grad[2] else None, *gradients  # as for a slope


class _Eager(_Traced):
    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError(
            "gradops.fuse: a function with backward= has no forward mode. If its rule is linear in grad, give slope="
        )


class WithBackward(Rule):
    keyword = "backward="

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        places = self.places_of_tensors(args, kwargs)
        tensors = self.tensors_at(places, args, kwargs)
        others = [None if isinstance(x, Tensor) else x for x in args]
        call = places, others, {name: x for name, x in kwargs.items() if not isinstance(x, Tensor)}
        function = _Traced if is_dynamo_compiling() else _Eager
        result: Tensor = function.apply(self, call, self.value(args, kwargs), *tensors)
        return result

    def gradients(self, call: Any, grad: Tensor, *tensors: Tensor) -> list[Tensor | None]:
        places, others, options = call
        at = dict(zip(places, tensors, strict=True))
        named = {**options, **{k: x for k, x in at.items() if isinstance(k, str)}}
        given = self.rule(grad, *[at.get(k, x) for k, x in enumerate(others)], **named)
        gradients: list[Tensor | None] = []
        for x, y in zip(tensors, self.results(given, len(tensors), may_be_numbers=False), strict=True):
            if y is not None and not _broadcasts_to(x.shape, y.shape):
                raise ValueError(
                    f"gradops.fuse: backward= returned a gradient of the shape {list(y.shape)} for an argument of the "
                    f"shape {list(x.shape)}"
                )
            gradients.append(y.sum_to_size(x.shape).to(x.dtype) if y is not None and x.is_floating_point() else None)
        return gradients

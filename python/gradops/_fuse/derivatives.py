"""Functions with derivatives of the user's own: `slope=` and `backward=`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._extension import ops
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
        if value.requires_grad:
            raise ValueError(
                f"gradops.fuse: a function with {self.keyword} reads a tensor that requires grad and is none of its "
                "arguments, so its gradient would be lost. Pass that tensor as an argument, or detach it"
            )
        return value

    def results(self, given: Any, count: int, may_be_numbers: bool) -> list[Any]:
        results = list(given) if isinstance(given, (tuple, list)) else [given]
        if len(results) != count:
            raise ValueError(
                f"gradops.fuse: {self.keyword} must return one result for each tensor argument, which makes {count}, "
                f"but returned {len(results)}. Give None for a tensor with no gradient"
            )
        for x in results:
            is_tensor = isinstance(x, Tensor) and not x.is_complex()
            if not (is_tensor or x is None or (may_be_numbers and isinstance(x, (int, float)))):
                kinds = "real tensors, numbers or None" if may_be_numbers else "real tensors or None"
                got = f"the type {x.dtype}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
                raise TypeError(f"gradops.fuse: {self.keyword} must return {kinds}, but got {got}")
        return results


def _broadcasts_to(shape: torch.Size, whole: torch.Size) -> bool:
    return len(shape) <= len(whole) and all(a == b or a == 1 for a, b in zip(shape[::-1], whole[::-1], strict=False))


class WithSlope(Rule):
    """The result is a custom node of a graph, which every mode and every compiler already knows."""

    keyword = "slope="

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        value = self.value(args, kwargs)
        is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()  # to be differentiated later, perhaps
        if not (torch.is_grad_enabled() or _compat.may_have_tangents() or is_recorded):
            return value
        tensors = [kwargs[k] if isinstance(k, str) else args[k] for k in self.places_of_tensors(args, kwargs)]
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
        places = " ".join([f"${k}" for k in range(len(inputs))])
        text = f"v1 {letters}; custom {places}; return ${len(inputs)}:{_TYPES[value.dtype]}"
        numbers = [float(x) for x in inputs if not isinstance(x, Tensor)]
        result: Tensor = ops._graph.default([x for x in inputs if isinstance(x, Tensor)], numbers, text)[0]
        return result


_TYPES = {getattr(torch, name): name for name in ["float16", "bfloat16", "float32", "float64"]}


class _Traced(torch.autograd.Function):
    """Takes two functions of the tensors, and the tensors. Dynamo refuses a Function that has a jvp."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Function, gradients: Function, *tensors: Tensor) -> Tensor:
        result: Tensor = value(*tensors).clone()  # it may be an argument itself. Within a run, a copy costs nothing
        return result

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.gradients = inputs[1]
        context.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *call_fused(context.gradients, (grad, *context.saved_tensors), {})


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
        tensors = [kwargs[k] if isinstance(k, str) else args[k] for k in places]
        others = [None if isinstance(x, Tensor) else x for x in args]
        options = {name: x for name, x in kwargs.items() if not isinstance(x, Tensor)}
        has_grad_mode = torch.is_grad_enabled()

        def arguments(given: tuple[Tensor, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            at = dict(zip(places, given, strict=True))
            return tuple([at.get(k, x) for k, x in enumerate(others)]), {
                **options,
                **{k: x for k, x in at.items() if isinstance(k, str)},
            }

        def value(*given: Tensor) -> Tensor:
            with torch.set_grad_enabled(has_grad_mode):  # to find a tensor whose gradient would be lost
                return self.value(*arguments(given))

        def gradients(grad: Tensor, *given: Tensor) -> list[Tensor | None]:
            positional, named = arguments(given)
            results = self.results(self.rule(grad, *positional, **named), len(given), may_be_numbers=False)
            for x, y in zip(given, results, strict=True):
                if y is not None and not _broadcasts_to(x.shape, y.shape):
                    raise ValueError(
                        f"gradops.fuse: backward= returned a gradient of the shape {list(y.shape)} for an argument of "
                        f"the shape {list(x.shape)}"
                    )
            return [
                y if y is None else y.sum_to_size(x.shape).to(x.dtype) if x.is_floating_point() else None
                for x, y in zip(given, results, strict=True)
            ]

        result: Tensor = (_Traced if is_dynamo_compiling() else _Eager).apply(value, gradients, *tensors)
        return result

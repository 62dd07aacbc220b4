"""Makes the public `<op>_backward` of a forward function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import Operand, as_choices, as_tensors, binary_overload, clip_overload


def wrappers_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """The public functions that have the name of an op."""
    return {name: x for name, x in namespace.items() if inspect.isfunction(x) and name[0] != "_" and hasattr(ops, name)}


def backwards_of(forwards: dict[str, Any], module: str) -> dict[str, Any]:
    """Aliases share one."""
    backwards = {forward: _backward_of(forward, module) for forward in set(forwards.values())}
    return {f"{name}_backward": backwards[forward] for name, forward in forwards.items()}


def _backward_of(forward: Callable[..., Any], module: str) -> Callable[..., Any]:
    name = f"{forward.__name__}_backward"
    op, signature = getattr(ops, name), inspect.signature(forward)
    parameters = list(signature.parameters.values())
    defaults = {parameter.name: parameter.default for parameter in parameters}
    is_binary = hasattr(op, "Tensor_Scalar")
    has_bounds = hasattr(op, "Tensor")  # which may be numbers or tensors
    annotations = [parameter.annotation for parameter in parameters]
    is_ternary, is_choice = annotations == [Operand] * 3, annotations == [Tensor, Operand, Operand]

    def backward(grad: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *(kwargs.pop(key, default) for key, default in list(defaults.items())[len(args) :])]
        if kwargs or len(arguments) > len(defaults) or any(value is inspect.Parameter.empty for value in arguments):
            raise TypeError(f"{module}.{name} takes grad, {', '.join(defaults)}")
        if has_bounds:
            return _with_bounds(op, grad, *arguments)
        if is_ternary:
            return _of_tensors(op.default(grad, *as_tensors(*arguments)), arguments)
        if is_choice:
            return _of_tensors(op.default(grad, arguments[0], *as_choices(*arguments[1:])), arguments[1:])
        if isinstance(grad, (tuple, list)) and hasattr(op, "each"):
            return op.each(*grad, *arguments)
        overload = op.default
        if is_binary:
            overload, arguments[0], arguments[1] = binary_overload(op, arguments[0], arguments[1])
        gradients = overload(grad, *arguments)
        return gradients if not isinstance(gradients, list) else tuple(gradients) if gradients[1:] else gradients[0]

    grad = inspect.Parameter("grad", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Tensor)
    backward.__signature__ = inspect.Signature([grad, *parameters])  # type: ignore[attr-defined]
    backward.__name__ = backward.__qualname__ = name
    backward.__module__ = module
    backward.__doc__ = f"""`grad` times the derivative of `{forward.__name__}` at the other arguments.

    Returns one gradient for each tensor argument, in that argument's shape: a tensor, or a tuple of several.
    Where `grad` is zero the result is zero, even if the derivative is not finite. It is itself differentiable.
    """
    return backward


def _with_bounds(op: Any, grad: Tensor, x: Tensor, *bounds: object) -> Tensor | tuple[Tensor, ...]:
    overload, low, high = clip_overload(op, x, *bounds)
    gradients: Tensor | list[Tensor] = overload(grad, x, low, high)
    if isinstance(gradients, Tensor):
        return gradients
    return _of_tensors(gradients, [argument for argument in (x, *bounds) if argument is not None])


def _of_tensors(gradients: Sequence[Tensor], arguments: Sequence[object]) -> Tensor | tuple[Tensor, ...]:
    """Without the gradients of the arguments that were given as numbers."""
    kept = tuple(gradient for gradient, x in zip(gradients, arguments, strict=True) if isinstance(x, Tensor))
    return kept[0] if len(kept) == 1 else kept

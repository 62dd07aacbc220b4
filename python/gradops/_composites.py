"""Lets a mode see the ops inside torch's own Python functions.

Such a function first offers its whole call to the mode, which torch then turns off while it handles the call. A copy
of the function that makes no such offer can run with the mode back on.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

Composite = Callable[[TorchFunctionMode, Any, Any], Any]
_OFFERS = ["has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"]
_UNCHECKED = "_disable_side_effect_safety_checks_for_current_subtracer"
_WITH_ARITHMETIC = [
    F.gaussian_nll_loss,
    F.gumbel_softmax,
    F.local_response_norm,
    F.lp_pool1d,
    F.lp_pool2d,
    F.lp_pool3d,
    F.multilabel_soft_margin_loss,
    F.normalize,
    F.smooth_l1_loss,
    F.tanhshrink,
    F.triplet_margin_with_distance_loss,
]
# Checkpointing that a model implements itself runs the forward code again within these.
_BACKWARD_PASSES = [torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad]


def _change_stack(change: Callable[..., object], *arguments: object) -> None:
    """Within a checkpoint Dynamo refuses any side effect, even one that is undone."""
    if torch.compiler.is_dynamo_compiling() and hasattr(torch._dynamo.utils, _UNCHECKED):
        getattr(torch._dynamo.utils, _UNCHECKED)(change, *arguments)
    else:
        change(*arguments)


def _call_within(function: Callable[..., Any], mode: TorchFunctionMode, args: Any, kwargs: Any) -> Any:
    _change_stack(_push_mode, mode)
    try:
        return function(*args, **kwargs)
    finally:
        _change_stack(_pop_mode)


def _never(*arguments: object) -> bool:
    return False


def _without_offer(function: Any) -> Callable[..., Any]:
    # Dynamo would look the globals up in the module that `__name__` names.
    names = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    names.update(dict.fromkeys(_OFFERS, _never))
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _backward_pass(function: Any) -> Composite:
    copy = _without_offer(function)

    def run(mode: TorchFunctionMode, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it has its own treatment of these
            return function(*args, **kwargs)
        return _call_within(copy, mode, args, kwargs)

    return run


def _compiled_checkpoint(mode: TorchFunctionMode, args: Any, kwargs: Any) -> Any:
    """Dynamo turns a checkpoint into one op, whose first argument is the function."""

    def body(*inputs: Any, **options: Any) -> Any:
        return _call_within(args[0], mode, inputs, options)

    return tag_activation_checkpoint(body if torch.compiler.is_dynamo_compiling() else args[0], *args[1:], **kwargs)


COMPOSITES: dict[Any, Composite] = {
    **{function: partial(_call_within, _without_offer(function)) for function in _WITH_ARITHMETIC},
    **{function: _backward_pass(function) for function in _BACKWARD_PASSES},
    tag_activation_checkpoint: _compiled_checkpoint,
}

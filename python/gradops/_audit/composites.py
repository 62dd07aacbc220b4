"""Lets a mode see the ops inside torch's own Python functions.

Such a function first hands its whole call to the mode, which torch then turns off while it handles the call. A copy of
the function that never looks for a mode can run with the mode back on.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

WITH_ARITHMETIC = {
    F.gaussian_nll_loss,
    F.gumbel_softmax,
    F.local_response_norm,
    F.lp_pool1d,
    F.lp_pool2d,
    F.lp_pool3d,
    F.multilabel_soft_margin_loss,
    F.tanhshrink,
    F.triplet_margin_with_distance_loss,
}
# Hand-written checkpointing reruns the forward code inside these, so the mode must stay on there.
BACKWARD_PASSES = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_CHECKS_FOR_MODES = ["has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"]


@cache
def _blind_to_modes(function: Any) -> Callable[..., Any]:
    names = function.__globals__ | dict.fromkeys(_CHECKS_FOR_MODES, lambda *arguments: False)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def call_within(mode: TorchFunctionMode, function: Any, args: Any, kwargs: Any) -> Any:
    with mode:
        return _blind_to_modes(function)(*args, **kwargs)

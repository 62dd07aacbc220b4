"""Lets torch.onnx.export write standard ops. While it runs, the patch is off, and each op is translated."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch.overrides import TorchFunctionMode

from gradops import _compat
from gradops._after_import import after_import
from gradops._patch.switch import PATCHES


def register() -> None:
    for module, name in _compat.ONNX_EXPORTERS:
        after_import(module, partial(_wrap_exporter, module, name))


def _wrap_exporter(module: str, name: str) -> None:
    from gradops._integrations.onnx.calls import call_translation

    stock = getattr(sys.modules[module], name)

    @wraps(stock)
    def export(*args: Any, **kwargs: Any) -> Any:
        with PATCHES.switched_off(), _Translating(call_translation):
            return stock(*args, **kwargs)

    setattr(sys.modules[module], name, export)


class _Translating(TorchFunctionMode):
    def __init__(self, call_translation: Callable[..., Any]) -> None:
        self.call_translation = call_translation

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with PATCHES.switched_off():  # the model may have a block of its own
            if getattr(function, "__module__", None) == "torch._ops.gradops":
                return self.call_translation(function, args, kwargs or {})
            return function(*args, **(kwargs or {}))

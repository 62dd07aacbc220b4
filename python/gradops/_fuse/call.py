"""Calls a function with its elementwise ops deferred. csrc/ops/fuse/ does the work."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradops import _compat
from gradops._extension import _C
from gradops._patch import patch, switch


@_compat.constant_when_compiled  # the patch guards the graph on its settings
def _is_patched() -> bool:
    return bool(_C.settings_in_force())


@_compat.never_compiled_alone
def call_fused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return _C.call_fused(function, args, kwargs)
    if _is_patched():  # the compiler's back end fuses
        return function(*args, **kwargs)
    with patch():
        return function(*args, **kwargs)


@_compat.never_compiled_alone
def _run_backward(stock: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if _C.is_tracing():
        raise NotImplementedError("gradops.scan and gradops.find_root: their function cannot run a backward pass")
    if not _C.is_fusing():
        return stock(outputs, *args, **kwargs)

    def run() -> Any:
        for y in outputs:  # one that another thread has deferred is computed once it is asked for memory
            _compat.has_storage(y)
        return stock(outputs, *args, **kwargs)

    return _C.call_unfused("a backward pass", run)


@functools.cache
def _hook_into_torch() -> None:
    switch.start()
    _compat.wrap_backward_passes(_run_backward)
    _compat.let_higher_order_ops_skip("TESTING_ONLY_GenericWrapper")


@_compat.constant_when_compiled
def start() -> None:
    """Hooks into Python code of torch, once the first function is fused."""
    _hook_into_torch()

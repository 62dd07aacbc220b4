"""Shows the outputs of each backward pass to csrc/ops/singular/, which otherwise sees a node only from a later op."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradops import _compat
from gradops._extension import _C, ops


@_compat.never_compiled_alone
def _run_backward(stock: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    for y in outputs if _C.has_lasting_source() else ():
        if type(y) is Tensor:
            ops._watch.default(y)
    return stock(outputs, *args, **kwargs)


@_compat.never_compiled_alone
def watch() -> None:
    """Called from C++ at the first singular entry, which most programs never meet."""
    _compat.wrap_backward_passes(_run_backward)

"""torch.compile(backend="gradops"). pyproject.toml names `backend` as an entry point."""

from collections.abc import Callable
from typing import Any

import torch

from gradops import _compat
from gradops._after_import import after_import
from gradops._extension import _C
from gradops._fuse.call import start


def backend(graph: torch.fx.GraphModule, examples: object, **options: object) -> Callable[..., Any]:
    """Fuses what Dynamo has captured, at each call. Autograd sees the result as it sees eager code."""
    start()
    return lambda *inputs: _C.call_fused(graph.forward, inputs, {})


def register() -> None:
    """For a package that was built in place, and so has no entry point."""
    after_import("torch._dynamo", lambda: _compat.register_backend("gradops", backend))

"""Makes the `grad_fn` of gradops' results an instance of `torch.autograd.graph.Node`."""

from contextlib import suppress

import torch

from gradops import _compat
from gradops._extension import ops


def register() -> None:
    """torch gives all nodes of extensions one type, which has no name to import, and leaves it out."""
    # This runs at import, which no loss of a private part of torch may break.
    with suppress(AttributeError), _compat.unobserved(), torch.inference_mode(False), torch.enable_grad():
        result = ops.neg.default(torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True))
        torch.autograd.graph.Node.register(type(result.grad_fn))

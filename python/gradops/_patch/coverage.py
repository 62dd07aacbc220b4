"""Which tensors can run gradops' ops. csrc/ops/patch/coverage.cpp decides, and asks here about subclasses."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradops import _build_info, _compat

FLOATS = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_DEVICES = ("cpu", "meta", "cuda") if _build_info.CUDA else ("cpu", "meta")
_OF_COMPILERS = ("FakeTensor", "FunctionalTensor")


@_compat.never_compiled_alone
def accepts(tensors: Iterable[Tensor], may_be_sharded: bool) -> bool:
    """Declines a subclass with its own `__torch_dispatch__`, which knows only torch's ops, unless we support it."""
    shardings, are_distributed = set(), set()
    for tensor in tensors:
        x: Any = _compat.without_transforms(tensor)
        are_distributed.add(type(x).__name__ == "DTensor")
        if type(x).__name__ == "DTensor":
            if not may_be_sharded or any(placement.is_partial() for placement in x.placements):
                return False  # torch may compute these without gathering
            if not all(placement.is_replicate() for placement in x.placements):
                shardings.add((x.placements, x.ndim))
            x = _compat.local_tensor_of(x)
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not _is_known(x):
            return False
    return len(shardings) < 2 and len(are_distributed) < 2


def _is_known(x: Tensor) -> bool:
    return type(x).__name__ in (*_OF_COMPILERS, "AsyncCollectiveTensor")


def is_plain_float(x: Tensor) -> bool:
    """For the functions that are replaced in Python, where a subclass may also have its own `__torch_function__`."""
    return (
        (type(x) in (Tensor, torch.nn.Parameter) or type(x).__name__ in _OF_COMPILERS)
        and x.dtype in FLOATS
        and (torch.compiler.is_dynamo_compiling() or x.layout is torch.strided)  # Dynamo may refuse to read the layout
        and not x.is_nested
        and x.device.type in _DEVICES
    )

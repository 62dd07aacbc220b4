"""The batching rule of torch.func.vmap, the same for every op, since all broadcast from the right."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from gradops._extension import find_op, kernel_names

_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
_library = torch.library.Library("gradops", "FRAGMENT")


def _batched(name: str, overload: str, *arguments: Any) -> Any:
    """Calls the op once, with the batch dimension in front of the dimensions that broadcast."""
    level = _functorch.current_level()
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    rank = max(tensor.dim() for tensor in tensors)
    unwrapped, is_batched = list(arguments), False
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
        for k, argument in enumerate(arguments):
            value, dim = _functorch._unwrap_batched(argument, level) if isinstance(argument, Tensor) else (None, None)
            if value is None or dim is None:
                continue
            if argument.dim() == 0:  # with its batch dimension it would weigh more in type promotion
                value = value.to(_promoted_type(tensors))
            value = value.movedim(dim, 0)
            for _ in range(rank - argument.dim()):
                value = value.unsqueeze(1)
            unwrapped[k], is_batched = value, True
        result = find_op(name, overload)(*unwrapped)
    if not is_batched:
        return result
    if isinstance(result, Tensor):
        return _functorch._add_batch_dim(result, 0, level)
    return tuple(_functorch._add_batch_dim(output, 0, level) for output in result)


def _promoted_type(tensors: list[Tensor]) -> torch.dtype:
    def promote(a: Tensor, b: Tensor) -> Tensor:
        return torch.empty([1] * max(a.dim(), b.dim()), dtype=torch.result_type(a, b), device="meta")

    return reduce(promote, (torch.empty([1] * min(t.dim(), 1), dtype=t.dtype, device="meta") for t in tensors)).dtype


def register() -> None:
    # torch.library.register_vmap would do, at several times the cost for each call and at import.
    for name, overload in kernel_names():
        _library.impl(f"{name}.{overload}" if overload else name, partial(_batched, name, overload), "FuncTorchBatched")

"""The batching rule of torch.func.vmap. It is the same for every op, since all broadcast from the right."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradops import _compat
from gradops._extension import _C
from gradops._integrations.kernel_ops import Frame, overload_of

_library = torch.library.Library("gradops", "FRAGMENT")


def _batched(op: _C.Description, *arguments: Any) -> Any:
    """Calls the op once, with the batch dimension in front of the dimensions that broadcast."""
    level, frame = _compat.vmap_level(), Frame(op, arguments)
    tensors = {k: x for k, x in enumerate(arguments) if isinstance(x, Tensor)}
    shapes = op.operand_shapes
    ranks = {k: frame.rank(shapes[k], x.dim()) for k, x in tensors.items()}
    unwrapped, is_batched = list(arguments), False
    with _compat.below_vmap():
        for k, tensor in tensors.items():
            value, dim = _compat.unwrap_batched(tensor, level)
            if dim is None:
                continue
            if tensor.dim() == 0 and op.kind == "pointwise":  # with its batch dimension it would weigh more
                value = value.to(_promoted_type(list(tensors.values())))
            value = value.movedim(dim, 0)
            for _ in range(max(ranks.values()) - ranks[k]):
                value = value.unsqueeze(1)
            unwrapped[k], is_batched = value, True
        result = overload_of(op)(*unwrapped)
    if not is_batched:
        return result
    if isinstance(result, Tensor):
        return _compat.add_batch_dim(result, level)
    return tuple(_compat.add_batch_dim(output, level) for output in result)


def _promoted_type(tensors: list[Tensor]) -> torch.dtype:
    def promote(a: Tensor, b: Tensor) -> Tensor:
        return torch.empty([1] * max(a.dim(), b.dim()), dtype=torch.result_type(a, b), device="meta")

    return reduce(promote, (torch.empty([1] * min(t.dim(), 1), dtype=t.dtype, device="meta") for t in tensors)).dtype


def register() -> None:
    # torch.library.register_vmap would do, at several times the cost for each call and at import.
    for op in _C.kernel_ops():
        _library.impl(f"{op.name}.{op.overload}".rstrip("."), partial(_batched, op), "FuncTorchBatched")

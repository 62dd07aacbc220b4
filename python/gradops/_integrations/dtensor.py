"""Sharding rules, so that ops run on the shards of a DTensor. They load only once the user imports DTensor."""

from functools import partial
from typing import Any

from gradops import _compat
from gradops._after_import import after_import
from gradops._extension import _C, ops
from gradops._integrations.kernel_ops import BroadcastDims, overload_of


def _layouts(op: _C.Description, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the outputs and of the arguments with which the op needs no communication.

    Everything may be replicated, or split along one of the dimensions that broadcast, with operands of size 1
    there whole. A matrix or a row is never split: gathering it keeps the result exact.
    """
    from torch.distributed.tensor import Replicate, Shard

    broadcast = BroadcastDims(op, arguments)
    operands = {k: x for k, x in enumerate(arguments) if hasattr(x, "placements")}
    shapes = op.operand_shapes
    rank = max(broadcast.rank(shapes[k], x.ndim) for k, x in operands.items())

    def layout(placements: dict[int, Any], outputs: list[Any]) -> tuple[list[Any], list[Any]]:
        return outputs, [placements.get(k, Replicate()) if k in operands else None for k in range(len(arguments))]

    layouts = [layout({}, [Replicate()] * len(op.output_shapes))]
    given = [placement for x in operands.values() for placement in x.placements]
    for split in [Shard, *_compat.strided_shards_like(given)]:
        for position in (p for p in range(rank, 0, -1) if p not in broadcast.reduced):
            dims = {k: x.ndim - broadcast.own_position(shapes[k], position) for k, x in operands.items()}
            sizes = {k: operands[k].shape[dim] for k, dim in dims.items() if dim >= 0}
            whole = [k for k, size in sizes.items() if size != 1] or list(sizes)
            outputs = [split(broadcast.dims(s, rank) - broadcast.own_position(s, position)) for s in op.output_shapes]
            layouts.append(layout({k: split(dims[k]) for k in whole}, outputs))
    if op.is_linear_in_first:
        sums = {p for p in operands[0].placements if p.is_partial("sum") or p.is_partial("avg")}
        layouts += [layout({0: pending}, [pending] * len(op.output_shapes)) for pending in sums]
    return layouts


def _layouts_of_graph(tensors: list[Any], text: str) -> list[tuple[list[Any], list[Any]]]:
    """The same for `_graph`. A sum of floats along the dimension that is split is left pending."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    outputs, rank = _C.describe_graph(text).outputs, max(x.ndim for x in tensors)
    layouts: list[tuple[list[Any], list[Any]]] = [([Replicate()] * len(outputs), [Replicate()] * len(tensors))]
    for split in [Shard, *_compat.strided_shards_like(placement for x in tensors for placement in x.placements)]:
        for dim in range(-rank, 0):
            if any(dim in y.summed and not y.is_float for y in outputs):
                continue
            size = max((x.shape[dim] for x in tensors if x.ndim >= -dim), key=lambda size: size != 1)
            given = [split(x.ndim + dim) if x.ndim >= -dim and x.shape[dim] == size else Replicate() for x in tensors]
            results = [
                Partial() if dim in y.summed else split(rank + dim - sum(other < dim for other in y.dropped))
                for y in outputs
            ]
            layouts.append((results, given))
    return layouts


def _register_rules() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    _compat.register_sharding_of_lists(ops._graph.default, _layouts_of_graph)
    for op in _C.kernel_ops():
        if op.kind == "totals":  # these only ever see plain tensors
            continue
        overload = overload_of(op)
        register_sharding(overload)(partial(_layouts, op))
        if op.kind == "rows":
            _compat.key_sharding_on_arguments_from(overload, len(op.operand_shapes))
        if op.overload == "Scalar_Tensor":
            _compat.find_mesh_in_any_argument(overload)


def register() -> None:
    after_import("torch.distributed.tensor", _register_rules)

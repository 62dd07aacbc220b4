"""The private parts of torch that gradops uses from Python. None is touched until a function here is called."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C  # its stubs lack much of this

# torch.func


def vmap_level() -> int:
    return int(_C._functorch.current_level())


def below_vmap() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(
        _C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)
    )
    return guard


def unwrap_batched(x: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The tensor within, and its batch dimension at this level."""
    value, dim = _C._functorch._unwrap_batched(x, level)
    return value, dim


def add_batch_dim(x: Tensor, level: int) -> Tensor:
    batched: Tensor = _C._functorch._add_batch_dim(x, 0, level)
    return batched


# DTensor


def _sharding_propagator() -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher.sharding_propagator


def strided_shards_like(placements: Iterable[Any]) -> list[Callable[[int], Any]]:
    """For each kind of strided shard among these, the maker of one along any dimension."""
    from torch.distributed.tensor.placement_types import _StridedShard

    factors = {placement.split_factor for placement in placements if isinstance(placement, _StridedShard)}
    return [partial(_StridedShard, split_factor=factor) for factor in sorted(factors)]


def key_sharding_on_arguments_from(op: Any, first: int) -> None:
    """DTensor caches its choice of placements, and would leave these arguments out of the key."""
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    _sharding_propagator().op_to_schema_info[op] = RuntimeSchemaInfo(static_argnum=first)


def find_mesh_in_any_argument(op: Any) -> None:
    """torch 2.11 looks for the mesh in the first argument alone, which may be a number."""
    strategies = _sharding_propagator().op_strategy_funcs
    strategy = strategies[op]

    def with_mesh(schema: Any) -> Any:
        schema = copy.copy(schema)
        schema.get_mesh_from_args = lambda: next(x.mesh for x in schema.args_schema if hasattr(x, "mesh"))
        return strategy(schema)

    strategies[op] = with_mesh

"""Sharding rules, so that ops run on the shards of a DTensor. They load only once the user imports DTensor."""

import copy
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from gradops._extension import matrix_ops, pointwise_ops, reduction_ops

_DTENSOR = "torch.distributed.tensor"


def _register_rules() -> None:
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor.experimental import register_sharding

    def layouts(outputs: int, own_dims: int, reduces: bool, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        """Everything replicated, or split along one output dimension, with inputs that broadcast there whole.

        The last `own_dims` dimensions, which are those of a matrix, are never split. Nor are those that a reduction
        lists: gathering them keeps its result exact.
        """
        shapes = [x.shape[: x.ndim - own_dims] if isinstance(x, DTensorSpec) else None for x in arguments]
        output = torch.broadcast_shapes(*(shape for shape in shapes if shape is not None))

        def placement(shape: Sequence[int] | None, from_end: int) -> Any:
            if shape is None:
                return None
            is_split = 0 < from_end <= len(shape) and shape[-from_end] == output[-from_end]
            return Shard(len(shape) - from_end) if is_split else Replicate()

        return [
            ([placement(output, from_end)] * outputs, [placement(shape, from_end) for shape in shapes])
            for from_end in (0, *range(len(output), 0, -1))
            if not (reduces and -from_end in arguments[-1])
        ]

    propagator = DTensor._op_dispatcher.sharding_propagator
    for op in matrix_ops():
        register_sharding(op)(partial(layouts, len(op._schema.returns), 2, False))
    for op in reduction_ops():
        register_sharding(op)(partial(layouts, len(op._schema.returns), 0, True))
        # DTensor caches its choice, and would leave the list of dimensions out of the key.
        propagator.op_to_schema_info[op] = RuntimeSchemaInfo(static_argnum=len(op._schema.arguments) - 1)
    for op in pointwise_ops():
        register_sharding(op)(partial(layouts, len(op._schema.returns), 0, False))
        if op._overloadname == "Scalar_Tensor":
            strategies = propagator.op_strategy_funcs
            strategies[op] = partial(_with_mesh_of_any_argument, strategies[op])


def _with_mesh_of_any_argument(strategy: Any, schema: Any) -> Any:
    """torch 2.11 looks for the mesh in the first argument alone, which here may be a number."""
    schema = copy.copy(schema)
    schema.get_mesh_from_args = lambda: next(x.mesh for x in schema.args_schema if hasattr(x, "mesh"))
    return strategy(schema)


class _AfterImport:
    """An import hook that lets DTensor load as usual, and then registers the rules."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _DTENSOR or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _DTENSOR:  # a loader may serve other modules too
                _register_rules()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register() -> None:
    if _DTENSOR in sys.modules:
        _register_rules()
    else:
        sys.meta_path.insert(0, _AfterImport())

"""The graph that a call of an elementwise op computes. csrc/ops/graph/ makes and simplifies it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from gradops._extension import _C, ops

if TYPE_CHECKING:
    from torch._ops import OpOverload

RULES = {rule.name: rule for rule in _C.rules()}

# From all the arguments of a call to its graph, and the inputs of that.
GraphOfCall = Callable[[Sequence[Any]], tuple[_C.Graph, list[Any]]]


def elementwise_ops() -> Iterator[tuple["OpOverload", GraphOfCall]]:
    yield ops._graph.default, _of_graph_op
    for rule in RULES.values():
        for name, overload in rule.ops:
            full_name = f"{name}.{overload}" if overload else name
            yield getattr(getattr(ops, name), overload or "default"), partial(_of_rule_op, rule, full_name)


def needed_for(graph: _C.Graph, output: _C.GraphOutput) -> list[tuple[int, _C.GraphNode]]:
    """The nodes with their numbers, each after its arguments."""
    nodes, needed = graph.nodes, {output.node}
    for number in range(output.node, -1, -1):
        if number in needed:
            needed.update(nodes[number].arguments)
    return [(number, nodes[number]) for number in sorted(needed)]


def _of_rule_op(rule: _C.Rule, full_name: str, arguments: Sequence[Any]) -> tuple[_C.Graph, list[Any]]:
    count = len(arguments) - len(rule.parameters)
    inputs = [*arguments[:count]] + [
        if_none if x is None else choices.index(x) if choices else x
        for x, (if_none, choices) in zip(arguments[count:], rule.parameters, strict=True)
    ]
    return _C.describe_call(full_name, [float(x) if isinstance(x, int | float) else None for x in inputs]), inputs


def _of_graph_op(arguments: Sequence[Any]) -> tuple[_C.Graph, list[Any]]:
    tensors, numbers, graph = iter(arguments[0]), iter(arguments[1]), _C.describe_graph(arguments[2])
    return graph, [next(numbers if is_number else tensors) for is_number in graph.is_number]

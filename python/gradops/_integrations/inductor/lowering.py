"""Gives each elementwise op a lowering: a function that adds the nodes of the op's graph to Inductor's loops."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from gradops._extension import _C, ops
from gradops._integrations.inductor import compat, conditions, cpp, ptx
from gradops._integrations.inductor.graphs import RULES, GraphOfCall, elementwise_ops, needed_for
from gradops._integrations.kernel_ops import overload_of


def attach() -> None:
    """The lowerings come last, so that the ops stay opaque if Inductor lacks anything."""
    compat.add_to_cache_keys(lambda: f"{conditions.build_id()} {conditions.is_wanted()}")
    compat.spell_assembly_in_cpp("gradops::", cpp.call)
    compat.edit_cpp_kernels(cpp.with_includes)
    compat.compile_as_cpp_20("gradops::compiled::")
    compat.store_results(lambda template: template.startswith("gradops::"), cpp.is_costly)
    compat.unroll_cpp_loops(cpp.registers_for)
    all_ops = dict(elementwise_ops())
    row_ops = [overload_of(op) for op in _C.kernel_ops() if op.kind == "rows"]
    long_ops = {name for rule in RULES.values() if rule.stands_alone for name, _ in rule.ops}
    short_ops = [op for op in all_ops if op.overloadpacket.__name__ not in long_ops]
    compat.allow_recomputation(lambda: short_ops if conditions.is_wanted() else [], row_ops)
    for op, graph_of in all_ops.items():
        compat.set_lowering(op, partial(_lower, op, graph_of))
    for other in _C.kernel_ops():  # Inductor would otherwise compute a copy of an operand for each op that reads it
        if other.kind != "pointwise":
            compat.set_lowering(overload_of(other), lambda _: None)


def _lower(op: Any, graph_of: GraphOfCall, arguments: Sequence[Any]) -> Any:
    """The op's outputs, or None to call its kernel."""
    graph, inputs = graph_of(arguments)
    tensors = [x for x in inputs if compat.is_tensor(x)]
    device = max((x.get_device() for x in tensors), key=lambda device: device.type != "cpu")
    # A kernel takes symbols as integers.
    symbols = [symbol for x in inputs if isinstance(x, sympy.Basic) for symbol in x.free_symbols]
    is_graph_op, example = op is ops._graph.default, op(*map(_stand_in, arguments))  # it knows its rules of promotion
    dtypes = [x.dtype for x in ([example] if isinstance(example, torch.Tensor) else example)]
    is_long = any(node.rule and RULES[node.rule].stands_alone for node in graph.nodes)
    suits = (is_graph_op or dtypes[0].is_floating_point) and all(x.is_integer for x in symbols) and not is_long
    if not (suits and conditions.can_fuse(device)):
        return None
    is_double = graph.needs_double or torch.float64 in dtypes or (is_graph_op and _exceed_float32(tensors))
    computed = torch.float64 if is_double else torch.float32
    needed = [needed_for(graph, output) for output in graph.outputs]

    def compute(nodes: list[tuple[int, _C.GraphNode]], load: Callable[[Any], Any]) -> Any:
        values: dict[int, Any] = {}
        constants = {number: node.constant for number, node in nodes}
        for number, node in nodes:
            if node.rule:
                given = [values[x] for x in node.arguments]
                if RULES[node.rule].has_wide_parameter:
                    given.append(_number(_rounding_error(constants[node.arguments[-1]], computed), computed, device))
                values[number] = _emit(RULES[node.rule], node.grad_mask, given, computed, device)
            else:
                x = inputs[number] if node.constant is None else node.constant
                values[number] = load(x) if compat.is_tensor(x) else _number(x, computed, device)
        return values[nodes[-1][0]]

    for k, x in enumerate(inputs):  # Inductor sees one use of it, and would repeat a long expression for each output
        if compat.is_tensor(x):
            compat.note_uses(x, sum(k in dict(nodes) for nodes in needed))
    results = []
    for output, nodes, dtype in zip(graph.outputs, needed, dtypes, strict=True):
        terms = compat.pointwise(partial(compute, nodes), tensors, device, computed)
        results.append(compat.summed(terms, output.summed, output.dropped, dtype))
    return results if is_graph_op else results[0] if len(results) == 1 else tuple(results)


def _stand_in(x: Any) -> Any:
    if compat.is_tensor(x):
        return torch.empty([1] * len(x.get_size()), dtype=x.get_dtype(), device="meta")
    if isinstance(x, list | tuple):
        return list(map(_stand_in, x))
    return (1 if x.is_integer else 1.0) if isinstance(x, sympy.Basic) else x


def _exceed_float32(tensors: list[Any]) -> bool:
    """As GraphOp::opmath_type decides. A 0-d float64 counts only if no float has dimensions."""
    floats = [x for x in tensors if x.get_dtype().is_floating_point]
    has_double = any(x.get_dtype() == torch.float64 for x in [x for x in floats if x.get_size()] or floats)
    return has_double or any(not x.get_dtype().is_floating_point and x.get_dtype().itemsize > 2 for x in tensors)


def _rounding_error(x: Any, dtype: torch.dtype) -> Any:
    return 0 if dtype == torch.float64 else x - ctypes.c_float(x).value


def _number(x: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if device.type == "cpu" or not (isinstance(x, float) and x == 0 and math.copysign(1, x) < 0):
        return compat.number(x, dtype, device)
    # Triton makes every constant zero positive, and negates by subtracting from zero.
    text = f"neg.f{8 * dtype.itemsize} $0, $1;"
    return compat.assembly([compat.number(0, dtype, device)], text, ptx.constraints(1, dtype), dtype)


def _emit(rule: _C.Rule, grad_mask: int, values: list[Any], dtype: torch.dtype, device: torch.device) -> Any:
    # Triton may hold a constant or an index in another type than Inductor has noted. On the CPU these cost nothing,
    # but count: a node stands for several of torch's ops, and Inductor vectorises no loop with few ops for its loads.
    values = [compat.converted(value, dtype) for value in values]
    if device.type == "cpu":
        return compat.assembly(values, cpp.template_arguments(rule, grad_mask, dtype), None, dtype)
    text = ptx.assembly(rule.family, rule.index, grad_mask, dtype)
    return compat.assembly(values, text, ptx.constraints(len(values), dtype), dtype)

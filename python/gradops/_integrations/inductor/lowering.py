"""Gives each elementwise op a lowering: a function that adds the op's steps to Inductor's loops."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from gradops._extension import _C
from gradops._integrations.inductor import compat, conditions, cpp, ptx
from gradops._integrations.inductor.steps import RULES, Step, elementwise_ops
from gradops._integrations.kernel_ops import overload_of


def attach() -> None:
    """The lowerings come last, so that the ops stay opaque if Inductor lacks anything."""
    compat.add_to_cache_keys(lambda: f"{conditions.build_id()} {conditions.is_wanted()}")
    compat.spell_assembly_in_cpp("gradops::", cpp.call)
    compat.edit_cpp_kernels(cpp.with_includes)
    compat.compile_as_cpp_20("gradops::compiled::")
    compat.count_as_costly(cpp.is_costly)
    all_ops = dict(elementwise_ops(rule for rule in RULES.values() if not rule.stands_alone))
    row_ops = [overload_of(op) for op in _C.kernel_ops() if op.kind == "rows"]
    compat.allow_recomputation(lambda: all_ops if conditions.is_wanted() else [], row_ops)
    for op, steps_of in all_ops.items():
        compat.set_lowering(op, partial(_lower, op, steps_of))


def _lower(op: Any, steps_of: Callable[..., tuple[list[Step], list[Step]]], arguments: Sequence[Any]) -> Any:
    """The op's outputs, or None to call its kernel."""
    tensors = [x for x in arguments if compat.is_tensor(x)]
    device = max((x.get_device() for x in tensors), key=lambda device: device.type != "cpu")
    # A kernel takes symbols as integers.
    symbols = [symbol for x in arguments if isinstance(x, sympy.Basic) for symbol in x.free_symbols]
    dtype = _result_type(op, arguments)
    if not (dtype.is_floating_point and all(x.is_integer for x in symbols) and conditions.can_fuse(device)):
        return None
    steps, outputs = steps_of(arguments)
    is_double = dtype == torch.float64 or any(step.needs_double() for step in steps)
    computed = torch.float64 if is_double else torch.float32

    def compute(output: Step, load: Callable[[Any], Any]) -> Any:
        values: dict[int, Any] = {}

        def value_of(x: Any) -> Any:
            if id(x) not in values and isinstance(x, Step):
                values[id(x)] = _emit(x, list(map(value_of, _arguments_of(x, computed))), computed, device)
            elif id(x) not in values and compat.is_tensor(x):
                values[id(x)] = load(x)
            return values[id(x)] if id(x) in values else _number(x, computed, device)

        return value_of(output)

    for x in tensors:  # Inductor sees one use of it, and would repeat a long expression for each output
        compat.note_uses(x, sum(output.reads(x) for output in outputs))
    results = [compat.pointwise(partial(compute, output), tensors, device, computed, dtype) for output in outputs]
    return results[0] if len(results) == 1 else tuple(results)


def _result_type(op: Any, arguments: Sequence[Any]) -> torch.dtype:
    """The op itself knows its rules of promotion."""

    def stand_in(x: Any) -> Any:
        if compat.is_tensor(x):
            return torch.empty([1] * len(x.get_size()), dtype=x.get_dtype(), device="meta")
        return (1 if x.is_integer else 1.0) if isinstance(x, sympy.Basic) else x

    result = op(*map(stand_in, arguments))
    dtype: torch.dtype = (result[0] if isinstance(result, tuple) else result).dtype
    return dtype


def _arguments_of(step: Step, dtype: torch.dtype) -> list[Any]:
    arguments = [*step.read_inputs(), *step.parameters]
    if step.rule.has_wide_parameter:
        arguments.append(0 if dtype == torch.float64 else arguments[-1] - ctypes.c_float(arguments[-1]).value)
    return arguments


def _number(x: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if device.type == "cpu" or not (isinstance(x, float) and x == 0 and math.copysign(1, x) < 0):
        return compat.number(x, dtype, device)
    # Triton makes every constant zero positive, and negates by subtracting from zero.
    text = f"neg.f{8 * dtype.itemsize} $0, $1;"
    return compat.assembly([compat.number(0, dtype, device)], text, ptx.constraints(1, dtype), dtype)


def _emit(step: Step, values: list[Any], dtype: torch.dtype, device: torch.device) -> Any:
    # Triton may hold a constant or an index in another type than Inductor has noted. On the CPU these cost nothing,
    # but count: a step stands for several of torch's ops, and Inductor vectorises no loop with few ops for its loads.
    values = [compat.converted(value, dtype) for value in values]
    if device.type == "cpu":
        return compat.assembly(values, cpp.template_arguments(step, dtype), None, dtype)
    text = ptx.assembly(step.rule.family, step.rule.index, step.kind, dtype)
    return compat.assembly(values, text, ptx.constraints(len(values), dtype), dtype)

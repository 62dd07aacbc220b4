"""Finds the translation of an op under any of its names, and gives it its arguments."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradops._extension import _C
from gradops._integrations.onnx.translations import ELEMENTWISE, KEEP_INTEGERS, OTHERS

_RULES = {rule.name: rule for rule in _C.rules()}
_RULES |= {alias: rule for rule in _RULES.values() for alias in rule.aliases}


def call_translation(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given_name = op.__name__.partition(".")[0]
    declared = getattr(op, "default", op)._schema.arguments
    arguments = [*args, *(kwargs.get(x.name, x.default_value) for x in declared[len(args) :])]
    if given_name in OTHERS:
        return OTHERS[given_name](*arguments)
    name = given_name[1:].removesuffix("_if_safe") if given_name.endswith("_if_safe") else given_name.rstrip("_")
    rule = _RULES.get(name)
    translation = rule and ELEMENTWISE.get(rule.output_of or rule.name)
    if not (rule and translation):
        title = name.removeprefix("_matrices").lstrip("_")
        raise NotImplementedError(f"gradops.{title} cannot be exported, because ONNX has no translation of it")
    operands = _promoted(arguments[: rule.operand_count], rule.name in KEEP_INTEGERS)
    result = translation(*operands, *arguments[rule.operand_count :])
    overwrites = given_name.endswith("_") or (given_name.endswith("_if_safe") and _can_hold(arguments[0], result))
    return arguments[0].copy_(result) if overwrites else result


def _can_hold(x: Any, result: Tensor) -> bool:
    """The rule of gradops.inplace where no gradient is needed, as in an exported model."""
    if not isinstance(x, Tensor) or (x.requires_grad and x.is_leaf):
        return False
    return (x.dtype, x.shape) == (result.dtype, result.shape) and 0 not in x.stride()


def _promoted(operands: Sequence[Any], keeps_integers: bool) -> list[Tensor]:
    """ONNX's ops take tensors of one type."""
    tensor = next(x for x in operands if isinstance(x, Tensor))
    dtype = reduce(torch.promote_types, [torch.result_type(operands[0], x) for x in operands[1:]] or [tensor.dtype])
    if not (dtype.is_floating_point or keeps_integers):
        dtype = torch.get_default_dtype()
    return [x.to(dtype) if isinstance(x, Tensor) else tensor.new_full((), x, dtype=dtype) for x in operands]

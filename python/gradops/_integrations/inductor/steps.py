"""Turns a call of an elementwise op into steps, each of which is one pass of one rule with one output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from gradops._extension import _C, ops
from gradops._integrations.kernel_ops import overload_of

if TYPE_CHECKING:
    from torch._ops import OpOverload

RULES = {rule.name: rule for rule in _C.rules()}


@dataclass(frozen=True, eq=False)
class Step:
    rule: _C.Rule
    kind: int  # 0 for the value, or else the bit of the operand whose gradient it is
    inputs: Sequence[Any]  # the op's own arguments, numbers, or earlier steps
    parameters: Sequence[Any]

    def read_inputs(self) -> list[Any]:
        """The gradient stands in for an operand that the partial ignores, whose memory Inductor can then reuse."""
        if not self.kind:
            return list(self.inputs)
        (grad, *operands), reads = self.inputs, self.rule.reads[self.kind.bit_length() - 1]
        return [grad, *(x if reads >> k & 1 else grad for k, x in enumerate(operands))]

    def reads(self, tensor: Any) -> bool:
        return any(x.reads(tensor) if isinstance(x, Step) else x is tensor for x in self.read_inputs())

    def needs_double(self) -> bool:
        known = [x if isinstance(x, int | float) else 1 for x in self.parameters]
        return _C.rule_needs_double(self.rule.name, known)


def elementwise_ops(
    rules: Iterable[_C.Rule],
) -> Iterator[tuple["OpOverload", Callable[[Sequence[Any]], tuple[list[Step], list[Step]]]]]:
    """Each op, and a function from its arguments to all its steps, in order, and to those that are its outputs."""
    for rule in rules:
        for name, overload, kinds in rule.ops:
            yield getattr(getattr(ops, name), overload or "default"), partial(_of_rule, rule, kinds)
    for op in _C.kernel_ops():
        if op.name.startswith("_fused_"):
            yield overload_of(op), _of_formula


def _of_rule(rule: _C.Rule, kinds: int, arguments: Sequence[Any]) -> tuple[list[Step], list[Step]]:
    count = rule.operand_count + bool(kinds)
    inputs = list(arguments[:count])
    parameters = [
        if_none if x is None else choices.index(x) if choices else x
        for x, (if_none, choices) in zip(arguments[count:], rule.parameters, strict=True)
    ]
    if isinstance(inputs[-1], int | float) and (shortcut := _C.shortcut_of_rule(rule.name, inputs[-1])):
        rule, inputs = RULES[shortcut], inputs[:-1]
    if not kinds:
        rule = RULES[rule.output_of or rule.name]
    steps = [Step(rule, kind, inputs, parameters) for kind in [bit for bit in (1, 2, 4) if kinds & bit] or [0]]
    return steps, steps


def _of_formula(arguments: Sequence[Any]) -> tuple[list[Step], list[Step]]:
    """csrc/ops/pointwise/formula.h describes the text. The op has checked it."""
    values, (_, *lines, returned) = list(arguments[:-1]), arguments[-1].removesuffix(";").split(";")

    def read(word: str) -> Any:
        return values[int(word[1:])] if word[0] == "$" else float(word)

    for name, kind, *words in map(str.split, lines):
        given, count = list(map(read, words)), len(words) - len(RULES[name].parameters)
        values.append(Step(RULES[name], int(kind), given[:count], given[count:]))
    return values[len(arguments) - 1 :], list(map(read, returned.split()[1:]))

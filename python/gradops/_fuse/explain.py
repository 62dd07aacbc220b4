"""Prints what fuse made of one call."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from gradops._extension import _C
from gradops._scopes.sites import call_site

# Each with its precedence. `_times` is a product in which 0 times anything is 0.
_OPERATORS = {"_less": ("<", 0), "_less_equal": ("<=", 0), "_equal": ("==", 0), "add": ("+", 1), "sub": ("-", 1)}
_OPERATORS |= {"mul": ("*", 2), "_times": ("*", 2), "div": ("/", 2)}
_NAMES = {"_select": "where", "_abs_flat_at_nan": "abs", "_clip_between": "clamp", "_clip_min": "clamp_min"}
_NAMES |= {"_clip_max": "clamp_max"}
_ATOM, _LONGEST = 3, 60


def _call(node: _C.GraphNode, rule: _C.Rule, arguments: list[tuple[str, int]]) -> tuple[str, int]:
    def within(k: int, least: int) -> str:
        return arguments[k][0] if arguments[k][1] >= least else f"({arguments[k][0]})"

    name = _NAMES.get(rule.name, (rule.output_of or rule.name).lstrip("_"))
    if node.grad_mask:
        inside = ", ".join(text for text, _ in arguments[1:])
        marks = "'" if rule.operand_count == 1 else f"'{node.grad_mask.bit_length()}"
        return f"{within(0, 2)} * {name}{marks}({'value=' * bool(rule.output_of)}{inside})", 2
    if rule.name in _OPERATORS and all(text == "1" for text, _ in arguments[2:]):
        sign, precedence = _OPERATORS[rule.name]
        return f"{within(0, max(precedence, 1))} {sign} {within(1, precedence + 1)}", precedence
    if rule.name == "neg":
        return f"-{within(0, _ATOM)}", 2
    return f"{name}({', '.join(text for text, _ in arguments)})", _ATOM


def _formulas(graph: _C.Graph, inputs: list[str], outputs: list[str]) -> list[str]:
    """A part gets a line and a name of its own if it is long, or used twice."""
    rules = {rule.name: rule for rule in _C.rules()}
    uses = Counter(k for node in graph.nodes for k in node.arguments) + Counter(x.node for x in graph.outputs)
    texts, lines = [(name, _ATOM) for name in inputs], list[str]()
    for node in graph.nodes[len(inputs) :]:
        if node.rule is None:
            texts.append((f"{node.constant:.9g}", _ATOM))
            continue
        text = _call(node, rules[node.rule], [texts[k] for k in node.arguments])
        if uses[len(texts)] > 1 or len(text[0]) > _LONGEST:
            lines.append(f"t{len(lines)} = {text[0]}")
            text = f"t{len(lines) - 1}", _ATOM
        texts.append(text)
    for name, output in zip(outputs, graph.outputs, strict=True):
        formula = texts[output.node][0]
        lines.append(f"{name} = " + (f"sum({formula}, dim={sorted(output.summed)})" if output.summed else formula))
    return lines


def _describe(run: _C.FusedRun) -> list[str]:
    inputs = [f"x{k}" if x.number is None else f"{x.number:.9g}" for k, x in enumerate(run.inputs)]
    outputs = [f"y{k}" for k in range(len(run.outputs))]
    lines = [f"{name}: {x.type}{x.shape}" for name, x in zip(inputs, run.inputs, strict=True) if x.number is None]
    lines = [", ".join(lines), *_formulas(_C.describe_graph(run.graph), inputs, outputs)]
    given = [k for k, y in enumerate(run.outputs) if y.is_differentiated]
    if wanted := [k for k, x in enumerate(run.inputs) if x.is_differentiated]:
        gradients = _C.describe_gradients(run.graph, given, wanted)
        formulas = _formulas(gradients, [f"y{k}.grad" for k in given] + inputs, [f"x{k}.grad" for k in wanted])
        lines += ["backward:", *(f"  {line}" for line in formulas)]
    return [f"  {line}" for line in lines]


def explain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    lines: list[str] = []
    numbers: dict[str, int] = {}  # of the distinct runs

    def listen(settled: _C.Settlement) -> None:
        for run in settled.runs:
            if not run.graph:
                because = f", for the sake of {run.reason}" if run.reason else ""
                lines.append(f"{run.op.partition('::')[2]} runs on its own{because}")
            elif run.graph in numbers:
                lines.append(f"fused run {numbers[run.graph]} again")
            else:
                lines.extend([f"fused run {numbers.setdefault(run.graph, len(numbers) + 1)}", *_describe(run)])
        if settled.has_fallen_back:
            lines.append("the other elementwise ops ran one by one, because an entry is singular or out of range")
        if settled.cause and (settled.runs or settled.has_fallen_back):
            lines.append("ended by {} at {}:{}".format(settled.cause, *call_site()))

    _C.explain_fused(function, args, kwargs, listen)
    print("\n".join(lines) or "nothing was fused: there was no elementwise op on ordinary float tensors")

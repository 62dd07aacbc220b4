"""Hooks the autograd nodes of a call, to check the gradients that pass through them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradops import _compat
from gradops._audit import digits, singularities
from gradops._audit.call_record import CallRecord
from gradops._audit.formulas import Formula
from gradops._audit.gradients import check_finite
from gradops._audit.recording import Recording, is_finite, is_readable, numbers_of
from gradops._audit.remedies import for_hidden_call
from gradops._audit.values import check_masking
from gradops._compat import never_compiled_alone
from gradops._extension import _C
from gradops._scopes.sites import line_of_backward

_RECORD, _CULPRITS = "gradops.record", "gradops.culprits"  # keys in a node's metadata
Gradients = Sequence[Tensor | None]


def hook_new_nodes(record: CallRecord, results: Iterable[Tensor], first: int, formula: Formula | None = None) -> bool:
    """Hooks the call's nodes, whose numbers start at `first`. Each torch.func level has its own graph."""
    with _compat.without_torch_functions():
        layers = [_compat.layers_of(y) for y in results]
        outer = [y for y, *_ in layers if not _compat.is_traced(y)]
        inner = [y for _, *within in layers for y in within if not _compat.is_traced(y)]
    return _C.post_sentries(record, outer, inner, first, 0, formula)


def has_nodes(results: Iterable[Tensor]) -> bool:
    return any(y.grad_fn and not _compat.is_traced(y) for result in results for y in _compat.layers_of(result))


def records_of(numbers: Iterable[int], nodes: Iterable[Any]) -> list[CallRecord]:
    """The records of the nodes with these sequence numbers, found from `nodes` by walking through matches only."""
    wanted, pending, found = set(numbers), list(nodes), []
    while pending:
        node = pending.pop()
        if node is not None and _RECORD in node.metadata and _compat.number_of_node(node) in wanted:
            wanted.remove(_compat.number_of_node(node))
            found.append(node.metadata[_RECORD])
            pending += [edge for edge, _ in node.next_functions]
    return found


@lru_cache(maxsize=1024)
def _op_of(node_name: str) -> str:
    name = re.sub(r"^.*::|^Gradops|Backward\d*$", "", node_name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().removeprefix("linalg_")


def _record_of_hidden_call(node: Any, consumer: CallRecord) -> CallRecord:
    """A record for a call that no mode sees: a custom Function, or TorchScript.

    Its site is the line that uses the result, or for a user's custom Function its `backward`.
    """
    if isinstance(node, BackwardCFunction):
        function = _compat.function_of_node(node)
        site, name = line_of_backward(function), function.__name__
    else:
        site, name = None, _op_of(node.name())
    record = consumer.successor(Recording.named(name), site)
    record.nodes_to_run = 1
    if site is None:
        record.verdict.hint = for_hidden_call(name)
    return record


def _culprits_at(node: Any) -> "Counter[CallRecord] | None":
    """For each call that sent this node a non-finite gradient, the number of such edges. None at a leaf."""
    if node is None or not node.next_functions:
        return None
    culprits: Counter[CallRecord] = node.metadata.setdefault(_CULPRITS, Counter())
    return culprits


def _count_findings(record: CallRecord) -> int:
    """A checkpoint's node runs a nested backward pass, whose faults are not its own."""
    return sum(finding.count for finding in record.verdict.reports[0].findings)


@never_compiled_alone
def _judge_node(
    node: Any,
    record: CallRecord,
    output: int | None,
    formula: Formula | None,
    emitted: Gradients,
    incoming: Gradients,
    is_calm: bool,
    first_node: int,
    findings: int,
) -> None:
    """A sentry calls it after its node has run, unless all is calm and the gradient has no graph.

    `output` is the node's output that is the call's result. The last two arguments are from before the run.
    """
    next_order = record.of_gradient() if torch.is_grad_enabled() else None
    if next_order and is_calm:
        _C.post_sentries(next_order, emitted, (), first_node, 0, None)
    elif next_order:
        hook_new_nodes(next_order, (x for x in emitted if x is not None), first_node)
    if is_calm or (findings >= 0 and _count_findings(record) != findings):
        return
    with _compat.without_torch_functions():
        is_plain = all(x is None or is_readable(x) for x in (*emitted, *incoming))
    with _compat.unobserved():
        emitted, incoming = ([x if x is None else numbers_of(x) for x in xs] for xs in (emitted, incoming))
        grad = incoming[output] if is_plain and output is not None else None
        if not is_plain or (grad is not None and record.call.can_replay):
            record.grad = grad  # a batch of gradients, as in jacrev, is only checked for being finite
        results, given = ([x for x in xs if x is not None] for xs in (emitted, incoming))
        _follow(node, _judge(record, formula, grad, given, results), emitted)
        if next_order and (kink := singularities.kink_of(record)):
            next_order.if_differentiated, next_order.is_awake = kink, True


def _judge(
    record: CallRecord, formula: Formula | None, grad: Tensor | None, given: list[Tensor], results: list[Tensor]
) -> CallRecord | None:
    """Returns the call to blame for a non-finite gradient that this node made."""
    if record.if_differentiated and given:
        record.report(*record.if_differentiated)
    if grad is None:
        return check_finite(record, given, results)
    if formula:
        formula.judge(record, grad)
    check_masking(record, grad)
    singularities.keep_own_zeros(record, grad)
    culprit = check_finite(record, given, results)
    singularities.follow_zeros(record, results)
    digits.follow_pole(record, grad, results)
    digits.check_digits(record)
    return culprit


def _follow(node: Any, culprit: CallRecord | None, emitted: Gradients) -> None:
    """Tracks non-finite gradients through this node. Withdraws a call's finding once all of its are dropped."""
    arrived = node.metadata.get(_CULPRITS) or Counter()
    if not arrived and culprit is None:
        return
    edges = zip(node.next_functions, emitted, strict=True)
    onward = [_culprits_at(edge) for (edge, _), x in edges if x is not None and not is_finite(x)]
    for record in {*arrived, *([culprit] if culprit else [])}:
        record.bad_edges += len(onward) - arrived[record]
        for culprits in onward:
            if culprits is not None:
                culprits[record] += 1
        if record.bad_edges == 0:
            record.verdict.withdraw_if_of_gradient()
    arrived.clear()


_C.start_sentries(_record_of_hidden_call, _count_findings, _judge_node, _RECORD, _CULPRITS)

"""Hooks the autograd nodes of a call, to check the gradients that pass through them."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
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
running = SimpleNamespace(record=None)  # the call whose node has begun and not ended, in any of the engine's threads


def roots_of(results: Iterable[Tensor]) -> dict[Any, int | None]:
    """Maps each result's grad_fn to its output_nr. Each torch.func level has its own graph; inner ones map to None."""
    layers = [(y, depth) for result in results for depth, y in enumerate(_compat.layers_of(result))]
    return {y.grad_fn: None if depth else y.output_nr for y, depth in layers if y.grad_fn and not _compat.is_traced(y)}


def hook_new_nodes(
    record: CallRecord, output_of: dict[Any, int | None], first: int, formula: Formula | None = None
) -> None:
    """Hooks the call's nodes, whose sequence numbers start at `first`, and those of hidden calls that feed them."""
    last = _compat.next_node_number()
    pending = [(node, record) for node in output_of]
    while pending:
        node, consumer = pending.pop()
        if node is None or not node.next_functions:
            continue
        if _RECORD in node.metadata:
            if node.metadata[_RECORD] is not consumer:
                consumer.evidence.producers.append(node.metadata[_RECORD])
            continue
        if first <= _compat.number_of_node(node) < last:
            record.call.note_node(node.name())
            _Hooks(node, owner := record, output_of.get(node), formula)
        else:
            _Hooks(node, owner := _record_of_hidden_call(node, record), None, None)
        pending += [(edge, owner) for edge, _ in node.next_functions]
    if record.nodes_to_run == 0:
        record.release()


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


def _record_of_hidden_call(node: Any, consumer: CallRecord) -> CallRecord:
    """A record for a call that no mode sees: a custom Function, or TorchScript.

    Its site is the line that uses the result, or for a user's custom Function its `backward`.
    """
    site, name = None, re.sub(r"^.*::|^Gradops|Backward\d*$", "", node.name())
    if isinstance(node, BackwardCFunction):
        function = _compat.function_of_node(node)
        site, name = line_of_backward(function), function.__name__
    else:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().removeprefix("linalg_")
    record = consumer.successor(Recording.named(name), site)
    if site is None:
        record.verdict.hint = for_hidden_call(name)
    return record


def _culprits_at(node: Any) -> "Counter[CallRecord] | None":
    """For each call that sent this node a non-finite gradient, the number of such edges. None at a leaf."""
    if node is None or not node.next_functions:
        return None
    culprits: Counter[CallRecord] = node.metadata.setdefault(_CULPRITS, Counter())
    return culprits


class _Hooks:
    """The hooks on one node. They hold no node after it, which would keep the graph alive."""

    def __init__(self, node: Any, record: CallRecord, output: int | None, formula: Formula | None) -> None:
        self.record, self.output = record, output  # the node's output that is the call's result, if any
        self.formula = None if output is None else formula
        self.arrived, self.onward = _culprits_at(node), [_culprits_at(edge) for edge, _ in node.next_functions]
        self.may_nest = isinstance(node, BackwardCFunction)
        self.first_node = self.known = 0
        record.nodes_to_run += 1
        node.metadata[_RECORD] = record
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def _nested_findings(self) -> int:
        """Counts the findings so far. A checkpoint's node runs a nested backward pass, whose faults are not its own."""
        return sum(finding.count for finding in self.record.verdict.reports[0].findings) if self.may_nest else 0

    @never_compiled_alone
    def _before(self, incoming: object) -> None:
        running.record = self.record
        self.first_node, self.known = _compat.next_node_number(), self._nested_findings()

    @never_compiled_alone
    def _after(self, emitted: Gradients, incoming: Gradients) -> None:
        record, running.record = self.record, None
        with _compat.without_torch_functions():
            next_order = self._hook_next_order(emitted) if torch.is_grad_enabled() else None
            is_plain = all(x is None or is_readable(x) for x in (*emitted, *incoming))
        if self._nested_findings() == self.known:
            with _compat.unobserved():
                emitted, incoming = ([x if x is None else numbers_of(x) for x in xs] for xs in (emitted, incoming))
                self._follow(self._judge(emitted, incoming, is_plain), emitted)
                if next_order:
                    next_order.if_differentiated = singularities.kink_of(record)
        if not _compat.backward_keeps_graph():
            self.formula = None
            record.nodes_to_run -= 1
            if record.nodes_to_run == 0:
                record.release()
                _C.release_records()

    def _judge(self, emitted: Gradients, incoming: Gradients, is_plain: bool) -> CallRecord | None:
        """A batch of gradients, as in jacrev, is only checked for being finite."""
        record, grad = self.record, incoming[self.output] if is_plain and self.output is not None else None
        results, given = ([x for x in xs if x is not None] for xs in (emitted, incoming))
        if not is_plain or (grad is not None and record.call.can_replay):
            record.evidence.grad = grad
        if record.if_differentiated and given:
            record.report(*record.if_differentiated)
        if grad is None:
            return check_finite(record, given, results)
        if self.formula:
            self.formula.judge(record, grad)
        check_masking(record, grad)
        singularities.keep_own_zeros(record, grad)
        culprit = check_finite(record, given, results)
        singularities.follow_zeros(record, results)
        digits.follow_pole(record, grad, results)
        digits.check_digits(record)
        return culprit

    def _follow(self, culprit: CallRecord | None, emitted: Gradients) -> None:
        """Tracks non-finite gradients through this node. Withdraws a call's finding once all of its are dropped."""
        arrived = self.arrived or Counter()
        if not arrived and culprit is None:
            return
        onward = [at for at, x in zip(self.onward, emitted, strict=True) if x is not None and not is_finite(x)]
        for record in {*arrived, *([culprit] if culprit else [])}:
            record.bad_edges += len(onward) - arrived[record]
            for culprits in onward:
                if culprits is not None:
                    culprits[record] += 1
            if record.bad_edges == 0:
                record.verdict.withdraw_if_of_gradient()
        arrived.clear()

    def _hook_next_order(self, emitted: Gradients) -> CallRecord:
        """Under `create_graph`, hooks the gradient's new nodes, and attributes them to the line of the forward call."""
        call = copy.copy(self.record.call)
        call.forbid_replay()
        call.ran_on_gradops = call.is_direct
        successor = self.record.successor(call)
        hook_new_nodes(successor, roots_of(x for x in emitted if x is not None), self.first_node)
        return successor

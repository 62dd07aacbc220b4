"""Runs a call unchanged, and hooks the autograd nodes that it made."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from gradops import _compat
from gradops._audit.blame import Suspect
from gradops._audit.recording import (
    Recording,
    call_site,
    is_finite,
    is_in_library,
    is_plain,
    is_readable,
    overwrites,
    tensors_in,
)
from gradops._audit.report import Report
from gradops._compat import bare, never_compiled_alone

_SUSPECT, _CULPRITS = "gradops.suspect", "gradops.culprits"  # keys in a node's metadata
_origins = WeakIdKeyDictionary()  # the suspect that made the NaN or infinity in each living tensor


def watch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reports: Sequence[Report]) -> Any:
    inputs = list(tensors_in([args, list(kwargs.values())]))
    is_recording = torch.is_grad_enabled()
    with _compat.without_torch_functions():
        is_watched = all(map(is_plain, inputs)) and any(map(is_readable, inputs))
        in_graph = is_watched and is_recording and any(x.requires_grad for x in inputs)
    if not is_watched:
        return func(*args, **kwargs)

    with _compat.unobserved():
        call = Recording(func, args, kwargs, in_graph)
    first = _compat.next_node_number()
    result = func(*args, **kwargs)
    is_in_place = overwrites(func, args, kwargs)
    with _compat.without_torch_functions():
        outputs = [y for y in tensors_in([args[0] if is_in_place and result is None else result]) if is_readable(y)]
        if not outputs or "empty" in call.op or not (is_in_place or "out" in kwargs or _are_new(outputs, inputs)):
            return result
        suspect = Suspect.of(call, call_site(), reports)
        suspect.upstream = next((_origins[x] for x in inputs if x in _origins), None) if _origins else None
        roots = [(y.grad_fn, y.output_nr) for y in outputs if y.grad_fn is not None] if in_graph else []
    with _compat.unobserved():
        _trace_origins(suspect, inputs, outputs, bool(roots), is_in_place)
    _hook_new_nodes(suspect, roots, first)
    return result


def watch_roots(args: tuple[Any, ...], reports: Sequence[Report]) -> None:
    """Of a backward pass. A custom Function whose result is the loss has had no later call to find it."""
    with _compat.without_torch_functions():
        roots = [(y.grad_fn, y.output_nr) for y in tensors_in(args[:1]) if isinstance(y.grad_fn, BackwardCFunction)]
    caller = Suspect.of(Recording(None, (), {}, in_graph=False), call_site(), reports)
    _hook_new_nodes(caller, roots, _compat.next_node_number())


def _are_new(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    return any(all(y is not x for x in inputs) for y in outputs)


def _trace_origins(
    suspect: Suspect, inputs: list[Tensor], outputs: list[Tensor], in_graph: bool, is_in_place: bool
) -> None:
    bad = [y for y in outputs if not is_finite(bare(y))]
    has_bad_leaf = bool(bad) and any(
        x.is_leaf and x.requires_grad and not is_finite(bare(x)) for x in inputs if is_readable(x)
    )
    origin = suspect.origin_of(bare(bad[0]), in_graph, has_bad_leaf) if bad else None
    for y in outputs if _origins else []:
        _origins.pop(y, None)
    for y in bad if origin else []:
        _origins[y] = origin
        if is_in_place and y._base is not None:
            _origins[y._base] = origin


def _hook_new_nodes(suspect: Suspect, roots: Iterable[tuple[Any, int]], first: int) -> None:
    """Autograd numbers its nodes, so those of one call are the ones from `first` on."""
    output_of, last = dict(roots), _compat.next_node_number()
    pending = list(output_of)
    while pending:
        node = pending.pop()
        if node is None or not node.next_functions:
            continue
        if _SUSPECT in node.metadata:
            if node.metadata[_SUSPECT] is not suspect:
                suspect.evidence.producers.append(node.metadata[_SUSPECT])
        elif first <= _compat.number_of_node(node) < last:
            suspect.call.note_node(node.name())
            _Hooks(node, suspect, output_of.get(node))
            pending += [edge for edge, _ in node.next_functions]
        elif isinstance(node, BackwardCFunction):
            _Hooks(node, _suspect_of_custom_function(node, suspect), None)
            pending += [edge for edge, _ in node.next_functions if isinstance(edge, BackwardCFunction)]
    if suspect.nodes_to_run == 0:
        suspect.release()


def _suspect_of_custom_function(node: Any, consumer: Suspect) -> Suspect:
    """No mode sees a custom Function's call. Its place is its `backward`, or else the line that uses its result."""
    function = _compat.function_of_node(node)
    code = getattr(function.backward, "__code__", None)
    site = (code.co_filename, code.co_firstlineno) if code and not is_in_library(code.co_filename) else None
    return consumer.successor(Recording(function, (), {}, in_graph=False), site)


def _culprits_at(node: Any) -> "Counter[Suspect] | None":
    """Who spoiled the gradients that have reached a node, and on how many edges. None at a leaf."""
    if node is None or not node.next_functions:
        return None
    culprits: Counter[Suspect] = node.metadata.setdefault(_CULPRITS, Counter())
    return culprits


class _Hooks:
    """The hooks on one node. They hold no node, which would keep the graph alive."""

    def __init__(self, node: Any, suspect: Suspect, output: int | None) -> None:
        self.suspect, self.output = suspect, output  # the node's output that is the call's result, if any
        self.arrived, self.onward = _culprits_at(node), [_culprits_at(edge) for edge, _ in node.next_functions]
        self.may_nest = isinstance(node, BackwardCFunction)
        self.first_node = self.known = 0
        suspect.nodes_to_run += 1
        node.metadata[_SUSPECT] = suspect
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def _nested_findings(self) -> int:
        """A checkpoint runs a whole backward pass within its node, and only hands on what that has found."""
        return sum(finding.count for finding in self.suspect.verdict.reports[0].findings) if self.may_nest else 0

    @never_compiled_alone
    def _before(self, incoming: object) -> None:
        self.first_node, self.known = _compat.next_node_number(), self._nested_findings()

    @never_compiled_alone
    def _after(self, emitted: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        with _compat.without_torch_functions():
            if torch.is_grad_enabled():
                self._hook_next_order(emitted)
            is_watched = all(x is None or is_readable(x) for x in (*emitted, *incoming))
        if is_watched and self._nested_findings() == self.known:
            with _compat.unobserved():
                emitted, incoming = ([x if x is None else bare(x).detach() for x in xs] for xs in (emitted, incoming))
                self._follow(self._judge(emitted, incoming), emitted)
        if not _compat.backward_keeps_graph():
            self.suspect.nodes_to_run -= 1
            if self.suspect.nodes_to_run == 0:
                self.suspect.release()

    def _judge(self, emitted: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> Suspect | None:
        suspect, grad = self.suspect, None if self.output is None else incoming[self.output]
        results = [x for x in emitted if x is not None]
        if grad is not None:
            suspect.receive(grad)
        culprit = suspect.check_finite([x for x in incoming if x is not None], results)
        if grad is not None:
            suspect.check_singularity(results)
            suspect.check_digits()
        return culprit

    def _follow(self, culprit: Suspect | None, emitted: Sequence[Tensor | None]) -> None:
        """Follows bad gradients through this node, and acquits a call once all of its own have been dropped."""
        arrived = self.arrived or Counter()
        if not arrived and culprit is None:
            return
        onward = [at for at, x in zip(self.onward, emitted, strict=True) if x is not None and not is_finite(x)]
        for suspect in {*arrived, *([culprit] if culprit else [])}:
            suspect.bad_edges += len(onward) - arrived[suspect]
            for culprits in onward:
                if culprits is not None:
                    culprits[suspect] += 1
            if suspect.bad_edges == 0:
                suspect.verdict.withdraw_if_of_gradient()
        arrived.clear()

    def _hook_next_order(self, emitted: Sequence[Tensor | None]) -> None:
        """Under `create_graph`, the nodes of a gradient belong to the line of the forward call."""
        call = copy.copy(self.suspect.call)
        call.forbid_replay()
        call.ran_on_gradops = call.is_direct
        roots = [(x.grad_fn, x.output_nr) for x in emitted if x is not None]
        _hook_new_nodes(self.suspect.successor(call), roots, self.first_node)

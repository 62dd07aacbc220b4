"""Runs a call unchanged, and makes a CallRecord of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradops import _compat
from gradops._audit.call_record import CallRecord
from gradops._audit.formulas import Formula
from gradops._audit.gradients import problem_of
from gradops._audit.hooks import has_nodes, hook_new_nodes, records_of
from gradops._audit.recording import Recording, is_finite, is_plain, is_readable, numbers_of, overwrites, tensors_in
from gradops._audit.remedies import FOR_FORWARD_MODE, FOR_LOST_SIGHT
from gradops._audit.report import Problem, Report
from gradops._audit.traits import traits_of
from gradops._audit.values import check_dropped, origin_of
from gradops._compat import bare
from gradops._extension import _C
from gradops._patch.switch import PATCHES
from gradops._scopes.sites import calling_frames

_origins = WeakIdKeyDictionary()  # the record that made the NaN or infinity in each living tensor


def watch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reports: Sequence[Report]) -> Any:
    """Most calls look healthy at a glance, and then cost little more than the search for a non-finite entry."""
    traits = traits_of(func)
    is_in_place = (traits.overwrites or "inplace" in kwargs) and overwrites(func, args, kwargs)
    glance = _C.glance_at_arguments(args, kwargs, is_in_place, traits.can_replay, *traits.safe_range)
    if glance is None or (_origins.data and not _C.are_finite([args, *kwargs.values()])):
        return _watch_closely(func, args, kwargs, reports)
    in_graph, kept_args, kept_kwargs = glance
    if kept_args is None:
        return func(*args, **kwargs)
    first = _compat.next_node_number() if in_graph else 0
    result, observed = _run(func, args, kwargs, in_graph)
    results = args[0] if is_in_place and result is None else result
    if (observed is None or _is_harmless(observed, args)) and _C.are_finite(results):
        if not in_graph:
            return result
        record = CallRecord((func, _C.settings_in_force(), calling_frames(), reports), (kept_args, kept_kwargs))
        if _C.post_sentries(record, results, (), first, traits.concerns, None) or not traits.needs_derivative:
            return result
    with _compat.unobserved():
        call = Recording(func, kept_args, kept_kwargs, in_graph, PATCHES.in_force(), is_safe=True)
    _examine(call, args, kwargs, result, observed, first if in_graph else None, reports)
    return result


def _run(func: Any, args: Any, kwargs: Any, in_graph: bool) -> tuple[Any, _C.ObservedFormula | None]:
    """One line makes the call, since torch.jit.trace compares the lines of its runs."""
    if in_graph:
        _C.begin_observing()
    try:
        result = func(*args, **kwargs)
    finally:
        observed = _C.end_observing() if in_graph else None
    return result, observed


def _is_harmless(observed: _C.ObservedFormula, args: tuple[Any, ...]) -> bool:
    if observed.was_rewritten or observed.may_spoil_gradient:
        return False
    with _compat.without_torch_functions():
        return not any(x.is_awake for x in records_of(observed.nodes, [x.grad_fn for x in tensors_in(args)]))


def _watch_closely(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reports: Sequence[Report]) -> Any:
    inputs = list(tensors_in([args, list(kwargs.values())]))
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with _compat.without_torch_functions():
        is_watched = all(map(is_plain, inputs)) and any(map(is_readable, inputs))
        in_graph = is_recording and any(x.requires_grad for x in inputs)
    if not is_watched:
        return _watch_gradients_only(func, args, kwargs, reports) if is_recording else func(*args, **kwargs)
    with _compat.unobserved():
        call = Recording(func, args, kwargs, in_graph, PATCHES.in_force())
    first = _compat.next_node_number() if in_graph else None
    result, observed = _run(func, args, kwargs, in_graph)
    _examine(call, args, kwargs, result, observed, first, reports)
    return result


def _examine(
    call: Recording,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    observed: _C.ObservedFormula | None,
    first: int | None,
    reports: Sequence[Report],
) -> None:
    """After a call. `first` is the number of its first node, or None if it has no gradient."""
    inputs, in_graph = list(tensors_in([args, list(kwargs.values())])), first is not None
    is_in_place = overwrites(call.func, args, kwargs)
    with _compat.without_torch_functions():
        outputs = [y for y in tensors_in([args[0] if is_in_place and result is None else result]) if is_readable(y)]
        if not outputs or "empty" in call.op or not (is_in_place or "out" in kwargs or _are_new(outputs, inputs)):
            return
        record = CallRecord.here(call, reports)
        if _origins and (origins := [_origins[x] for x in inputs if x in _origins]):
            record.upstream = origins[0]
            others = [x for x in origins[1:] if x is not origins[0] and x.evidence.bad_entries is not None]
            origins[0].companions = [*origins[0].companions, *others]
        has_roots = in_graph and has_nodes(outputs)
        members = records_of(observed.nodes, [x.grad_fn for x in inputs]) if observed else []
    with _compat.unobserved():
        formula = _formula_of(observed, record, members, outputs) if observed and has_roots else None
        _trace_origins(record, inputs, outputs, has_roots, is_in_place)
        if in_graph and not has_roots:
            check_dropped(record, outputs)
    hook_new_nodes(record, outputs if has_roots else (), first or 0, formula)


def _formula_of(
    observed: _C.ObservedFormula, last: CallRecord, members: list[CallRecord], outputs: list[Tensor]
) -> Formula | None:
    """The formula to check, if it ran as written. A rewrite bypasses the members, so their findings are withdrawn."""
    if not observed.was_rewritten:
        return Formula(observed, members) if len(outputs) == 1 else None
    last.call.forbid_replay()
    if last.upstream in members and all(is_finite(bare(y)) for y in outputs):
        last.upstream = None
    for member in members:
        member.verdict.withdraw_proposal()
    return None


def _watch_gradients_only(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reports: Sequence[Report]) -> Any:
    """For a call on tensors that cannot be looked at entry by entry, as within vmap."""
    first = _compat.next_node_number()
    result = func(*args, **kwargs)
    with _compat.without_torch_functions():
        has_roots = has_nodes(tensors_in([result]))
    if has_roots:
        record = CallRecord.here(Recording(func, (), {}, False, PATCHES.in_force()), reports)
        hook_new_nodes(record, tensors_in([result]), first)
    return result


def watch_roots(args: tuple[Any, ...], reports: Sequence[Report]) -> None:
    """Hooks the roots of a backward pass. If a hidden call made the loss, no later call has found its nodes."""
    hook_new_nodes(CallRecord.here(Recording.named(""), reports), tensors_in(args[:1]), _compat.next_node_number())


def blame_missing_derivative(error: Exception) -> None:
    """torch names only its own kernel."""
    record = _C.take_running_record()
    if record and "derivative for" in str(error) and "not implemented" in str(error):
        record.verdict.advise(f"torch raised an error here, since it lacks this derivative of {record.call.op}")
        record.report(Problem.DROPPED, ())
        error.args = (f"{error}. gradops.audit: the forward call is at {':'.join(map(str, record.verdict.site))}",)


def check_results(args: tuple[Any, ...], returned: Any, reports: Sequence[Report], op: str = "backward") -> None:
    """A last check of gradients or tangents: reports a non-finite one that no finding accounts for."""
    silent = [report for report in reports if not report._has_bad_numbers()]
    if not silent:
        return
    given = _C.doubtful_gradients(args[0]) if returned is None else list(tensors_in([returned]))
    if _C.are_finite(given):
        return
    with _compat.unobserved():
        bad = [x for x in map(numbers_of, given) if x is not None and not is_finite(x)]
        if bad:
            record = CallRecord.here(Recording.named(op), silent)
            record.verdict.advise(FOR_LOST_SIGHT if op == "backward" else FOR_FORWARD_MODE)
            record.report(problem_of(bad), ())


def _are_new(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    return any(all(y is not x for x in inputs) for y in outputs)


def _trace_origins(
    record: CallRecord, inputs: list[Tensor], outputs: list[Tensor], in_graph: bool, is_in_place: bool
) -> None:
    bad = [y for y in outputs if not is_finite(bare(y))]
    has_bad_leaf = bool(bad) and any(
        x.is_leaf and x.requires_grad and not is_finite(bare(x)) for x in inputs if is_readable(x)
    )
    origin = origin_of(record, bare(bad[0]), in_graph, has_bad_leaf) if bad else None
    for y in outputs if _origins else []:
        _origins.pop(y, None)
    for y in bad if origin else []:
        _origins[y] = origin
        if is_in_place and (base := _compat.base_of(y)) is not None:
            _origins[base] = origin

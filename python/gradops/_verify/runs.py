"""One run of a loss, with the result of every op on record. It tells its State of all that it touches."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops import _compat
from gradops._audit.recording import tensors_in
from gradops._scopes.sites import Line, call_site, calling_frames, line_of
from gradops._verify.state import State

WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}
_DRAWS = (
    "rand randn randint randperm rand_like randn_like randint_like bernoulli binomial cauchy exponential geometric "
    "log_normal multinomial native_dropout normal poisson random uniform standard_gamma sample_dirichlet gamma_draw"
)


class _Op(NamedTuple):
    name: str
    written: list[tuple[int, str]]
    is_draw: bool
    is_view: bool
    reads_entries: bool


@cache
def _describe(func: Any) -> _Op:
    name, arguments = func.__name__.split(".")[0].strip("_"), _compat.arguments_of(func)
    # batch_norm does not declare its writes.
    written = [(k, x) for k, (x, is_written) in enumerate(arguments) if is_written or x.startswith("running_")]
    is_draw, is_view = name in _DRAWS.split(), func.is_view and name != "lift_fresh"
    return _Op(name, written, is_draw, is_view, not name.endswith("_like") and not name.startswith("new_"))


def _memory_of(x: Tensor) -> int:
    try:
        return x.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor, or a tangent of zeros
        return 0


def _has_numbers(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and not x.is_nested and _memory_of(x) != 0


def _is_spectral_norm() -> bool:
    """Its power iteration has no gradient, by design."""
    return any(frame.f_code.co_name in ("_power_method", "compute_weight") for frame, _ in traceback.walk_stack(None))


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.to(WIDER[x.dtype]) if x.dtype in WIDER else x
    if isinstance(x, list):
        return [_widened(item) for item in x]
    return WIDER.get(x, x) if isinstance(x, torch.dtype) else x


@dataclass(eq=False)
class Result:
    """One output of one op. Its key is the same in every run that takes the same path."""

    key: Hashable
    op: str
    site: Line
    called_from: Line | None
    value: Tensor
    made_for: Any  # the autograd node whose backward called the op, if the loss takes a derivative
    cut: "Result | None"  # where an operand that depends on the tensors lost its history
    edge: tuple[Any, int] | None = None  # its place in autograd's graph
    gradient: Tensor | None = None
    is_meant: bool = False  # as a cut


class Run(_compat.dispatch_mode_class()):  # type: ignore[misc]
    """With a `leader`, it computes in float64, and takes that run's random numbers."""

    def __init__(self, leader: "Run | None" = None) -> None:
        super().__init__()
        self.leader, self.has_same_draws = leader, True
        self.results: dict[Hashable, Result] = {}  # those that autograd knows
        self.state, self.epsilon = State(), 0.0  # that of the narrowest type
        self.read: set[Tensor] = set()  # of the tensors that were there before
        self._draws: dict[Hashable, Tensor] = {}
        self._counts: Counter[Hashable] = Counter()
        self._open: defaultdict[int, list[Result]] = defaultdict(list)  # by their memory, until that is written to
        self._made: dict[int, Tensor] = {}  # it keeps each address taken
        self._cuts: dict[Hashable, Result] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs, site = _describe(func), kwargs or {}, call_site()
        inputs = list(tensors_in([args, list(kwargs.values())]))
        written = list(tensors_in([args[k] if k < len(args) else kwargs.get(name) for k, name in op.written]))
        for x in inputs:
            if (memory := _memory_of(x)) and memory not in self._made and op.name != "lift_fresh":
                self.state.keep(x)
                self.read.add(x)
        for x in written:
            if x.numel() == 0 and x.layout is torch.strided:  # as an observer's buffer is, until its first call
                self.state.keep(x)
            self._before_write(x)
        if (generator := kwargs.get("generator")) is not None:
            self.state.generators.setdefault(generator, generator.get_state())
        if self.leader and not op.is_view and not any(x.dtype in WIDER for x in written):
            args, kwargs = [_widened(x) for x in args], {name: _widened(x) for name, x in kwargs.items()}
        returned = func(*args, **kwargs)

        self._counts[site, func] += 1
        key, outputs = (site, func, self._counts[site, func]), list(tensors_in([returned]))
        if op.is_draw:
            self._draw(key, outputs, args, has_mean=op.name == "normal" and not written and bool(inputs))
        for y in outputs if not (op.is_view or written) else []:
            self._made[_memory_of(y)] = y
        bases = [base for x in written if (base := _compat.base_of(x)) is not None]
        if numbers := [y for y in outputs + bases if _has_numbers(y)]:
            self._record(op, key, site, [x for x in inputs if _has_numbers(x)] if op.reads_entries else [], numbers)
        return returned

    def _record(self, op: _Op, key: Hashable, site: Line, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        def place_of(x: Tensor) -> Hashable:  # detach() makes another object after this mode has seen it
            return x.data_ptr(), x.shape, x.stride()

        cuts = [self._cuts.get(place_of(x)) for x in inputs if not x.requires_grad] if self._cuts else []
        cut, is_attached = next(filter(None, cuts), None), any(x.requires_grad for x in inputs)
        own, node = calling_frames()[1], _compat.running_node()
        called_from = own and line_of(own)
        for k, y in enumerate(outputs):
            result = Result((key, k), op.name, site, called_from, y, node, cut)
            self._open[_memory_of(y)].append(result)
            if is_attached and (op.name == "detach" or not torch.is_grad_enabled()):
                self._cuts[place_of(y)], result.is_meant = result, op.name == "mv" and _is_spectral_norm()
            elif cut and not is_attached:
                self._cuts[place_of(y)] = cut

    def _draw(self, key: Hashable, outputs: list[Tensor], args: Any, has_mean: bool) -> None:
        if has_mean:  # only the noise stays, so that sample() in place of rsample() shows
            mean, spread = args[0], args[1] if len(args) > 1 else 1
            noise = ((outputs[0] - mean) / spread).nan_to_num(0, 0, 0)
            self._draw(key, [noise], args, has_mean=False)
            if self.leader:
                outputs[0].copy_(mean + spread * noise)
        elif self.leader is None:
            self._draws[key] = outputs[-1].clone()
        elif (drawn := self.leader._draws.get(key)) is None or drawn.shape != outputs[-1].shape:
            self.has_same_draws = False
        else:
            outputs[-1].copy_(drawn)
            if len(outputs) == 2 and args[1] < 1:  # a GPU's dropout, with its mask
                outputs[0].copy_(args[0] * drawn / (1 - args[1]))

    def _before_write(self, x: Tensor) -> None:
        memory = _memory_of(x)
        if memory and memory not in self._made and memory not in self.state.memory:
            self.state.memory[memory] = x.untyped_storage(), x.untyped_storage().clone()
        for result in self._open.pop(memory, []):
            if self._close(result):
                result.value = result.value.clone()

    def _close(self, result: Result) -> bool:
        try:
            node = result.value.grad_fn
        except RuntimeError:  # a view that autograd would refuse, if it were used again
            return False
        if node is not None:
            result.edge, self.results[result.key] = (node, result.value.output_nr), result
            result.value, self.epsilon = result.value.detach(), max(self.epsilon, torch.finfo(result.value.dtype).eps)
        return node is not None

    def finish(self) -> None:
        for results in self._open.values():
            for result in results:
                self._close(result)
        self._open.clear()
        self._made, self._cuts = {}, {}

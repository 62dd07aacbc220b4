"""The record of one call in an audit: its place, its operands, and the means to differentiate it again."""

import enum
import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from gradops import _compat
from gradops._audit.traits import traits_of
from gradops._compat import bare, is_batched_or_functional
from gradops._extension import _C
from gradops._patch import patch
from gradops._patch.coverage import FLOATS
from gradops._patch.names import OPS

_MOVES = "getitem get view reshape flatten squeeze unsqueeze t transpose permute contiguous clone to float double half"
MOVES = frozenset(_MOVES.split())


class Slopes(enum.Enum):
    """Which derivatives a replay uses. Each value is the `only` argument of the patch that selects them."""

    STOCK = frozenset[str]()
    PATCHED = None
    EXACT = OPS


@cache
def _routing(slopes: Slopes) -> patch:
    return patch(only=slopes.value, exact_tails=slopes is Slopes.EXACT)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from tensors_in(value)


def is_plain(x: Tensor) -> bool:
    """Whether Python can look at its entries."""
    return not x.is_complex() and is_dense(x)


def is_dense(x: Tensor) -> bool:
    return (
        x.layout is torch.strided
        and not (x.is_meta or x.is_nested)
        and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not is_batched_or_functional(x)
        and not _C.has_lost_memory(bare(x))  # as FSDP leaves a weight
    )


def is_readable(x: Tensor) -> bool:
    return x.dtype in FLOATS and is_plain(x)


def numbers_of(x: Tensor) -> Tensor | None:
    """A plain tensor with the entries of a batch, a shard, or a sparse or complex tensor. None if there is no way."""
    x = _compat.without_transforms(x)
    x = _compat.local_tensor_of(x) if type(x).__name__ == "DTensor" else x
    x = x.detach().coalesce().values() if x.layout is torch.sparse_coo else x
    x = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() and is_dense(x) else x
    return x.detach() if is_readable(x) else None


def is_finite(x: Tensor) -> bool:
    return math.isfinite(x.sum()) or bool(x.isfinite().all())  # the sum is faster, but may itself overflow


def worst_entry(x: Tensor) -> Tensor:
    """The first non-finite entry, or the first entry if all are finite."""
    entries = x.detach().reshape(-1)
    return (entries if is_finite(entries) else entries[~entries.isfinite()])[:1].clone()


def anywhere(masks: Iterable[Tensor]) -> Tensor:
    return reduce(operator.or_, masks, torch.tensor(False))  # unlike logical_or, it lets a CPU scalar come first


def overwrites(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and (traits_of(func).overwrites or bool(kwargs.get("inplace")))


class Recording:
    """A call's function and arguments. Its tensors are detached, so the graph can hold it without a cycle."""

    def __init__(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], in_graph: bool, patch: str, is_safe: bool = False
    ) -> None:
        """`is_safe` says that the operands are within the op's safe range."""
        traits = traits_of(func)
        self.func, self.patch, self.op = func, patch, traits.op
        self.is_direct = self.ran_on_gradops = traits.is_direct
        self.can_replay, self.is_elementwise = in_graph and traits.can_replay, in_graph and traits.is_elementwise
        self.may_lose_digits = in_graph and traits.may_lose_digits and not is_safe
        self.wants_gradient: set[int] = set()
        overwritten = args[0] if overwrites(func, args, kwargs) else None
        self.args = [self._keep(x, overwritten) for x in args]
        self.kwargs = {key: self._keep(x, overwritten) for key, x in kwargs.items() if key != "out"}
        self.can_widen = any(x.dtype != torch.float64 for x in self.operands)

    @classmethod
    def named(cls, op: str) -> "Recording":
        """A recording with only a name, for a call that the mode did not see."""
        call = cls(None, (), {}, in_graph=False, patch="")
        call.op = op
        return call

    def _keep(self, x: Any, overwritten: object) -> Any:
        if isinstance(x, (tuple, list)) and any(tensor is not None for tensor in tensors_in(x)):
            return [self._keep(item, overwritten) for item in x]
        if not isinstance(x, Tensor):
            return x
        if x is overwritten and not self.can_replay:
            kept = worst_entry(bare(x)) if is_readable(x) else None
        else:  # a model may overwrite what torch's op does not save
            kept = bare(x).detach().clone() if x is overwritten or self.may_lose_digits else bare(x).detach()
        if x.requires_grad:
            self.wants_gradient.add(id(kept))
        return kept

    def note_node(self, name: str) -> None:
        """Takes the name of a node of gradops' that the call made."""
        self.ran_on_gradops = True
        self.may_lose_digits &= "FromOutput" in name  # these nodes use torch's formula for the slope

    def forbid_replay(self) -> None:
        self.can_replay = self.is_elementwise = self.may_lose_digits = False

    def release(self) -> None:
        self.args, self.kwargs = [], {}
        self.forbid_replay()

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def operands(self) -> list[Tensor]:
        return [x for x in tensors_in(self.arguments) if is_readable(x)]

    def has_finite_inputs(self) -> bool:
        given = [x for x in self.arguments if isinstance(x, float)]
        return all(map(math.isfinite, given)) and all(map(is_finite, self.operands))

    def has_nan_input(self) -> bool:
        return any(x.isnan().any() for x in self.operands)

    def bad_inputs(self) -> Tensor:
        """Of an elementwise call: where an input is not finite."""
        given = [torch.tensor(x, dtype=torch.float64) for x in self.arguments if isinstance(x, float)]
        return anywhere(~x.isfinite() for x in [*self.operands, *given])

    def sample(self, where: Tensor | None = None) -> tuple[float, ...]:
        """An elementwise call's inputs at the first place in a mask. For other calls, each tensor's worst entry."""
        if where is None or not self.is_elementwise:
            return tuple(float(worst_entry(x)) for x in self.operands if x.numel())
        index = tuple(where.nonzero()[0].tolist())
        inputs = [x for x in self.arguments if isinstance(x, (Tensor, numbers.Real)) and not isinstance(x, bool)]
        if getattr(self.func, "__name__", "") in ("__rpow__", "__rdiv__", "__rtruediv__", "__rmod__", "__rsub__"):
            inputs.reverse()
        return tuple(float(x.expand(where.shape)[index] if isinstance(x, Tensor) else x) for x in inputs)

    def value(self, slopes: Slopes) -> Tensor | None:
        """The result of the same call made afresh, which must draw no random numbers. None if it has several."""
        if not self.args:
            return None
        args = [x.clone() if isinstance(x, Tensor) else x for x in self.args]
        with _routing(slopes):
            result = self.func(*args, **self.kwargs)
        return result if isinstance(result, Tensor) else None

    def gradients(self, grad: Tensor, slopes: Slopes) -> list[Tensor] | None:
        """The gradients from a replay of the call, or None if it has none.

        For an elementwise call they have the shape of `grad`, before any sum over a broadcast dimension.
        """
        leaves = []

        def fresh(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            copy = x.to(grad.dtype) if x.is_floating_point() else x  # as autocast or promotion did
            copy = copy.to(grad.device).expand(grad.shape) if self.is_elementwise else copy
            if id(x) in self.wants_gradient:
                copy = copy.detach().requires_grad_()
                leaves.append(copy)
            return copy.clone()

        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            args, kwargs = tuple(map(fresh, self.args)), {key: fresh(x) for key, x in self.kwargs.items()}
            with _routing(slopes):
                result = self.func(*args, **kwargs)
            outputs = [y for y in tensors_in([result]) if y.requires_grad and y.shape == grad.shape]
            try:
                return list(torch.autograd.grad(outputs[-1], leaves, grad, materialize_grads=True)) if outputs else None
            except NotImplementedError:  # torch lacks a partial derivative, which the model did not need
                return None

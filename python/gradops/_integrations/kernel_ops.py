"""The ops that have kernels, as their descriptors in C++ describe them. All others are made of these."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradops._extension import _C, ops

if TYPE_CHECKING:
    from torch._ops import OpOverload


def overload_of(op: _C.Description) -> "OpOverload":
    found: OpOverload = getattr(getattr(ops, op.name), op.overload or "default")
    return found


class BroadcastDims:
    """The dimensions in which the tensors of a call broadcast. They are counted from the end, from 1."""

    def __init__(self, op: _C.Description, arguments: Sequence[Any]) -> None:
        count = len(op.operand_shapes)
        self.has_rows = op.kind == "rows"
        self.reduced = [-dim for dim in arguments[count]] if self.has_rows else []
        self.dropped = self.reduced if self.has_rows and not arguments[count + 1] else []

    def own_position(self, shape: str, position: int) -> int:
        """Where one of these dimensions is in a tensor whose slot has this shape, counted the same way."""
        if not self.has_rows:
            return position + len(shape)
        return position if shape else position - sum(dropped < position for dropped in self.dropped)

    def dims(self, shape: str, rank: int) -> int:
        """How many dimensions such a tensor has, if it spans `rank` of these."""
        return rank + len(shape) if not self.has_rows else rank if shape else rank - len(self.dropped)

    def rank(self, shape: str, dims: int) -> int:
        """The inverse of `dims`."""
        return dims - self.dims(shape, 0)

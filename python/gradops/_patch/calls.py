"""The count of the calls that a patch has routed, and of those that it has left to torch."""

from typing import NamedTuple

from gradops import _compat
from gradops._extension import _C

_NAMES = [op.name for op in _C.routed_ops()]
# In the order of `Fate` in csrc/ops/patch/routes/python.h, whose first is a routed call.
_REASONS = ["not chosen", "type, layout or device", "size, options or settings"]


class Count(NamedTuple):
    routed: int
    left: dict[str, int]  # to torch, by the reason


class Calls(dict[str, Count]):
    """By the name of the op, the most frequent first. It prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "gradops: the patch has met no call that it could route"
        width = max(2, *map(len, self))
        lines = [f"{'op':{width}}  {'routed':>9}  {'in torch':>9}  because of"]
        for name, (routed, left) in self.items():
            reasons = "; ".join(f"{reason} ({count})" for reason, count in left.items())
            lines.append(f"{name:{width}}  {routed:9}  {sum(left.values()):9}  {reasons}".rstrip())
        return "\n".join(lines)


def read(tally: _C.Tally) -> Calls:
    rows = zip(_NAMES, tally.counts(), strict=True)
    return Calls(
        (name, Count(routed, {reason: count for reason, count in zip(_REASONS, left, strict=True) if count}))
        for name, (routed, *left) in sorted(rows, key=lambda row: -sum(row[1]))
        if routed or any(left)
    )


@_compat.constant_when_compiled
def count(op: str, is_routed: bool) -> bool:
    """For the routes that are written in Python. Returns `is_routed`."""
    _C.count_python_call(_NAMES.index(op), is_routed)
    return is_routed

"""The names of the ops that the patch routes. The table is in csrc/ops/patch/."""

import difflib
from collections.abc import Iterable
from typing import Any

from gradops._extension import _C

_ROUTED = _C.routed_ops()
OPS = frozenset(op.name for op in _ROUTED)
DEFAULT_OPS = frozenset(op.name for op in _ROUTED if not op.is_only_on_request)
ELEMENTWISE = frozenset(op.name for op in _ROUTED if op.is_pointwise)


def _plain(name: str) -> str:
    return name.split(".")[0].strip("_").removeprefix("special_").removeprefix("linalg_")


def name_of(function: Any) -> str:
    """As a user would write it: `erf` for torch.special.erf, `add` for `__add__`, `tanh` for torch.ops.gradops.tanh."""
    return _plain(getattr(function, "__name__", type(function).__name__))


OP_NAMED = {_plain(name): op.name for op in _ROUTED for name in [op.name, *op.spellings.split()]}
OP_NAMED |= {f"i{name}": OP_NAMED[name] for name in ["add", "sub", "mul", "div", "truediv", "mod", "pow"]}  # operators


def ops_named(argument: str, names: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(names, (str, Iterable)):
        raise TypeError(f"gradops.patch: {argument} must be a name or several, but got {names!r}")
    ops = []
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"gradops.patch: {argument} takes names such as 'sqrt', but got {name!r}")
        if name not in OP_NAMED:
            close = difflib.get_close_matches(name, OP_NAMED, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"the routed ops are {', '.join(sorted(OPS))}"
            raise ValueError(f"gradops.patch: {argument} names {name!r}, which is not routed; {hint}")
        ops.append(OP_NAMED[name])
    return frozenset(ops)

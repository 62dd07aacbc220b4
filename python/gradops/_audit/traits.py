"""What the audit knows of a function before it sees any argument."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from gradops._patch.names import ELEMENTWISE, OP_NAMED, name_of

# Their slopes cannot lose digits, and differ from torch's only by the convention at a kink.
PIECEWISE_LINEAR = frozenset(
    {"add", "sub", "neg", "mul", "abs", "relu", "leaky_relu", "clip", "copysign", "mod", "rad2deg", "deg2rad"}
)
_POLES = "log log1p log2 log10 xlogy div reciprocal pow sqrt rsqrt atanh logit acos asin binary_cross_entropy"
POLES = frozenset(_POLES.split())
_MAY_OVERWRITE = "_if_safe"  # the ops behind gradops.inplace
_ZEROS, _ZEROS_OF_PRODUCT, _POLE, _REPLAY = 1, 2, 4, 8  # as in csrc/audit/sentries.cpp

# While all operands are 0 or within these magnitudes, torch's slope keeps half of its digits in float32, and needs no
# check. A slope from a rounded output needs 1 - y over 2^-10. The other bounds keep squares and powers in range.
_SAFE_RANGES = {
    "hypot atan2 norm": (2.0**-30, 2.0**30),
    "div reciprocal sqrt rsqrt pow log log2 log10": (2.0**-110, 2.0**30),
    "square sin cos atan asinh log1p": (0.0, 2.0**30),
    "exp sinh cosh softplus log_sigmoid silu logaddexp logsumexp": (0.0, 40.0),
    "sigmoid expm1 erf erfc": (0.0, 7.0),
    "tanh gelu": (0.0, 3.5),
    "asin acos": (0.0, 0.999),
}
SAFE_RANGE = {op: magnitudes for ops, magnitudes in _SAFE_RANGES.items() for op in ops.split()}


class Traits(NamedTuple):
    op: str
    is_direct: bool  # the model calls gradops itself
    overwrites: bool  # its first argument, as its name tells
    can_replay: bool  # running any other call again might draw random numbers
    is_elementwise: bool
    may_lose_digits: bool
    safe_range: tuple[float, float]
    needs_derivative: bool  # a float result with no gradient is a fault
    concerns: int  # of its sentries


@lru_cache(maxsize=4096)
def traits_of(func: Any) -> Traits:
    name, plain = getattr(func, "__name__", "").split(".")[0], name_of(func)
    is_direct = getattr(func, "namespace", None) == "gradops"
    has_route = not is_direct and not isinstance(func, type) and plain in OP_NAMED
    op = OP_NAMED[plain] if has_route else plain.removesuffix(_MAY_OVERWRITE)
    is_own_elementwise = is_direct and (op in ELEMENTWISE or torch.Tag.pointwise in getattr(func, "tags", ()))
    can_replay = op != "rsample" if has_route else is_own_elementwise
    is_elementwise = can_replay and (is_own_elementwise or op in ELEMENTWISE)
    is_smooth = is_elementwise and op not in PIECEWISE_LINEAR
    may_lose_digits = can_replay and not is_direct and (is_smooth or op in ("norm", "logsumexp", "det"))
    is_operator = name == "__setitem__" or (name.startswith("__i") and plain in OP_NAMED)
    return Traits(
        op,
        is_direct,
        is_operator or (name.endswith(("_", _MAY_OVERWRITE)) and not name.endswith("__")),
        can_replay,
        is_elementwise,
        may_lose_digits,
        SAFE_RANGE.get(op, (0.0, 0.0)) if may_lose_digits else (0.0, math.inf),
        _needs_derivative(getattr(func, "__name__", "")),
        _ZEROS * is_smooth | _ZEROS_OF_PRODUCT * (op == "mul") | _POLE * (op in POLES) | _REPLAY * can_replay,
    )


def _needs_derivative(name: str) -> bool:
    aten = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("_") else None
    return name.startswith("special_") or torch.Tag.pointwise in getattr(getattr(aten, "default", None), "tags", ())

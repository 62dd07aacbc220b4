"""Each op's value in those ops of torch that have an ONNX translation. The runtime decides how accurate they are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _softplus(x: Tensor, beta: float = 1) -> Tensor:
    return F.softplus(x) if beta == 1 else F.softplus(beta * x) / beta


def _is_negative(x: Tensor) -> Tensor:
    """ONNX cannot read a sign bit, but the reciprocal shows that of a zero."""
    return (x < 0) | (1 / x < 0)


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(_is_negative(y), -x.abs(), x.abs())


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    return large * torch.where(small == large, 2, 1 + (small / large) ** 2).sqrt()


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y) + F.softplus(torch.where(x == y, 0, -(x - y).abs()))


def _expm1(x: Tensor) -> Tensor:
    half = torch.tanh(x / 2)
    return torch.where(x.abs() < 1, 2 * half / (1 - half), x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of the sum (Goldberg, 1991)."""
    total = 1 + x
    return torch.where(total == 1, x, total.log() * torch.where(x > 1, 1, x / (total - 1)))


def _erfcx(x: Tensor) -> Tensor:
    """From 2, where 1 - erf has lost two digits, 12 terms of Laplace's continued fraction give six."""
    fraction = x
    for k in range(12, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x < 2, (x * x).exp() * (1 - x.erf()), 1 / (math.sqrt(math.pi) * fraction))


def _erfc(x: Tensor) -> Tensor:
    return torch.where(x < 2, 1 - x.erf(), (-x * x).exp() * _erfcx(x))


def _log_ndtr(x: Tensor) -> Tensor:
    z = x.abs() / math.sqrt(2)
    scaled = _erfcx(z) / 2
    return torch.where(x < 0, scaled.log() - z * z, _log1p(-scaled * (-z * z).exp()))


def _smooth_l1(x: Tensor, sigma: float) -> Tensor:
    return torch.where(x.abs() < sigma**-2, (sigma * x) ** 2 / 2, x.abs() - sigma**-2 / 2)


def _shift(x: Tensor, y: Tensor) -> Tensor:
    """ONNX shifts only unsigned integers."""
    if x.is_floating_point():
        return x * 2**y
    return torch.where(y < 0, (x - x % 2 ** y.abs()) // 2 ** y.abs(), x * 2 ** y.abs())


def _clip(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return x.clamp(low, high)


_OF_TORCH = "neg abs mul div square reciprocal sqrt rsqrt exp log log2 log10 sin cos tan asin acos atan atan2 sinh cosh"
_OF_TORCH += " tanh asinh acosh atanh relu sigmoid erf pow"
KEEP_INTEGERS = ("mod", "bitwise_left_shift", "bitwise_right_shift")

# By the name of a rule. The operands are tensors of one type.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _OF_TORCH.split()},
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "mod": torch.remainder,
    "copysign": _copysign,
    "rad2deg": lambda x: x * math.degrees(1),
    "deg2rad": lambda x: x * math.radians(1),
    "ldexp": _shift,
    "bitwise_left_shift": _shift,
    "bitwise_right_shift": lambda x, y: _shift(x, -y),
    "cbrt": lambda x: _copysign(x.abs() ** (1 / 3), x),
    "rcbrt": lambda x: _copysign(x.abs() ** (-1 / 3), x),
    "hypot": _hypot,
    "angle": lambda z: torch.where(z < 0, math.pi, torch.where(z.isnan(), z, 0)),
    "expm1": _expm1,
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "sinc": lambda x: torch.where(x == 0, 1, (math.pi * x).sin() / (math.pi * x)),
    "sqrt_with_gradeps": lambda x, _: x.sqrt(),
    "asin_with_gradeps": lambda x, _: x.asin(),
    "acos_with_gradeps": lambda x, _: x.acos(),
    "acosh_with_gradeps": lambda x, _: x.acosh(),
    "logit": lambda x: (x / (1 - x)).log(),
    "log1mexp": lambda x: torch.where(x > -1, (-_expm1(x)).log(), _log1p(-x.exp())),
    "log_cosh": lambda x: x.abs() + F.softplus(-2 * x.abs()) - math.log(2),
    "xlogy": lambda x, y: torch.where((x == 0) & ~y.isnan(), 0, x * y.log()),
    "leaky_relu": F.leaky_relu,
    "prelu": lambda x, weight: torch.where(x > 0, x, x * weight),
    "smooth_l1": _smooth_l1,
    "log_sigmoid": lambda x: -F.softplus(-x),
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + x.abs()),
    "mish": F.mish,
    "silu": F.silu,
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "log_ndtr": _log_ndtr,
    # A program that was exported under the patch has these.
    "_abs_flat_at_nan": torch.abs,
    "_copysign_flat_at_zero": torch.copysign,
    "_clip_flat_at_bounds": _clip,
    "_clip_min": torch.maximum,
    "_clip_max": torch.minimum,
    "_maximum": torch.maximum,
    "_minimum": torch.minimum,
    "_clip_between": torch.clamp,
    "_smooth_l1_loss": lambda x, y, sigma: _smooth_l1(x - y, sigma),
}


def _norm(x: Tensor, dim: Sequence[int] | None, keepdim: bool, _: object = None) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, 2, dim or None, keepdim)
    return length


def _normalize(x: Tensor, dim: Sequence[int], _: object = None, least_divisor: float = 0) -> Tensor:
    length = _norm(x, dim, True).clamp_min(least_divisor)
    return torch.where(length == 0, 0, x / length)


def _angle_between(u: Tensor, v: Tensor, dim: int) -> Tensor:
    """Kahan's formula."""
    u, v = (_normalize(x, [dim]) for x in torch.broadcast_tensors(u, v))
    angle = 2 * torch.atan(_norm(u - v, [dim], False) / _norm(u + v, [dim], False))
    return torch.where(_norm(u, [dim], False) * _norm(v, [dim], False) == 0, 0, angle)


def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    determinant = torch.linalg.det(a)
    return determinant.sign(), determinant.abs().log()


def _is_masked(x: Tensor, dim: int) -> Tensor:
    return x.amax(dim, keepdim=True) == -math.inf


def _softmax(x: Tensor, dim: int) -> Tensor:
    return x.softmax(dim).masked_fill(_is_masked(x, dim), 0)


def _cosine_similarity(u: Tensor, v: Tensor, dim: int) -> Tensor:
    return (_normalize(u, [dim]) * _normalize(v, [dim])).sum(dim).clamp(-1, 1)


_ROWS: dict[str, Callable[..., Tensor]] = {
    "norm": _norm,
    "normalize": _normalize,
    "logsumexp": lambda x, dim, keepdim, _=None: x.logsumexp(dim, keepdim),
    "softmax": lambda x, dims, *_: _softmax(x, dims[0]),
    "log_softmax": lambda x, dims, *_: x.log_softmax(dims[0]).masked_fill(_is_masked(x, dims[0]), -math.inf),
}

# By the name of an op, with its own arguments.
OTHERS: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "clamp": _clip,
    "norm": _norm,
    "normalize": lambda x, dim: _normalize(x, [dim]),
    "logsumexp": _ROWS["logsumexp"],
    "angle_between": _angle_between,
    "softmax": _softmax,
    "log_softmax": lambda x, dim: _ROWS["log_softmax"](x, [dim]),
    "logcumsumexp": torch.logcumsumexp,
    **{name: getattr(torch, name) for name in ["maximum", "minimum", "where", "masked_fill"]},
    **{f"{kind}_norm": getattr(F, f"{kind}_norm") for kind in ["layer", "rms", "group", "instance", "batch"]},
    "cosine_similarity": _cosine_similarity,
    "_cosine_similarity": torch.cosine_similarity,
    "cdist": lambda x, y: _norm(x.unsqueeze(-2) - y.unsqueeze(-3), [-1], False),
    "cross_entropy": F.cross_entropy,
    "binary_cross_entropy_with_logits": F.binary_cross_entropy_with_logits,
    "diag": torch.diag,
    "tril": torch.tril,
    "triu": torch.triu,
    "trace": lambda x: x.diagonal(0, -2, -1).sum(-1),
    "cross": lambda x, y, dim: torch.linalg.cross(*torch.broadcast_tensors(x, y), dim=dim),
    "matmul": torch.matmul,
    "det": torch.linalg.det,
    "slogdet": _slogdet,
    "_along": lambda x, name, dim, keepdim, option: _ROWS[name.removesuffix("_from_output")](x, dim, keepdim, option),
    **{f"_rows_{name}{suffix}": translation for name, translation in _ROWS.items() for suffix in ("", "_from_output")},
}

"""Differentiable Gamma(a, 1) draws, in float32 or wider."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import binary

Source = torch.Generator | None
_wide_blocks: list[None] = []


@contextlib.contextmanager
def drawn_in_float64() -> Iterator[None]:
    """Within it, a seed gives the same draws in every type."""
    _wide_blocks.append(None)
    try:
        yield
    finally:
        _wide_blocks.pop()


def standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    """As in torch, a draw that underflows becomes the smallest normal number, and has that number's slope."""
    draw = _draw(a, shape, "linear", generator)
    return binary(ops._gamma_path, a, draw.clamp_min(torch.finfo(draw.dtype).tiny))


def log_standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    return binary(ops._log_gamma_path, a, _draw(a, shape, "log", generator))


def dirichlet_log_weights(a: Tensor, shape: torch.Size, generator: Source, *, is_floored: bool) -> Tensor:
    """Their softmax along the last dimension is a draw. With `is_floored`, each is raised so that its share is normal.

    That gives such a share the slope of the smallest one, as in torch; without it the mean of log(share) would have
    more bias than in torch.
    """
    draws = _finite_log_draws(a, shape, generator)
    if is_floored:
        info = torch.finfo(draws.dtype)
        top = draws.amax(-1, keepdim=True) * (1 + info.eps)  # the factor keeps a gap below a huge negative number
        draws = draws.maximum(top + math.log(info.tiny))
    weights: Tensor = ops._rows_dirichlet_path.default(a.to(draws.dtype), draws, [-1], True)
    return weights


def beta_log_odds(pair: Tensor, shape: torch.Size, generator: Source, *, is_floored: bool) -> Tensor:
    """Their sigmoid is a draw. `is_floored` is as above, and also keeps 1 minus the draw from rounding to 0."""
    first, second = _finite_log_draws(pair, shape, generator).unbind(-1)
    odds, info = first - second, torch.finfo(first.dtype)
    if is_floored:
        odds = odds.clamp(math.log(info.tiny), -math.log(info.eps / 2))
    moving: Tensor = ops._beta_path.default(*pair.to(odds.dtype).unbind(-1), odds)
    return moving


def standard_normal(like: Tensor, generator: Source) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, **_keywords(generator))


def positive(draw: Tensor, dtype: torch.dtype) -> Tensor:
    """As in torch, the bound changes the value and not the slope."""
    draw = draw.to(dtype, copy=True)
    draw.detach().clamp_min_(torch.finfo(dtype).tiny)
    return draw


def exact_sigmoid(log_odds: Tensor) -> Tensor:
    """With the exact slope, whatever follows. A floored draw needs that, to stay unbiased near 1."""
    return ops._graph([log_odds], [], "v1 t; sigmoid 0 $0; return $1")[0]  # type: ignore[no-any-return]


def inside_unit(draw: Tensor, dtype: torch.dtype) -> Tensor:
    draw = positive(draw, dtype)
    draw.detach().clamp_max_(1 - torch.finfo(dtype).eps / 2)
    return draw


def _finite_log_draws(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    draws = _draw(a, shape, "log", generator)
    return draws.clamp_min(torch.finfo(draws.dtype).min / 2)


def _draw(a: Tensor, shape: torch.Size, space: str, generator: Source) -> Tensor:
    """The kernel is a pure function of consecutive counters, and only their start is random.

    That one number is an ordinary random op of torch, so seeding, checkpointing, vmap's randomness modes
    and the compilers treat a draw as they treat `torch.rand`.
    """
    if not a.is_floating_point():
        raise TypeError(f"gradops.distributions: a shape parameter must have a float type, but has {a.dtype}")
    count, keywords = shape.numel(), _keywords(generator)
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]  # TorchScript has no bit casts
    if a.itemsize == 8 or _wide_blocks or is_traced or (type(count) is int and count > 2**29):
        start = torch.randint(2**52, (), device=a.device, **keywords)  # counters under 2^53 are exact in float64
        counters = torch.arange(count, dtype=torch.float64, device=a.device).view(shape) + start
        return binary(ops._gamma_draw, a.detach(), counters, space).to(a.dtype if a.itemsize > 2 else torch.float32)
    # Two words, each with the bits of a normal float.
    start, high = torch.randint(2**23, 2**30, (2,), dtype=torch.int32, device=a.device, **keywords)
    low = torch.arange(count, dtype=torch.int32, device=a.device).view(shape) + start
    draw: Tensor = ops._single_gamma_draw.default(a.detach(), low.view(torch.float32), high.view(torch.float32), space)
    return draw


def _keywords(generator: Source) -> dict[str, Any]:
    """Naming a generator, even None, picks an overload that the compilers do not know as well."""
    return {} if generator is None else {"generator": generator}

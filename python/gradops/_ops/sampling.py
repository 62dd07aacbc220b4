"""Differentiable Gamma(a, 1) draws, in float32 or wider."""

import math
from typing import Any

import torch
from torch import Tensor

from gradops._extension import ops
from gradops._ops.calls import binary

Source = torch.Generator | None


def standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    """As in torch, a draw that underflows becomes the smallest normal number, and has that number's slope."""
    draw = _draw(a, shape, "linear", generator)
    return binary(ops._gamma_path, a, draw.clamp_min(torch.finfo(draw.dtype).tiny))


def log_standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    return binary(ops._log_gamma_path, a, _draw(a, shape, "log", generator))


def log_weights_of_shares(a: Tensor, shape: torch.Size, generator: Source, *, is_pair: bool = False) -> Tensor:
    """Log draws for a softmax along the last dimension. Each is raised, if need be, so that its share is normal.

    That gives such a share the slope of the smallest one, as in torch; without it the mean of log(share) would have
    more bias than in torch. The second share of a pair is read as 1 minus the first, so it must not round away there.
    """
    draws = _draw(a, shape, "log", generator)
    info = torch.finfo(draws.dtype)
    draws = draws.clamp_min(info.min / 2)
    top = draws.amax(-1, keepdim=True) * (1 + info.eps)  # the factor keeps a gap below a huge negative number
    floor = top + math.log(info.tiny)
    if is_pair:
        floor = torch.cat([floor, top + math.log(info.eps / 2)], -1)
    return binary(ops._log_gamma_path, a, draws.maximum(floor))


def standard_normal(like: Tensor, generator: Source) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, **_keywords(generator))


def positive(draw: Tensor, dtype: torch.dtype) -> Tensor:
    """As in torch, the bound changes the value and not the slope."""
    draw = draw.to(dtype, copy=True)
    draw.detach().clamp_min_(torch.finfo(dtype).tiny)
    return draw


def inside_unit(draw: Tensor, dtype: torch.dtype) -> Tensor:
    draw = positive(draw, dtype)
    draw.detach().clamp_max_(1 - torch.finfo(dtype).eps / 2)
    return draw


def _draw(a: Tensor, shape: torch.Size, space: str, generator: Source) -> Tensor:
    """The kernel is a pure function of consecutive counters, and only their start is random.

    That one number is an ordinary random op of torch, so seeding, checkpointing, vmap's randomness modes
    and the compilers treat a draw as they treat `torch.rand`. Counters under 2^53 are exact in float64.
    """
    if not a.is_floating_point():
        raise TypeError(f"gradops.distributions: a shape parameter must have a float type, but has {a.dtype}")
    start = torch.randint(2**52, (), device=a.device, **_keywords(generator))
    counters = torch.arange(shape.numel(), dtype=torch.float64, device=a.device).view(shape) + start
    return binary(ops._gamma_draw, a.detach(), counters, space).to(torch.promote_types(a.dtype, torch.float32))


def _keywords(generator: Source) -> dict[str, Any]:
    """Naming a generator, even None, picks an overload that the compilers do not know as well."""
    return {} if generator is None else {"generator": generator}

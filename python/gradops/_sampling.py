"""Differentiable Gamma(a, 1) draws, in float32 or wider."""

from typing import Any

import torch
from torch import Tensor

from gradops._activations import clip
from gradops._calls import binary
from gradops._extension import ops

Source = torch.Generator | None


def standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    return binary(ops._gamma_path, a, _draw(a, shape, "linear", generator))


def log_standard_gamma(a: Tensor, shape: torch.Size, generator: Source) -> Tensor:
    return binary(ops._log_gamma_path, a, _draw(a, shape, "log", generator))


def standard_normal(like: Tensor, generator: Source) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, **_keywords(generator))


def positive(draw: Tensor, dtype: torch.dtype) -> Tensor:
    return clip(draw, torch.finfo(dtype).tiny).to(dtype)


def inside_unit(draw: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return clip(draw, info.tiny, 1 - info.eps / 2).to(dtype)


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

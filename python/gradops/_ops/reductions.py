"""Fused reductions. None overflows or underflows on the way, and their sums stay accurate at any length."""

from collections.abc import Sequence

from torch import SymInt, Tensor

from gradops._extension import ops
from gradops._ops.calls import unary


def _listed(dim: object) -> object:
    """The dispatcher takes an int for a list of one, but not the symbolic int that torch.compile may make of it."""
    return [dim] if isinstance(dim, int | SymInt) else dim


def norm(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """The Euclidean length over the dimensions `dim`, or over all. Gradient: `x / norm(x)`.

    At the zero vector, the value and every derivative are 0.
    """
    return unary(ops.norm, x, _listed(dim), keepdim)


def normalize(x: Tensor, dim: int = -1) -> Tensor:
    """`y = x / norm(x)` along `dim`. Jacobian: `(I - y y^T) / norm(x)`.

    At the zero vector, the value and every derivative are 0.
    """
    return unary(ops.normalize, x, dim)


def logsumexp(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`ln sum(e^x)` over the dimensions `dim`. Gradient: the softmax of `x`.

    As in `logaddexp`, equal infinities share the gradient: a row of `n` times `-inf` gives `-inf`, and `1 / n` each.
    """
    return unary(ops.logsumexp, x, _listed(dim), keepdim)


def angle_between(u: Tensor, v: Tensor, dim: int = -1) -> Tensor:
    """The angle in [0, pi] between the vectors along `dim` of the broadcast shape, accurate even if it is tiny.

    The gradient in `u` has the length `1 / norm(u)` and points away from `v`; likewise in `v`. Where the vectors are
    parallel or opposite, every derivative is 0. If either is zero, so is the angle.
    """
    return unary(ops.angle_between, u, v, dim)

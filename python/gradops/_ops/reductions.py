"""Fused reductions. None overflows or underflows on the way, and their sums stay accurate at any length."""

from collections.abc import Sequence

from torch import SymInt, Tensor

from gradops._extension import ops
from gradops._ops.calls import call


def _listed(dim: object) -> object:
    """The dispatcher takes an int for a list of one, but not the symbolic int that torch.compile may make of it."""
    return [dim] if isinstance(dim, int | SymInt) else dim


def norm(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """The Euclidean length over the dimensions `dim`, or over all. Gradient: `x / norm(x)`.

    At the zero vector, the value and every derivative are 0.
    """
    return call(ops.norm, x, _listed(dim), keepdim)


def normalize(x: Tensor, dim: int = -1) -> Tensor:
    """`y = x / norm(x)` along `dim`. Jacobian: `(I - y y^T) / norm(x)`.

    At the zero vector, the value and every derivative are 0.
    """
    return call(ops.normalize, x, dim)


def logsumexp(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`ln sum(e^x)` over the dimensions `dim`. Gradient: the softmax of `x`.

    As in `logaddexp`, equal infinities share the gradient: a row of `n` times `-inf` gives `-inf`, and `1 / n` each.
    """
    return call(ops.logsumexp, x, _listed(dim), keepdim)


def angle_between(u: Tensor, v: Tensor, dim: int = -1) -> Tensor:
    """The angle in [0, pi] between the vectors along `dim` of the broadcast shape, accurate even if it is tiny.

    The gradient in `u` has the length `1 / norm(u)` and points away from `v`; likewise in `v`. Where the vectors are
    parallel or opposite, every derivative is 0. If either is zero, so is the angle.
    """
    return call(ops.angle_between, u, v, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`p = e^x / sum(e^x)` along `dim`. Gradient: `p (G - p . G)`, accurate at the largest entry too.

    A row of `-inf` gives zeros and a zero gradient. Equal entries of `inf` share. If later code may divide by the
    rounded `1 - p`, the gradient is torch's, which cancels that rounding.
    """
    return call(ops.softmax, x, dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`x - logsumexp(x)` along `dim`, accurate at the largest entry too. Gradient: `G - softmax(x) sum(G)`.

    A row of `-inf` gives `-inf` and a zero gradient.
    """
    return call(ops.log_softmax, x, dim)


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """The `logsumexp` of each element and those before it along `dim`. Its derivatives hold at any spread of `x`."""
    return call(ops.logcumsumexp, x, dim)


def cumprod(x: Tensor, dim: int) -> Tensor:
    """The product of each element and those before it along `dim`.

    A partial product may underflow or overflow and come back. Every derivative is right there, and at a zero.
    """
    return call(ops.cumprod, x, dim)


def cosine_similarity(u: Tensor, v: Tensor, dim: int = -1) -> Tensor:
    """`u . v / (norm(u) norm(v))` along `dim` of the broadcast shape, within [-1, 1] and with no `eps`.

    If either vector is zero, the value and every derivative are 0.
    """
    return call(ops.cosine_similarity, u, v, dim)


def cdist(x: Tensor, y: Tensor) -> Tensor:
    """The Euclidean distances between the points `x` of shape (..., P, M) and `y` of shape (..., R, M), as (..., P, R).

    Close points have a small relative error, however far from the origin. At distance 0 every derivative is 0.
    """
    return call(ops.cdist, x, y)

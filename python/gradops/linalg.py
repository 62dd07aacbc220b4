"""Batched linear algebra with exact derivatives. Sizes up to 16 run on gradops' kernels, larger ones on LAPACK.

Halves compute in float32. A singular or indefinite matrix raises `torch.linalg.LinAlgError` with its batch index; the
`_ex` forms return LAPACK's `info` instead, and do not wait for a GPU. A NaN stays within its own matrix. Below, `G`
is the gradient of the result. Every op `f` has an `f_backward(grad, *args)`. For `eigh`, `svd` and `polar`, `grad` is
that of the first output, or a tuple with a tensor or None for each.
"""

import typing as _typing

from torch import Tensor as _Tensor

from gradops._extension import ops as _ops
from gradops._ops import backward as _backward
from gradops._ops.calls import call as _call


class _Inverse(_typing.NamedTuple):
    inverse: _Tensor
    info: _Tensor


class _Solution(_typing.NamedTuple):
    result: _Tensor
    info: _Tensor


class _Factor(_typing.NamedTuple):
    L: _Tensor
    info: _Tensor


class _LogDeterminant(_typing.NamedTuple):
    sign: _Tensor
    logabsdet: _Tensor


class _Eigen(_typing.NamedTuple):
    eigenvalues: _Tensor
    eigenvectors: _Tensor


class _Singular(_typing.NamedTuple):
    U: _Tensor
    S: _Tensor
    Vh: _Tensor


class _Polar(_typing.NamedTuple):
    U: _Tensor
    P: _Tensor


def diag(x: _Tensor, diagonal: int = 0) -> _Tensor:
    """The matrix with the vector `x` on a diagonal, or that diagonal of the matrix `x`, which may be any rectangle."""
    return _call(_ops.diag, x, diagonal)


def tril(x: _Tensor, diagonal: int = 0) -> _Tensor:
    """The entries on and below a diagonal, and zeros. Gradient: `tril(G, diagonal)`."""
    return _call(_ops.tril, x, diagonal)


def triu(x: _Tensor, diagonal: int = 0) -> _Tensor:
    """The entries on and above a diagonal, and zeros. Gradient: `triu(G, diagonal)`."""
    return _call(_ops.triu, x, diagonal)


def trace(x: _Tensor) -> _Tensor:
    """The sum of the diagonal of each matrix, which may be any rectangle. Gradient: `G` on the diagonal."""
    return _call(_ops.trace, x)


def cross(x: _Tensor, y: _Tensor, dim: int = -1) -> _Tensor:
    """The cross product along `dim` of the broadcast shape. Gradients: `cross(y, G)` and `cross(G, x)`."""
    return _call(_ops.cross, x, y, dim)


def inv(a: _Tensor) -> _Tensor:
    """The inverse `X`, by LU with partial pivoting. Gradient: `-X^T G X^T`."""
    return _call(_ops.inv, a)


def inv_ex(a: _Tensor) -> _Inverse:
    """`inv`, and `info`: 0, or for a singular matrix the number of its first zero pivot."""
    return _Inverse(*_ops.inv_ex.default(a))


def solve(a: _Tensor, b: _Tensor) -> _Tensor:
    """The `x` with `a x = b`, by LU with partial pivoting. Gradients: `-H x^T` and `H`, where `a^T H = G`.

    `b` is a vector if it has one dimension or the shape `a.shape[:-1]`, and otherwise a matrix. Batches broadcast.
    """
    return _call(_ops.solve, a, b)


def solve_ex(a: _Tensor, b: _Tensor) -> _Solution:
    """`solve`, and the `info` of `inv_ex`."""
    return _Solution(*_ops.solve_ex.default(a, b))


def gesv(b: _Tensor, a: _Tensor) -> tuple[_Tensor, _Tensor]:
    """`solve(a, b)`, and LAPACK's packed LU factors of `a`, which have no gradient."""
    x, lu = _ops.gesv.default(b, a)
    return x, lu


def cholesky(a: _Tensor, upper: bool = False) -> _Tensor:
    """The lower triangular `L` with `L L^T = a`, or its transpose. Only that triangle of `a` is read.

    The gradient is symmetric, as in torch: it is right for changes that keep `a` symmetric.
    """
    return _call(_ops.cholesky, a, upper)


def cholesky_ex(a: _Tensor, upper: bool = False) -> _Factor:
    """`cholesky`, and `info`: 0, or the order of the first leading minor that is not positive."""
    return _Factor(*_ops.cholesky_ex.default(a, upper))


def potrf(a: _Tensor, upper: bool = True) -> _Tensor:
    """The Cholesky factor as a function of the named triangle of `a` alone, which gets the whole gradient."""
    return _call(_ops.potrf, a, upper)


def det(a: _Tensor) -> _Tensor:
    """The determinant. Gradient: `G` times the cofactors. All orders are right at singular matrices too."""
    return _call(_ops.det, a)


def slogdet(a: _Tensor) -> _LogDeterminant:
    """The sign of the determinant and the log of its size: 0 and `-inf` if singular. Gradient of the log: `G a^-T`."""
    return _LogDeterminant(*_ops.slogdet.default(a))


def matmul(a: _Tensor, b: _Tensor) -> _Tensor:
    """`a @ b`, on gradops' kernels where every size is 16 or less. Gradients: `G b^T` and `a^T G`."""
    return _call(_ops.matmul, a, b)


def eigh(a: _Tensor, UPLO: str = "L") -> _Eigen:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns. Their signs may not be torch's.

    Only the lower triangle is read, or the upper one with `UPLO="U"`. The gradient is symmetric. It is not finite if
    a vector that has a gradient shares its eigenvalue with another: use `sym_sqrtm` or one of its relatives there.
    """
    return _Eigen(*_ops.eigh.default(a, UPLO))


def eigvalsh(a: _Tensor, UPLO: str = "L") -> _Tensor:
    """The eigenvalues of `eigh`. Gradient: `V diag(G) V^T`, for the eigenvectors `V`."""
    return _call(_ops.eigvalsh, a, UPLO)


def svd(a: _Tensor, full_matrices: bool = True) -> _Singular:
    """`U`, the falling singular values `S`, and `Vh`, with `a = U diag(S) Vh`. The vectors' signs may not be torch's.

    The gradient is not finite if a vector that has a gradient shares its value with another: use `polar` or
    `nearest_rotation` there.
    """
    return _Singular(*_ops.svd.default(a, full_matrices))


def svdvals(a: _Tensor) -> _Tensor:
    """The singular values of `svd`. Gradient: `U diag(G) Vh`."""
    return _call(_ops.svdvals, a)


def sym_sqrtm(a: _Tensor) -> _Tensor:
    """The square root of a positive semidefinite matrix. Its derivatives are right where eigenvalues repeat.

    As in all `sym_` functions, only the lower triangle is read, and the gradient is symmetric. A matrix outside the
    domain gives NaN, but a negative eigenvalue within rounding of 0 counts as 0.
    """
    return _call(_ops.sym_sqrtm, a)


def sym_logm(a: _Tensor) -> _Tensor:
    """The logarithm of a positive definite matrix. Its derivatives are right where eigenvalues repeat."""
    return _call(_ops.sym_logm, a)


def sym_expm(a: _Tensor) -> _Tensor:
    """The exponential of a symmetric matrix. Its derivatives are right where eigenvalues repeat."""
    return _call(_ops.sym_expm, a)


def sym_powm(a: _Tensor, p: float) -> _Tensor:
    """A symmetric matrix to the power `p`. Negative eigenvalues need a whole `p`, and zero ones need `p >= 0`."""
    return _call(_ops.sym_powm, a, p)


def polar(a: _Tensor) -> _Polar:
    """`U` with orthonormal columns and the positive semidefinite `P`, with `a = U P`, for a square or tall matrix.

    The derivatives are right where singular values repeat.
    """
    return _Polar(*_ops.polar.default(a))


def nearest_rotation(a: _Tensor) -> _Tensor:
    """The nearest orthogonal matrix with determinant +1, as in Procrustes or Kabsch. Smooth where unique."""
    return _call(_ops.nearest_rotation, a)


inverse = inv

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
        """The type of each `<op>_backward`."""

else:
    globals().update(_backward.backwards_of(_backward.wrappers_in(globals()), __name__))
    __all__ = [name for name in globals() if not name.startswith("_")]

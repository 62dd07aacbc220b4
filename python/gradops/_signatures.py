"""gradops' ops behind torch's signatures and conventions. Each returns None for a call that torch should take."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradops import linalg
from gradops._extension import ops
from gradops._ops import activations as _activations
from gradops._ops import arithmetic as _arithmetic
from gradops._ops import log_space as _log_space
from gradops._ops import powers as _powers
from gradops._ops import reductions as _reductions
from gradops._ops import sampling as _sampling
from gradops._ops import special as _special

Adapter = Callable[..., Any]
_RESULTS: Any = torch.return_types  # its stubs lack those of torch.linalg
_NORMALIZE_EPS = 1e-12
_REDUCTIONS = ("none", "mean", "sum")


def _is_recorded(*operands: object) -> bool:
    """Whether autograd may save an operand, now or when a trace is run."""
    if torch.is_grad_enabled():
        for x in operands:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
        if torch._C._are_functorch_transforms_active():  # a batched tensor hides that it requires grad
            return True
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def _private(x: Any, *others: object) -> Any:
    """A copy for an op to save where torch's op would not save `x`, so that a model may still overwrite `x`."""
    return x.clone() if isinstance(x, Tensor) and _is_recorded(x, *others) else x


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _as_in_autocast(x: Tensor, *devices: str) -> Tensor:
    """For a spelling that autocast runs in float32 on these devices, though not the gradops op behind it."""
    return _widened(x) if x.device.type in devices and torch.is_autocast_enabled(x.device.type) else x


def in_place(adapter: Adapter) -> Adapter:
    """Where nothing is differentiated, as in an optimizer, torch's in-place op does as well and needs no copy."""

    def overwrite(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        is_differentiated = _is_recorded(input, *args, *kwargs.values()) or forward_ad._current_level >= 0
        if not is_differentiated or not input.is_floating_point():
            return None
        old = input.clone()
        result = adapter(old, *(old if x is input else x for x in args), **kwargs)
        return None if result is None or result.shape != input.shape else input.copy_(result)

    overwrite.__wrapped__ = adapter  # type: ignore[attr-defined]
    return overwrite


def unary(op: Adapter) -> Adapter:
    return lambda input: op(input)


def unary_on_copy(op: Adapter) -> Adapter:
    return lambda input: op(_private(input))


def from_output(op: Adapter) -> Adapter:
    """The op with its slope taken from its rounded output, as in torch."""
    variant = getattr(ops, f"_{op.__name__}_from_output").default
    return lambda input: variant(input)


def binary(op: Adapter) -> Adapter:
    return lambda input, other: op(input, other)


def reflected(op: Adapter) -> Adapter:
    return lambda input, other: op(other, input)


def with_alpha(op: Adapter) -> Adapter:
    return lambda input, other, *, alpha=1: op(input, other, alpha)


def unless_scaling(adapter: Adapter) -> Adapter:
    """In place, a product or quotient with an ordinary number is not worth two copies: torch gives the same."""

    def scale(input: Tensor, other: Any, **kwargs: Any) -> Any:
        is_ordinary = isinstance(other, (int, float)) and 0 < abs(other) < math.inf
        return None if is_ordinary else adapter(input, other, **kwargs)

    scale.__wrapped__ = adapter  # type: ignore[attr-defined]
    return scale


def rsub(input: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    return _arithmetic.sub(other, input, alpha)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor | None:
    return _arithmetic.div(input, other) if rounding_mode is None else None


def rdiv(input: Tensor, other: Any) -> Tensor:
    return _arithmetic.div(_private(other, input), _private(_as_in_autocast(input, "cuda")))


def copysign(input: Tensor, other: Any) -> Tensor:
    return _arithmetic.copysign(input, _private(other, input))


def hypot(input: Tensor, other: Tensor) -> Tensor:
    """torch saves only the operands that require grad."""
    x, y = (operand if _is_recorded(operand) else _private(operand, input, other) for operand in (input, other))
    return _powers.hypot(x, y)


def ldexp(input: Tensor, other: Tensor) -> Tensor | None:
    """With two float types or an integer `input`, torch promotes in two steps, which may end in another type."""
    is_plain = input.is_floating_point() and (other.dtype == input.dtype or not other.is_floating_point())
    return _arithmetic.ldexp(_private(input, other), _private(other, input)) if is_plain else None


def relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    return None if inplace else _activations.relu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor | None:
    return None if inplace else _activations.leaky_relu(input, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor | None:
    """torch's weight is one number, or one for each entry of dimension 1."""
    channels = input.shape[1] if input.dim() > 1 else 1
    if weight.dim() > 1 or not (weight.numel() == 1 or weight.numel() == channels):
        return None
    return _activations.prelu(input, weight.reshape([-1] + [1] * (input.dim() - 2) if input.dim() > 1 else []))


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return _activations.clip(input, min, max)


def clamp_min(input: Tensor, min: Any) -> Tensor:
    return _activations.clip(input, min)


def clamp_max(input: Tensor, max: Any) -> Tensor:
    return _activations.clip(input, None, max)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor | None:
    """torch warns of the two deprecated options and of unequal shapes, and then calls `smooth_l1_kernel`."""
    if size_average is not None or reduce is not None or input.shape != target.shape or reduction not in _REDUCTIONS:
        return None
    return smooth_l1_kernel(input, target, _REDUCTIONS.index(reduction), beta)


def smooth_l1_kernel(input: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor | None:
    if not beta >= 0:
        return None
    input, target = _as_in_autocast(input, "cpu", "cuda"), _as_in_autocast(target, "cpu", "cuda")
    difference = input - target
    losses = _activations.smooth_l1(difference, beta**-0.5) if beta else _arithmetic.abs(difference)
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor | None:
    """From the default up, a threshold only guards against overflow. A lower one is a part of the model."""
    return _activations.softplus(input, beta) if threshold >= 20 else None


def gelu(input: Tensor, *, approximate: Any = "none") -> Tensor:
    return _activations.gelu(input, approximate)


def with_inplace_flag(op: Adapter) -> Adapter:
    overwrite = in_place(op)
    return lambda input, inplace=False: overwrite(input) if inplace else op(input)


def logit(input: Tensor, eps: float | None = None) -> Tensor | None:
    """A half type would round the bound `1 - eps` to 1."""
    if eps is None or eps < 0:
        return _log_space.logit(input)
    return _log_space.logit(_activations.clip(_widened(input), eps, 1 - eps)).to(input.dtype) if eps < 0.5 else None


def polygamma(n: int, input: Tensor) -> Tensor:
    return _special.polygamma(n, input)


def polygamma_method(input: Tensor, n: int) -> Tensor:
    return _special.polygamma(n, input)


def standard_gamma(input: Tensor, generator: _sampling.Source = None) -> Tensor:
    return _sampling.positive(_sampling.standard_gamma(input, input.shape, generator), input.dtype)


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    return _reductions.logsumexp(input, dim, keepdim)


def _rank_of(input: Tensor, dim: Any) -> int:
    """How many dimensions a norm spans."""
    return input.dim() if dim is None else len(dim) if isinstance(dim, (tuple, list)) else 1


def vector_norm(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype is not None and input.is_cuda and torch.is_autocast_enabled("cuda"):
        return None  # torch's type wins over autocast there
    if ord != 2 or not (
        dtype is None or (dtype.is_floating_point and dtype == torch.promote_types(input.dtype, dtype))
    ):
        return None
    return _reductions.norm(input if dtype is None else input.to(dtype), dim if _rank_of(input, dim) else None, keepdim)


def matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return vector_norm(input, 2, dim, keepdim, dtype=dtype) if ord == "fro" and _rank_of(input, dim) == 2 else None


def linalg_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The 2-norm of a matrix is not the Euclidean one."""
    rank = _rank_of(input, dim)
    is_euclidean = (dim is None or rank in (1, 2)) if ord is None else (ord, rank) in ((2, 1), ("fro", 2))
    return vector_norm(input, 2, dim, keepdim, dtype=dtype) if is_euclidean else None


def norm_method(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_euclidean = p is None or p == 2 or (p == "fro" and (dim is None or _rank_of(input, dim) <= 2))
    return vector_norm(input, 2, dim, keepdim, dtype=dtype) if is_euclidean else None


def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return norm_method(input, p, dim, keepdim, dtype)


def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = _NORMALIZE_EPS) -> Tensor | None:
    """torch's `x / max(norm, eps)`, in the half type in which `eps` rounds to 0 and torch gives NaN."""
    if input.dtype != torch.float16 or p != 2 or eps != _NORMALIZE_EPS or isinstance(dim, (tuple, list)) or dim is None:
        return None
    return _reductions.normalize(_as_in_autocast(input, "cuda"), dim)


def with_diagonal(op: Adapter) -> Adapter:
    return lambda input, diagonal=0: op(input, diagonal)


def trace(input: Tensor) -> Tensor | None:
    return linalg.trace(_private(input)) if input.dim() == 2 else None


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor | None:
    """With no `dim`, torch.cross takes the first of size 3, and warns unless that is the last."""
    if dim is None and any(size == 3 for size in input.shape[:-1]):
        return None
    return linalg_cross(input, other, dim=-1 if dim is None else dim)


def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor | None:
    return linalg.cross(input, other, dim) if input.dim() == other.dim() and input.dtype == other.dtype else None


def inv_ex(input: Tensor, *, check_errors: bool = False) -> Any:
    return None if check_errors else _RESULTS.linalg_inv_ex(linalg.inv_ex(input))


def solve(input: Tensor, B: Tensor, *, left: bool = True) -> Tensor | None:
    return linalg.solve(input, B) if left and input.dtype == B.dtype else None


def solve_ex(input: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    if check_errors or not left or input.dtype != B.dtype:
        return None
    return _RESULTS.linalg_solve_ex(linalg.solve_ex(input, B))


def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    factor, info = _factor_or_fail(input, upper)
    torch._linalg_check_errors(info, "linalg.cholesky", is_matrix=input.dim() == 2)
    return factor


def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return None if check_errors else _RESULTS.linalg_cholesky_ex(_factor_or_fail(input, upper))


def _factor_or_fail(input: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """In torch a NaN is a failure too, and models that retry count on that. It spreads down the diagonal."""
    factor, info = linalg.cholesky_ex(input, upper)
    spoiled = factor.diagonal(0, -2, -1).isnan().sum(-1, dtype=info.dtype)
    return factor, torch.where((info == 0) & (spoiled > 0), input.shape[-1] + 1 - spoiled, info)


def slogdet(input: Tensor) -> Any:
    return _RESULTS.slogdet(linalg.slogdet(input))


def linalg_slogdet(input: Tensor) -> Any:
    return _RESULTS.linalg_slogdet(linalg.slogdet(input))

"""A call of each family of kernels, beside the same formula in stock torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gradops
from gradops import distributions, linalg

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Check:
    """Its operands lie between 0.2 and 0.8. A size of -1 stands for the number of rows."""

    name: str
    ours: Function
    stock: Function
    shapes: tuple[tuple[int, ...], ...] = ((-1, 256),)
    family: str = ""  # of elementwise rules
    is_timed: bool = False
    is_random: bool = False  # so that only a mean is known
    may_wait: bool = False  # for the device, so that no CUDA graph can hold it


def _same(name: str, family: str, stock: Function | None = None, **options: Any) -> Check:
    return Check(name, getattr(gradops, name), stock or getattr(torch, name), family=family, **options)


def _of_rows(name: str, stock: Function, shape: tuple[int, ...], dim: int = -1, **options: Any) -> Check:
    where = f"rows of {shape[dim]}" if dim else "columns"
    return Check(
        f"{name}, {where}", partial(getattr(gradops, name), dim=dim), partial(stock, dim=dim), (shape,), **options
    )


def _definite(a: Tensor) -> Tensor:
    """Its eigenvalues are far apart. Each entry is rounded at most twice."""
    return (a + a.mT) / 4 + torch.diag(torch.arange(2, a.size(-1) + 2, device=a.device).to(a.dtype))


def _of_matrices(name: str, size: int, **options: Any) -> Check:
    ours, stock = getattr(linalg, name), getattr(torch.linalg, name)

    def call(function: Callable[[Tensor], Any], a: Tensor) -> Tensor:
        result = function(_definite(a))
        return result if isinstance(result, Tensor) else result[0]

    title = f"{name}, {size} x {size}"
    return Check(title, partial(call, ours), partial(call, stock), ((-1, size, size),), **options)


def _slope(function: Function, x: Tensor) -> Tensor:
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


def _classify(loss: Function, x: Tensor) -> Tensor:
    return loss(x * 8, torch.arange(len(x), device=x.device) % x.size(1), reduction="sum")


def _formula(x: Tensor, scale: Tensor) -> Tensor:
    return torch.where(x > 0.5, (x * scale).sin(), torch.maximum(x, scale).sqrt()) + (x * 4).floor()


def _step(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (state := (state / 2 + x).tanh()), state


def _loop(x: Tensor) -> Tensor:
    states = [torch.zeros_like(x[0])]
    for row in x:
        states.append(_step(states[-1], row)[0])
    return torch.stack(states[1:])


def _mean_of_draws(kind: Any, shape: Tensor) -> Tensor:
    many = shape.expand(2**17, -1) * 4
    draws: Tensor = kind(many, torch.ones_like(many), validate_args=False).rsample()
    return draws.float().mean(0) * 1024  # so that the gradient of a draw is a normal float16


_ROW, _TWO = ((-1, 256), (256,)), ((-1, 256), (-1, 256))
CHECKS = [
    _same("div", "arithmetic", shapes=_TWO),
    Check("mul by a row", gradops.mul, torch.mul, _ROW, is_timed=True),
    Check("mul by a transpose", lambda x, y: gradops.mul(x, y.mT), lambda x, y: x * y.mT, ((-1, 33), (33, -1))),
    _same("i0", "bessel"),
    _same("log1p", "exponential"),
    _same("lgamma", "gamma"),
    _same("gelu", "gaussian", F.gelu, is_timed=True),
    _same("tanh", "hyperbolic"),
    _same("logit", "log_space"),
    _same("silu", "logistic", F.silu),
    _same("erfc", "normal"),
    _same("prelu", "piecewise", lambda x, y: torch.where(x > 0, x, x * y), shapes=_TWO),
    _same("pow", "powers", shapes=_TWO),
    _same("rsqrt", "roots"),
    _same("atan2", "trigonometric", shapes=_TWO),
    Check("asin_with_gradeps", partial(gradops.asin_with_gradeps, eps=1e-30), torch.asin, family="softened"),
    Check("gammainc", partial(gradops.gammainc, 1.0), lambda x: -(-x).expm1(), family="gamma_distribution"),
    Check("gammaincinv", partial(gradops.gammaincinv, 1.0), lambda p: -(-p).log1p(), family="quantiles"),
    Check("sigmoid under the patch", gradops.patch()(torch.sigmoid), torch.sigmoid, family="from_output"),
    Check("maximum", gradops.maximum, torch.maximum, _TWO, family="logic"),
    Check(
        "Gamma draws",
        partial(_mean_of_draws, distributions.Gamma),
        lambda a: a * 4096,
        ((2,),),
        is_random=True,
        may_wait=True,
    ),
    Check(
        "Beta draws",
        partial(_mean_of_draws, distributions.Beta),
        lambda a: a / (a + 0.25) * 1024,
        ((2,),),
        family="beta_distribution",
        is_random=True,
        may_wait=True,
    ),
    Check("second derivative of gelu", partial(_slope, gradops.gelu), partial(_slope, F.gelu), is_timed=True),
    Check("fuse", gradops.fuse(_formula), _formula, _ROW, family="rounding", is_timed=True),
    Check("scan", lambda x: gradops.scan(_step, 0.0, x)[1], _loop, ((20, -1),)),
    Check("find_root", lambda y: gradops.find_root(lambda x, y: x.exp() - y, -5, 5, y), torch.log),
    _of_rows("softmax", torch.softmax, (-1, 256), is_timed=True),
    _of_rows("log_softmax", torch.log_softmax, (-1, 197)),
    _of_rows("logsumexp", torch.logsumexp, (2, 70_001)),
    _of_rows("norm", torch.norm, (-1, 256), dim=0),
    _of_rows("normalize", F.normalize, (-1, 3)),
    _of_rows("logcumsumexp", torch.logcumsumexp, (-1, 256)),
    Check(
        "cross_entropy", partial(_classify, gradops.cross_entropy), partial(_classify, F.cross_entropy), is_timed=True
    ),
    Check("layer_norm", lambda x, w: gradops.layer_norm(x, [256], w), lambda x, w: F.layer_norm(x, [256], w), _ROW),
    Check("cdist", gradops.cdist, lambda x, y: (x[:, None] - y).norm(dim=-1), ((-1, 7), (40, 7))),
    _of_matrices("inv_ex", 3, is_timed=True),
    _of_matrices("cholesky_ex", 9),
    _of_matrices("eigvalsh", 6, may_wait=True),
    _of_matrices("svdvals", 4, may_wait=True),
]

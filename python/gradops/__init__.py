"""PyTorch ops whose derivatives are as accurate as their values, and stay finite where stock ones turn to NaN.

Every op `f` has a public `f_backward(grad, *args)`. A gradient of exactly zero stays zero through every op.
"""

import typing as _typing

from gradops import _moved, distributions, inplace, linalg
from gradops._audit import audit
from gradops._extension import get_include
from gradops._helpers.flat import flatten, unflatten_like
from gradops._helpers.jacobian import hvp, jvp, jvp_diff, vjp
from gradops._helpers.version import torch_version
from gradops._integrations import dtensor as _dtensor
from gradops._integrations import inductor as _inductor
from gradops._integrations import nodes as _nodes
from gradops._integrations import onnx as _onnx
from gradops._ops.activations import (
    clip,
    gelu,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu,
    sigmoid,
    silu,
    smooth_l1,
    softplus,
    softsign,
)
from gradops._ops.arithmetic import (
    abs,
    add,
    bitwise_left_shift,
    bitwise_right_shift,
    copysign,
    deg2rad,
    div,
    ldexp,
    mod,
    mul,
    neg,
    rad2deg,
    sub,
)
from gradops._ops.backward import add_backwards as _add_backwards
from gradops._ops.bessel import bessel_j0, bessel_j1, i0, i0e, i1, i1e, log_iv
from gradops._ops.log_space import lbeta, log1mexp, log_cosh, log_ndtr, logit, xlogy
from gradops._ops.losses import binary_cross_entropy_with_logits, cross_entropy
from gradops._ops.powers import (
    cbrt,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    pow,
    rcbrt,
    reciprocal,
    rsqrt,
    sqrt,
    sqrt_with_gradeps,
    square,
)
from gradops._ops.quantiles import betainc, betaincinv, gammaincinv, ndtri
from gradops._ops.reductions import (
    angle_between,
    cdist,
    cosine_similarity,
    log_softmax,
    logcumsumexp,
    logsumexp,
    norm,
    normalize,
    softmax,
)
from gradops._ops.special import (
    digamma,
    erf,
    erfc,
    erfcx,
    erfinv,
    gamma,
    gamma_implicit_grad,
    gammainc,
    gammaincc,
    lgamma,
    ndtr,
    polygamma,
    trigamma,
)
from gradops._ops.trigonometric import (
    acos,
    acos_with_gradeps,
    acosh,
    acosh_with_gradeps,
    angle,
    asin,
    asin_with_gradeps,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    sin,
    sinc,
    sinh,
    tan,
    tanh,
)
from gradops._patch import patch

arcsin = asin
arccos = acos
arctan = atan
arctan2 = atan2
arcsinh = asinh
arccosh = acosh
arctanh = atanh
degrees = rad2deg
radians = deg2rad
power = pow
remainder = mod
clamp = clip
# MXNet's names
softrelu = softplus
gammaln = lgamma
gelu_erf = gelu
xelu = leaky_relu

__version__ = "0.2.0.dev0"

__all__ = [
    "abs",
    "acos",
    "acos_with_gradeps",
    "acosh",
    "acosh_with_gradeps",
    "add",
    "angle",
    "angle_between",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asin_with_gradeps",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bessel_j0",
    "bessel_j1",
    "betainc",
    "betaincinv",
    "binary_cross_entropy_with_logits",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "cbrt",
    "cdist",
    "clamp",
    "clip",
    "copysign",
    "cos",
    "cosh",
    "cosine_similarity",
    "cross_entropy",
    "deg2rad",
    "degrees",
    "digamma",
    "div",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp",
    "expm1",
    "gamma",
    "gamma_implicit_grad",
    "gammainc",
    "gammaincc",
    "gammaincinv",
    "gammaln",
    "gelu",
    "gelu_erf",
    "hypot",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "lbeta",
    "ldexp",
    "leaky_relu",
    "lgamma",
    "log",
    "log1mexp",
    "log1p",
    "log2",
    "log10",
    "log_cosh",
    "log_iv",
    "log_ndtr",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logit",
    "logsumexp",
    "mish",
    "mod",
    "mul",
    "ndtr",
    "ndtri",
    "neg",
    "norm",
    "normalize",
    "polygamma",
    "pow",
    "power",
    "prelu",
    "rad2deg",
    "radians",
    "rcbrt",
    "reciprocal",
    "relu",
    "remainder",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sinc",
    "sinh",
    "smooth_l1",
    "softmax",
    "softplus",
    "softrelu",
    "softsign",
    "sqrt",
    "sqrt_with_gradeps",
    "square",
    "sub",
    "tan",
    "tanh",
    "trigamma",
    "xelu",
    "xlogy",
]

__all__ += _add_backwards(globals())
__all__ += ["distributions", "inplace", "linalg"]
__all__ += ["flatten", "hvp", "jvp", "jvp_diff", "torch_version", "unflatten_like", "vjp"]
__all__ += ["audit", "get_include", "patch"]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
        """The type of each `<op>_backward`."""


_moved.register()
_nodes.register()
_dtensor.register()
_inductor.register()
_onnx.register()

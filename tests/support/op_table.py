"""One row for each op. Every sweep in the tests and the benchmarks runs over this table."""

import unittest
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import torch
import torch.nn.functional as F

import gradops

REAL, POSITIVE, UNIT = (-inf, inf), (0, inf), (-1, 1)


@dataclass(frozen=True)
class Op:
    name: str
    formula: str  # in SymPy's language, of x and perhaps y and z; SymPy takes the derivatives
    domains: tuple = (REAL,)  # an open interval for each operand
    ulps: int = 4  # the budget of the value and the slopes in float32 and float64
    parameters: tuple = ()
    stock: Callable | bool = True  # torch's version: True for torch.<name>, False for none
    slopes: tuple = ()  # where they are not the formula's derivatives
    curvature: str = ""  # where it is not the slope's derivative
    has_roots: bool = False  # the value or a slope has a zero that only cancellation reaches
    digits: int = 700  # enough for the formula as written not to cancel anywhere in float64
    variant: str = ""
    keeps_integers: bool = False
    highest_order: float = inf  # of its derivatives
    is_fused: bool = True  # into the kernels of higher orders and of Inductor

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def skip_beyond(self, order):
        """Skips a test that needs derivatives of an order that the op refuses."""
        if order > self.highest_order:
            raise unittest.SkipTest(f"{self} has derivatives up to order {self.highest_order}")

    def arguments(self, operands):
        comes_first = self.name in ("polygamma", "log_iv")
        return (*self.parameters, *operands) if comes_first else (*operands, *self.parameters)

    def __call__(self, *operands):
        return getattr(gradops, self.name)(*self.arguments(operands))

    def backward(self, grad, *operands):
        result = getattr(gradops, f"{self.name}_backward")(grad, *self.arguments(operands))
        return result if isinstance(result, tuple) else (result,)

    def in_torch(self, *operands):
        return (getattr(torch, self.name) if self.stock is True else self.stock)(*self.arguments(operands))

    def operands(self, shape=(5,), dtype=torch.float64, device="cpu", grad=False, seed=0):
        """Everyday inputs, well inside the domain."""
        generator = torch.Generator().manual_seed(seed)
        bounds = [(0.3, 6) if low == -20 else (max(low + 0.1, -4), min(high - 0.1, 4)) for low, high in self.domains]
        drawn = [torch.empty(shape, dtype=torch.float64).uniform_(*bound, generator=generator) for bound in bounds]
        return [x.to(device, dtype).requires_grad_(grad) for x in drawn]


def binary(name, formula, domains=(REAL, REAL), **options):
    return Op(name, formula, domains, **options)


def special(name, formula, domain=(-20, inf), **options):
    return Op(name, formula, (domain,), **{"ulps": 32, "has_roots": True, "digits": 50, **options})


def incomplete(name, formula, **options):
    """torch has no slope in the shape. test_gamma.py adds the points where x is a quantile of a large shape."""
    return binary(name, formula, ((1e-8, 1e3), (0, 1e30)), stock=False, digits=40, **options)


def mirrored(formula, sign):
    """An even or an odd function, from its formula for a positive t."""
    return f"Piecewise(({formula.replace('t', 'x')}, x > 0), ({sign} * {formula.replace('t', '(-x)')}, True))"


def wave(name, formula):
    """torch has no slope. Further out the sweeps cannot tell how near a root is, and test_bessel.py takes over."""
    return special(name, formula, (-1e14, 1e14), stock=False)


def log_iv(v, **options):
    formula = f"log(besseli({v}, x))"
    return special("log_iv", formula, POSITIVE, ulps=16, digits=700, parameters=(v,), stock=False, **options)


def of_distribution(name, formula, shapes, highest_order):
    """test_quantiles.py adds larger shapes, and the points where x is a quantile of them."""
    domains = ((1e-8, 1e3),) * shapes + ((0, 1),)
    return Op(name, formula, domains, ulps=64, stock=False, digits=40, highest_order=highest_order, is_fused=False)


def stock_smooth_l1(x, sigma):
    return F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=sigma**-2)


def stock_prelu(x, weight):
    x, weight = torch.broadcast_tensors(x, weight)
    return F.prelu(x.reshape(1, -1), weight.flatten()).view(x.shape)


def softened(name, domain, square, sign, curvature):
    """The slope is sign / (root + eps), and the curvature a multiple of its cube."""
    slope = f"({sign} / (sqrt({square}) + 2**-20))"
    options = {"parameters": (2**-20,), "stock": False, "slopes": (slope,), "curvature": f"{curvature} * {slope}**3"}
    return Op(f"{name}_with_gradeps", f"{name}(x)", (domain,), **options)


def with_halves(function):
    """For torch's ops that lack the half types."""
    return lambda x: function(x.float()).to(x.dtype) if x.itemsize == 2 else function(x)


GELU_TANH = "x / (1 + exp(-sqrt(8 / pi) * (x + 44715 * x**3 / 10**6)))"

OPS = [
    Op("neg", "-x"),
    Op("abs", "Piecewise((x, x > 0), (-x, True))"),
    binary("add", "x + 3 * y", parameters=(3,), stock=lambda x, y, alpha: torch.add(x, y, alpha=alpha)),
    binary("sub", "x - y"),
    binary("mul", "x * y"),
    binary("div", "x / y"),
    binary(
        "mod",
        "x - y * floor(x / y)",
        stock=torch.remainder,
        slopes=("1", "-floor(x / y)"),
        curvature="0",
        keeps_integers=True,
    ),
    binary("copysign", "Piecewise((x, x * y > 0), (-x, True))"),
    Op("rad2deg", "x * 180 / pi"),
    Op("deg2rad", "x * pi / 180"),
    binary("ldexp", "x * 2**y", (REAL, (-2200, 2200))),
    binary("bitwise_left_shift", "x * 2**y", (REAL, (-2200, 2200)), stock=False, keeps_integers=True),
    binary("bitwise_right_shift", "x / 2**y", (REAL, (-2200, 2200)), stock=False, keeps_integers=True),
    Op("square", "x**2"),
    Op("reciprocal", "1 / x"),
    Op("sqrt", "sqrt(x)", (POSITIVE,)),
    softened("sqrt", POSITIVE, "x", "1 / 2", "-2"),
    Op("rsqrt", "1 / sqrt(x)", (POSITIVE,)),
    Op("cbrt", "Piecewise((cbrt(x), x > 0), (-cbrt(-x), True))", stock=False),
    Op("rcbrt", "Piecewise((1 / cbrt(x), x > 0), (-1 / cbrt(-x), True))", stock=False),
    binary("hypot", "sqrt(x**2 + y**2)"),
    binary("pow", "x**y", (POSITIVE, (-400, 400)), digits=60),
    Op("exp", "exp(x)"),
    Op("expm1", "exp(x) - 1"),
    Op("log", "log(x)", (POSITIVE,)),
    Op("log2", "log(x, 2)", (POSITIVE,)),
    Op("log10", "log(x, 10)", (POSITIVE,)),
    Op("log1p", "log(1 + x)", ((-1, inf),)),
    binary("logaddexp", "log(exp(x) + exp(y))", ulps=16, has_roots=True),
    Op("sin", "sin(x)"),
    Op("cos", "cos(x)"),
    Op("tan", "tan(x)"),
    Op("asin", "asin(x)", (UNIT,)),
    Op("acos", "acos(x)", (UNIT,)),
    Op("atan", "atan(x)"),
    binary("atan2", "atan2(x, y)"),
    Op("angle", "Piecewise((pi, x < 0), (0, True))"),
    Op("sinh", "sinh(x)"),
    Op("cosh", "cosh(x)"),
    Op("tanh", "tanh(x)"),
    Op("asinh", "asinh(x)"),
    Op("acosh", "acosh(x)", ((1, inf),)),
    Op("atanh", "atanh(x)", (UNIT,)),
    softened("asin", UNIT, "1 - x**2", "1", "x"),
    softened("acos", UNIT, "1 - x**2", "-1", "x"),
    softened("acosh", (1, inf), "x**2 - 1", "1", "-x"),
    Op("sinc", "sin(pi * x) / (pi * x)", ((-1e6, 1e6),), ulps=16, has_roots=True),
    Op("logit", "log(x / (1 - x))", ((0, 1),)),
    Op("log1mexp", "log(1 - exp(x))", ((-inf, 0),), stock=False),
    Op("log_cosh", "log(cosh(x))", ulps=8, stock=False),
    binary("xlogy", "x * log(y)", (REAL, POSITIVE)),
    Op("relu", "Piecewise((x, x > 0), (0, True))"),
    Op("leaky_relu", "Piecewise((x, x > 0), (x / 4, True))", parameters=(0.25,), stock=F.leaky_relu),
    binary("prelu", "Piecewise((x, x > 0), (x * y, True))", stock=stock_prelu),
    Op("clip", "Piecewise((-1, x < -1), (2, x > 2), (x, True))", parameters=(-1, 2)),
    Op(
        "smooth_l1",
        "Piecewise((-x - 2, x <= -4), (x - 2, x >= 4), (x**2 / 8, True))",
        parameters=(0.5,),
        stock=stock_smooth_l1,
    ),
    Op("sigmoid", "1 / (1 + exp(-x))"),
    Op("log_sigmoid", "-log(1 + exp(-x))", stock=F.logsigmoid),
    Op("softplus", "log(1 + exp(x))", stock=F.softplus),
    Op("softplus", "log(1 + exp(3 * x)) / 3", parameters=(3.0,), stock=F.softplus, variant="beta"),
    Op("softsign", "Piecewise((x / (1 + x), x > 0), (x / (1 - x), True))", stock=F.softsign),
    Op("mish", "x * tanh(log(1 + exp(x)))", ulps=16, has_roots=True, stock=F.mish),
    Op("silu", "x / (1 + exp(-x))", ulps=16, has_roots=True, stock=F.silu),
    special("gelu", "x * ndtr(x)", (-1e6, 1e6), ulps=16, stock=F.gelu),
    special(
        "gelu",
        GELU_TANH,
        (-1e6, 1e6),
        ulps=16,
        parameters=("tanh",),
        stock=lambda x, form: F.gelu(x, approximate=form),
        variant="tanh",
    ),
    Op("erf", "erf(x)", digits=50),
    Op("erfc", "erfc(x)", ((-1e6, 1e6),), ulps=16, digits=50),
    Op("erfcx", "exp(x**2) * erfc(x)", ((-30, 1e40),), ulps=16, digits=220, stock=with_halves(torch.special.erfcx)),
    Op("ndtr", "ndtr(x)", ((-1e6, 1e6),), ulps=16, digits=50, stock=torch.special.ndtr),
    Op("log_ndtr", "log(ndtr(x))", ((-1e40, 1e6),), ulps=16, digits=400, stock=with_halves(torch.special.log_ndtr)),
    special("erfinv", "erfinv(x)", UNIT, has_roots=False),
    special("gamma", "gamma(x)", (-20, 175), stock=False),
    special("lgamma", "re(loggamma(x))", slopes=("polygamma(0, x)",)),
    special("digamma", "polygamma(0, x)"),
    special("trigamma", "polygamma(1, x)", stock=lambda x: torch.polygamma(1, x)),
    special("polygamma", "polygamma(4, x)", parameters=(4,)),
    binary(
        "lbeta",
        "loggamma(x) + loggamma(y) - loggamma(x + y)",
        ((1e-30, 1e30),) * 2,
        ulps=64,
        has_roots=True,
        digits=100,
        stock=False,
    ),
    incomplete("gammainc", "lower_tail(x, y)", ulps=64, highest_order=2),
    incomplete("gammaincc", "upper_tail(x, y)", ulps=64, highest_order=2),
    incomplete("gamma_implicit_grad", "quantile_slope(x, y)", ulps=128, highest_order=1),
    Op("i0", mirrored("besseli(0, t)", 1), ulps=16, digits=50),
    Op("i1", mirrored("besseli(1, t)", -1), ulps=16, digits=50, stock=with_halves(torch.special.i1)),
    Op("i0e", mirrored("exp(-t) * besseli(0, t)", 1), ulps=16, stock=with_halves(torch.special.i0e)),
    Op("i1e", mirrored("exp(-t) * besseli(1, t)", -1), ulps=16, has_roots=True, stock=with_halves(torch.special.i1e)),
    wave("bessel_j0", "besselj(0, x)"),
    wave("bessel_j1", "besselj(1, x)"),
    log_iv(2.5, highest_order=2),
    log_iv(63.0, highest_order=2, variant="large"),
    Op("ndtri", "ndtri(x)", ((0, 1),), ulps=16, digits=50, stock=with_halves(torch.special.ndtri)),
    of_distribution("gammaincinv", "gamma_quantile(x, y)", shapes=1, highest_order=2),
    of_distribution("betainc", "beta_tail(x, y, z)", shapes=2, highest_order=1),
    of_distribution("betaincinv", "beta_quantile(x, y, z)", shapes=2, highest_order=1),
]
STOCK_OPS = [op for op in OPS if op.stock]
BINARY_OPS = [op for op in OPS if len(op.domains) == 2]
BY_NAME = {str(op): op for op in OPS}
FLOAT_TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

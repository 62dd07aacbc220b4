"""Special values, edge conventions and the zero rule."""

import itertools
from math import factorial, inf, nan, pi

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import FLOAT_TYPES
from truth import computed

import gradops as g

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, inf, -inf, nan]
# Where torch's formula meets inf / inf or inf * 0, gradops gives the limit.
LIMITS = {
    "softsign": {inf: 1, -inf: -1},
    "mish": {-inf: -0.0},
    "silu": {-inf: -0.0},
    "i0": {inf: inf, -inf: inf},
    "i1": {inf: inf, -inf: -inf},
    "sinc": {inf: 0, -inf: 0},
    "gelu": {-inf: -0.0, inf: inf},
}


def special_operands(op, dtype=torch.float64, device="cpu"):
    return list(torch.tensor(list(itertools.product(SPECIAL, repeat=len(op.domains))), dtype=dtype, device=device).T)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_special_values_are_those_of_torch(target, stock_op, dtype):
    operands = special_operands(stock_op)
    if stock_op.name in ("trigamma", "polygamma"):  # torch misses the poles and the infinities
        operands = [x[(x > 0) & (x < inf) | (x == -0.5) & (stock_op.name == "trigamma") | x.isnan()] for x in operands]
    if stock_op.name == "angle":  # since 2.16, torch takes -0 for a negative number
        operands = [x[(x != 0) | ~x.signbit()] for x in operands]
    if stock_op.name == "ldexp":  # torch's 0 * inf
        operands = [x[operands[1].abs() != inf] for x in operands]
    expected = stock_op.in_torch(*operands).to(dtype)
    for x, limit in LIMITS.get(stock_op.name, {}).items():
        expected[operands[0] == x] = limit
    got = stock_op(*(x.to(target, dtype) for x in operands)).cpu()
    torch.testing.assert_close(got, expected, equal_nan=True)
    if stock_op.name not in ("mod", "i1", "i1e"):  # torch's i1 of -0 is +0
        assert_same(got.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (g.relu, [0], [0, 0]),
        (g.relu, [nan], [nan, nan]),
        (g.abs, [0], [0, 0]),
        (g.abs, [nan], [nan, nan]),
        (lambda x: g.leaky_relu(x, 0.25), [0], [0, 0.25]),
        (g.prelu, [0, 0.25], [0, 0.25, 0]),
        (lambda x: g.clip(x, -1, 2), [2], [2, 1]),
        (lambda x: g.clip(x, -1), [-1], [-1, 1]),
        (lambda x: g.clip(x, None, 2), [-inf], [-inf, 1]),
        (lambda x: g.clip(x, 3, 2), [0], [2, 0]),
        (g.clip, [0, 1, 2], [1, 0, 1, 0]),
        (g.clip, [2, 1, 2], [2, 1, 0, 0]),
        (lambda x, high: g.clip(x, 1, high), [5, 2], [2, 0, 1]),
        (lambda x: g.sqrt_with_gradeps(x, 0.25), [0], [0, 2]),
        (g.sqrt, [0], [0, inf]),
        (g.cbrt, [-0.0], [0, inf]),
        (g.rcbrt, [-inf], [0, 0]),
        (g.softplus, [1e4], [1e4, 1]),
        (lambda x: g.softplus(x, -2.0), [-inf], [-inf, 1]),
        (g.hypot, [0, 0], [0, 0, 0]),
        (g.hypot, [-inf, 3], [inf, -1, 0]),
        (g.atan2, [0, 0], [0, 0, 0]),
        (g.atan2, [1, inf], [0, 0, 0]),
        (g.logaddexp, [-inf, -inf], [-inf, 0.5, 0.5]),
        (g.logaddexp, [inf, inf], [inf, 0.5, 0.5]),
        (g.logaddexp, [-inf, 3], [3, 0, 1]),
        (g.copysign, [-0.0, -2], [0, -1, 0]),
        (g.xlogy, [0, 0], [0, 0, 0]),
        (g.xlogy, [2, 0], [-inf, -inf, inf]),
        (g.xlogy, [0, nan], [nan, nan, nan]),
        (g.logit, [0], [-inf, inf]),
        (g.logit, [2], [nan, nan]),
        (g.log1mexp, [0], [-inf, -inf]),
        (g.log1mexp, [-inf], [0, 0]),
        (g.log1mexp, [1], [nan, nan]),
        (g.log_cosh, [-inf], [inf, -1]),
        (g.log_ndtr, [-inf], [-inf, inf]),
        (g.log_ndtr, [inf], [0, 0]),
        (g.erfcx, [inf], [0, 0]),
        (g.erfcx, [-inf], [inf, -inf]),
        (g.sinc, [0], [1, 0]),
        (g.sinc, [inf], [0, 0]),
        (g.silu, [inf], [inf, 1]),
        (g.lbeta, [inf, 2], [-inf, 0, -inf]),
        (g.lbeta, [-1, 2], [nan, nan, nan]),
        (lambda x: g.asin_with_gradeps(x, 0.25), [0], [0, 0.8]),
        (lambda x: g.acos_with_gradeps(x, 0.25), [1], [0, -4]),
        (lambda x: g.acosh_with_gradeps(x, 0.25), [1], [0, 4]),
        (g.mod, [-7, 2], [1, 1, 4]),
        (g.mod, [-1, inf], [inf, 1, 1]),
        (g.pow, [0, 0], [1, 0, 0]),
        (g.pow, [0, 1], [0, 1, 0]),
        (g.pow, [0, 0.5], [0, inf, 0]),
        (g.pow, [0, 2.5], [0, 0, 0]),
        (g.pow, [-2, 3], [-8, 12, nan]),
        (g.pow, [-2, 0.5], [nan, nan, nan]),
        (g.ldexp, [0, 1e30], [0, inf, 0]),
        (g.gamma, [0], [inf, -inf]),
        (g.gamma, [-2], [nan, nan]),
        (g.gamma, [inf], [inf, inf]),
        (g.trigamma, [inf], [0, 0]),
        (g.trigamma, [-3], [inf, -inf]),
        (g.erfinv, [-1], [-inf, inf]),
        (g.gelu, [-inf], [0, 0]),
        (g.mish, [inf], [inf, 1]),
    ],
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_convention(target, function, point, expected, dtype):
    got = value_and_gradients(function, torch.tensor(point, dtype=dtype, device=target))
    torch.testing.assert_close(
        torch.stack(got).cpu(),
        torch.tensor(expected, dtype=dtype),
        rtol=4 * torch.finfo(dtype).eps,
        atol=0,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_representable_results_are_exact(target, dtype):
    def tensor(values):
        return torch.tensor(list(values), dtype=dtype, device=target)

    for exponent in range(6):
        assert_same(g.pow(tensor(range(-27, 28)), tensor([exponent])), tensor(n**exponent for n in range(-27, 28)))
    assert_same(g.cbrt(tensor(n**3 for n in range(-250, 250))), tensor(range(-250, 250)))
    assert_same(g.log2(tensor(2.0**n for n in range(-140, 120))), tensor(range(-140, 120)))
    assert_same(g.log10(tensor(10**n for n in range(11))), tensor(range(11)))
    assert_same(g.gamma(tensor(range(1, 11))), tensor(factorial(n) for n in range(10)))
    assert_same(g.lgamma(tensor([1, 2])), tensor([0, 0]))
    for function in [g.cos, g.cosh, g.exp]:
        assert_same(function(tensor([0])), tensor([1]))


@pytest.mark.parametrize("order", [2, 3, 4])
def test_derivatives_at_the_origin(order):
    zero = torch.zeros(1)
    for function in [g.hypot, g.atan2]:
        assert not torch.cat(computed(function, [zero, zero], order)).any()
    for n in range(6):
        for exponent in [n, torch.tensor([float(n)])]:
            (got,) = computed(lambda x, y=exponent: g.pow(x, y), [zero], order)
            assert got.item() == (factorial(n) if n == order else 0)


def test_zero_gradient_stays_zero(target, op):
    operands = special_operands(op, device=target)
    for gradient in value_and_gradients(op, operands, torch.zeros_like(operands[0]))[1:]:
        assert not gradient.any()


def test_zero_tangent_stays_zero(op):
    operands = tuple(x.contiguous() for x in special_operands(op))
    assert not torch.func.jvp(op, operands, tuple(map(torch.zeros_like, operands)))[1].any()


def test_masked_elements_have_zero_derivatives_of_every_order(op):
    operands = special_operands(op)
    for order in range(1, min(3, op.highest_order) + 1):
        assert not torch.cat(computed(lambda *xs: torch.where(torch.tensor(False), op(*xs), 0), operands, order)).any()


@pytest.mark.parametrize("overflow", [inf, nan])
def test_overflow_passes_on_unless_the_op_drops_the_input(target, op, overflow):
    operands = [torch.cat([x, x.new_zeros(1)]) for x in op.operands((20,), device=target)]
    slopes = op.backward(torch.ones_like(operands[0]), *operands)
    for slope, gradient in zip(slopes, op.backward(torch.full_like(operands[0], overflow), *operands), strict=True):
        dropped = (slope == 0) & (op.name in ("relu", "clip", "copysign"))
        assert_same(gradient.isfinite(), dropped)
        assert not gradient[dropped].any()


def test_backward_is_linear_also_at_a_zero_gradient(op):
    operands = op.operands()
    grad = torch.zeros_like(operands[0], requires_grad=True)
    for gradient, slope in zip(op.backward(grad, *operands), op.backward(grad + 1, *operands), strict=True):
        assert_same(torch.autograd.grad(gradient.sum(), grad, retain_graph=True)[0], slope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_right_angle_is_the_same_from_both_sides(target, dtype):
    x = torch.tensor([0.0, -0.0, 1e-30, -1e-30], dtype=dtype, device=target)
    for sign in (1, -1):
        assert_same(g.atan2(torch.full_like(x, sign), x), torch.full_like(x, sign * pi / 2))

"""Values and derivatives against mpmath, on every instruction set."""

import itertools
import math
from fractions import Fraction

import mpmath as mp
import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import BY_NAME, FLOAT_TYPES
from truth import budget, computed, exact_functions, ulps, worst_error

import gradops


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_within_budget(target, op, dtype, order):
    op.skip_beyond(order)
    error, where = worst_error(op, op, dtype, order, 160 if order == 1 else 48, target)
    assert error <= budget(op, dtype, order), where


@pytest.mark.parametrize("order", [3, 4])
def test_higher_orders(op, order):
    op.skip_beyond(order)
    if op.curvature:
        pytest.skip("its curvature is a convention, not a derivative")
    operands = op.operands((3,))
    with mp.workdps(50):
        points = [[mp.mpf(x) for x in point] for point in zip(*(x.tolist() for x in operands), strict=True)]
        exact = [[float(mp.re(f(*point))) for point in points] for f in exact_functions(op, order)]
    torch.testing.assert_close(
        torch.stack(computed(op, operands, order)), torch.tensor(exact, dtype=torch.float64), rtol=1e-11, atol=1e-12
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_follow_float64_on_every_bit_pattern(target, op, dtype):
    info, every = torch.finfo(dtype), torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    operands = [every.to(target), *(every[torch.randperm(2**16)].to(target) for _ in op.domains[1:])]
    wide = [x.double() for x in operands]
    for got, exact in zip(value_and_gradients(op, operands), value_and_gradients(op, wide), strict=True):
        assert_same(got.isnan(), exact.isnan())
        got, exact = (y.double().nan_to_num(0).clamp(-info.max, info.max) for y in (got, exact))
        errors = (got - exact).abs() / (info.eps * 2 ** exact.abs().clamp(min=info.tiny).log2().floor())
        errors[(exact.abs() < info.tiny) & (got.abs() <= info.tiny) & (dtype == torch.bfloat16)] = 0  # as in ulps()
        assert errors.max() <= 1, [x[errors.argmax()].item() for x in operands]


def size_for_errors(function, operands):
    """The result's own size, but beside a root the size a step away, since no relative error bound holds there.

    A root lies within the step if the sign changes there, and not through a pole. Short steps tell apart the two roots
    that lgamma has around each pole.
    """
    own = size = function(*operands).abs()
    for (k, x), power in itertools.product(enumerate(operands), range(1, 9)):
        step = x.abs().clamp(max=1) / 4**power
        below, above = (function(*operands[:k], x + side * step, *operands[k + 1 :]) for side in (-1, 1))
        beside = torch.maximum(below.abs(), above.abs())
        size = torch.where((below.sign() * above.sign() < 0) & (own <= beside), beside.maximum(size), size)
    return size


def test_float32_follows_float64_on_many_points(target, op):
    """mpmath vouches for the float64 kernels; they in turn reach the rare worst cases of float32."""
    count, info = 100_000, torch.finfo(torch.float32)
    any_float = torch.randint(-(2**31), 2**31, (3, count), dtype=torch.int32).view(torch.float32)  # subnormals too
    operands = [torch.cat([x, y]) for x, y in zip(op.operands((count,), torch.float32), any_float, strict=False)]
    inside = torch.stack([(low < x) & (x < high) for x, (low, high) in zip(operands, op.domains, strict=True)]).all(0)
    operands = [x[inside].to(target) for x in operands]
    wide = [x.double() for x in operands]
    for k, (got, exact) in enumerate(zip(computed(op, operands, 1), computed(op, wide, 1), strict=True)):
        got, exact = got.double().clamp(-info.max, info.max), exact.clamp(-info.max, info.max)
        size = size_for_errors(lambda *xs, k=k: computed(op, xs, 1)[k], wide) if op.has_roots else exact.abs()
        errors = (got - exact).abs() / (info.eps * 2 ** size.clamp(max=info.max).log2().floor())
        errors[(exact.abs() < info.tiny) & (got.abs() <= info.tiny)] = 0
        assert errors.max() <= op.ulps, [x[errors.argmax()].item() for x in operands]


@pytest.mark.parametrize(
    ("name", "dtype", "point"),
    [
        ("gelu", torch.float32, [-0.6724241375923157]),  # the slope's two terms cancel
        ("gelu", torch.float64, [-0.7517915246935645]),  # and here to the last digit
        ("pow", torch.float32, [0.08499246835708618, -1.3945681679305114e-38]),  # a slope next to underflow
        ("pow", torch.float32, [1e-30, 2.0]),  # the value underflows and the slope does not
        ("pow", torch.float32, [8.326965501455639e-21, 1.9515883712651727e-40]),  # a subnormal exponent
        ("pow", torch.float64, [1.0, 1.7e308]),
        ("pow", torch.float64, [1e-310, 0.5]),
        ("sin", torch.float64, [6381956970095103 * 2.0**797]),  # the double nearest to a quarter turn
        ("cos", torch.float64, [6381956970095103 * 2.0**797]),
        ("tan", torch.float32, [16367173 * 2.0**72]),  # the nearest float
        ("tan", torch.float32, [252.89820861816406]),
        ("lgamma", torch.float32, [-2.48]),  # between two close roots
        ("lgamma", torch.float64, [1.0 + 2**-30]),
        ("gamma", torch.float64, [-170.5]),
        ("ldexp", torch.float32, [1e-45, 270.5]),
        ("mod", torch.float64, [1e308, -3e-300]),
        ("hypot", torch.float32, [3e-45, 3e38]),
        ("atan2", torch.float64, [1e-320, 1e-160]),
        ("cbrt", torch.float64, [-5e-324]),
        ("log", torch.float32, [1e-45]),
    ],
    ids=str,
)
def test_known_hard_points_in_relative_error(target, name, dtype, point):
    op, operands = BY_NAME[name], [torch.tensor(x, dtype=dtype, device=target) for x in point]
    with mp.workdps(op.digits):
        exact = [mp.mpf(mp.re(f(*(mp.mpf(x.item()) for x in operands)))) for f in exact_functions(op, 1)]
    for got, want in zip(computed(op, operands, 1), exact, strict=True):
        assert ulps(got.item(), want, abs(want), dtype) <= op.ulps


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_angles_next_to_a_quarter_turn_at_each_exponent(target, dtype):
    """The continued fraction of 2^e / (pi / 2) gives the significand that cancels most."""
    info, points = torch.finfo(dtype), []
    bits, top = round(1 - math.log2(info.eps)), math.frexp(info.max)[1]
    with mp.workprec(top + 300):
        for exponent in range(10 - bits, top - bits + 1):
            ratio = Fraction(int(mp.ldexp(2 / mp.pi, exponent + 200)), 2**200)
            points.append(math.ldexp(ratio.limit_denominator(2**bits - 1).denominator, exponent))
        x = torch.tensor(points, dtype=dtype, device=target)
        for name in ["sin", "cos", "tan"]:
            exact = [getattr(mp, name)(point) for point in points]
            got = getattr(gradops, name)(x).tolist()
            assert max(ulps(y, want, abs(want), dtype) for y, want in zip(got, exact, strict=True)) <= 4


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_mod_is_exact_for_any_bits(target, dtype):
    x, y = torch.randint(256, (2, 200_000 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    exact = torch.tensor([a % b if b else math.nan for a, b in zip(x.tolist(), y.tolist(), strict=True)], dtype=dtype)
    torch.testing.assert_close(gradops.mod(x.to(target), y.to(target)).cpu(), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("n", [0, 1, 2, 7, 30, 121, 200])
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_polygamma_of_any_order(target, n, dtype):
    x = torch.tensor([-7.3, -0.2, 1e-3, 0.9, 5.5, 40, 77, 108.5, 1e4], dtype=dtype, device=target)
    for point, got in zip(x.tolist(), gradops.polygamma(n, x).tolist(), strict=True):
        with mp.workdps(60):
            exact = mp.psi(n, point)
        assert ulps(got, exact, abs(exact), dtype) <= 32, point

"""The budgets hold for gradients and parameters of any size."""

import math
import random

import mpmath as mp
import pytest
import torch
from helpers import value_and_gradients
from op_table import FLOAT_TYPES
from truth import budget, exact_table, ulps

import gradops

each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_product_of_gradient_and_slope(target, op, dtype):
    """Each gradient is of any size, or brings a slope that is out of range back into it."""
    info, rng = torch.finfo(dtype), random.Random(0)
    points, (_, *columns) = exact_table(op, dtype, 1, 160)
    operands = [torch.tensor(column, dtype=dtype, device=target) for column in zip(*points, strict=True)]
    top = math.frexp(info.max)[1] - 2
    for k, column in enumerate(columns):
        inverses = [-mp.mag(slope) if slope else 0 for slope, _ in column]
        for exponents in [inverses, [rng.randint(-top, top) for _ in column]]:
            grads = [2.0 ** int(min(max(exponent, -top), top)) for exponent in exponents]
            got = op.backward(torch.tensor(grads, dtype=dtype, device=target), *operands)[k].tolist()
            for point, grad, product, (slope, size) in zip(points, grads, got, column, strict=True):
                assert ulps(product, slope * grad, size * grad, dtype) <= budget(op, dtype, 1), (k, point, grad)


def test_product_in_float32_follows_float64_on_many_points(target, op):
    if op.has_roots:
        pytest.skip("its errors are not relative")
    info = torch.finfo(torch.float32)
    grad, *operands = torch.randint(-(2**31), 2**31, (1 + len(op.domains), 30_000), dtype=torch.int32).view(
        torch.float32
    )
    operands = [torch.where(torch.rand_like(x) < 0.3, 200 * torch.randn_like(x), x) for x in operands]
    inside = torch.stack([(low < x) & (x < high) for x, (low, high) in zip(operands, op.domains, strict=True)]).all(0)
    inputs = [x[inside & grad.isfinite()].to(target) for x in (grad, *operands)]
    for got, exact in zip(op.backward(*inputs), op.backward(*(x.double() for x in inputs)), strict=True):
        got, exact = got.double().clamp(-info.max, info.max), exact.clamp(-info.max, info.max)
        errors = (got - exact).abs() / (info.eps * 2 ** exact.abs().log2().floor())
        errors[(exact.abs() < info.tiny) & (got.abs() <= info.tiny)] = 0
        assert errors.max() <= op.ulps + 1, [x[errors.argmax()].item() for x in inputs]  # the product rounds too


def test_entropy_of_a_sure_softmax(target):
    def entropy(z):
        p = z.softmax(0)
        return -gradops.mul(p, gradops.log(p)).sum()

    z = torch.tensor([0.0, -95.0], device=target)
    assert value_and_gradients(entropy, [z])[1][1].item() == pytest.approx(95 * math.exp(-95), rel=0.02, abs=0)


def assert_follows(function, exact, points, dtype, device, allowed):
    x = torch.tensor(points, dtype=dtype, device=device)
    results = [y.tolist() for y in value_and_gradients(function, [x])]
    with mp.workdps(400):
        for point, *got in zip(x.tolist(), *results, strict=True):
            for y, want in zip(got, exact(mp.mpf(point)), strict=True):
                assert ulps(y, want, abs(want), dtype) <= allowed, (point, y, want)


@each_type
@pytest.mark.parametrize("beta", [2.0**-33, 0.1, -0.7, 10, 1e30, 1e-42, 1e60])
def test_softplus_with_any_beta(target, dtype, beta):
    def exact(x):
        return mp.log1p(mp.exp(beta * x)) / beta, 1 / (1 + mp.exp(-beta * x))

    points = [t / beta for t in [-107, -80.3, -20.1, -1e-9, 1e-5, 0.7, 30] if abs(t / beta) < torch.finfo(dtype).max]
    assert_follows(lambda x: gradops.softplus(x, beta), exact, points, dtype, target, 4)


@each_type
@pytest.mark.parametrize("sigma", [1e-30, 0.3, 1e20, 1e100, 1e200])
def test_smooth_l1_with_any_sigma(target, dtype, sigma):
    def exact(x):
        square = mp.mpf(sigma) ** 2
        return (square * x * x / 2, square * x) if abs(x) * square < 1 else (abs(x) - 1 / (2 * square), mp.sign(x))

    assert_follows(lambda x: gradops.smooth_l1(x, sigma), exact, [0, 3e-42, -1e-30, 0.4, 5, -1e30], dtype, target, 4)


@each_type
def test_gamma_functions_at_tiny_shapes(target, dtype):
    """As the shape goes to 0, the upper tail is the shape times the exponential integral."""
    a, x = (torch.tensor(v, dtype=dtype, device=target) for v in (2 * torch.finfo(dtype).tiny, 1e-4))
    integral = float(mp.e1(x.item()))
    tolerance = {"rel": 128 * torch.finfo(dtype).eps, "abs": 0}
    assert gradops.gammainc_backward(torch.ones_like(a), a, x)[0].item() == pytest.approx(-integral, **tolerance)
    expected = integral * x.item() * math.exp(x.item()) / a.item()
    assert gradops.gamma_implicit_grad(a, x).item() == pytest.approx(expected, **tolerance)


@each_type
def test_normal_results_when_subnormals_are_flushed(op, dtype):
    """Bits may change where a small correction is flushed, but the budget holds a little way into the normal range."""
    points, columns = exact_table(op, dtype, 1, 160)
    operands = [torch.tensor(column, dtype=dtype) for column in zip(*points, strict=True)]
    least = torch.finfo(dtype).tiny / torch.finfo(dtype).eps
    torch.set_flush_denormal(True)
    try:
        results = value_and_gradients(op, operands)
    finally:
        torch.set_flush_denormal(False)
    for result, column in zip(results, columns, strict=True):
        for point, got, (exact, size) in zip(points, result.tolist(), column, strict=True):
            assert abs(exact) < least or ulps(got, exact, size, dtype) <= op.ulps, point


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_implicit_gradient_at_a_tiny_shape_and_a_huge_draw(target, dtype):
    """There it is (1 / a + log x + 0.58) (1 - 1 / x), so either term of its partial in x may be the larger."""
    a = 8 * torch.finfo(dtype).tiny
    for x in [2.0**60, a**-0.5, 2**-9 / a, 1 / a, torch.finfo(dtype).max / 16]:
        operands = [torch.tensor(v, dtype=dtype, device=target) for v in (1, a, x)]
        x = operands[2].item()
        by_x = gradops.gamma_implicit_grad_backward(*operands)[1].item()
        assert by_x == pytest.approx(1 / x + 1 / (a * x) / x, rel=16 * torch.finfo(dtype).eps, abs=0)


@pytest.mark.parametrize(("dtype", "x", "grad"), [(torch.float32, -120, 1e30), (torch.float64, -800, 1e300)], ids=str)
def test_exp_after_its_value_has_left_the_range(target, dtype, x, grad):
    points, grads = torch.tensor([[x, x / 1.2, -x], [grad, grad, 1 / grad]], dtype=dtype, device=target)
    expected = [float(mp.exp(point) * factor) for point, factor in zip(points.tolist(), grads.tolist(), strict=True)]
    for got in (
        value_and_gradients(gradops.exp, [points], grads)[1],
        torch.func.jvp(gradops.exp, (points,), (grads,))[1],
    ):
        assert got.tolist() == pytest.approx(expected, rel=4 * torch.finfo(dtype).eps, abs=0)

"""How the logit of a Beta draw moves with the shapes at a fixed quantile."""

from functools import cache
from math import inf, nan

import mpmath as mp
import pytest
import quantile_truth
import torch
from helpers import value_and_gradients

import gradops  # noqa: F401

ops = torch.ops.gradops
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)

# For the series, the fraction, its bridge, and the limit of a narrow peak. All are exact in float32.
POINTS = [
    (0.25, 3, -2),
    (3, 0.25, 2),
    (2, 5, -1.5),
    (2, 5, 0.5),
    (1, 1, 0),
    (0.75, 2.0**-10, -1),
    (300, 500, -0.5),
    (8192, 2, 8),
    (2.0**16, 2.0**17, -0.6875),
    (2.0**-13, 2.0**-12, -1e4),
    (2.0**-13, 2.0**-12, 3e4),
    (2.0**-13, 8192, -9),
]


@cache
def exact_slopes(a, b, u):
    with mp.workdps(120):
        _, by_a, by_b, by_u = quantile_truth._beta_with_slopes(*map(mp.mpf, (a, b, u)))
        return -by_a / by_u, -by_b / by_u


def exact_change(point, direction):
    """The derivatives of both slopes along the direction."""
    with mp.workdps(120):
        step = mp.mpf(2) ** -70
        moved = exact_slopes(*(x + step * d for x, d in zip(point, direction, strict=True)))
        return [float((after - before) / step) for after, before in zip(moved, exact_slopes(*point), strict=True)]


def operands_at(point, dtype, device):
    return [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in point]


@each_type
@pytest.mark.parametrize(
    "point", [*POINTS, (2.0**-20, 2.0**26, -1e6), (2.0**-60, 2.0**-50, 3), (2, 2.0**100, -69)], ids=str
)
def test_slopes(target, dtype, point):
    operands, expected = operands_at(point, dtype, target), [float(y) for y in exact_slopes(*point)]
    tolerance = {"rel": 1e-5 if dtype == torch.float32 else 1e-12, "abs": 0}
    value, by_a, by_b, by_u = (y.item() for y in value_and_gradients(ops._beta_path, operands))
    assert (value, by_u) == (point[2], 0)
    assert [by_a, by_b] == pytest.approx(expected, **tolerance)
    assert ops._beta_implicit_grad(*operands).item() == by_a


@each_type
@pytest.mark.parametrize("point", POINTS, ids=str)
def test_partials_of_the_slope(target, dtype, point):
    slope, *partials = (
        y.item() for y in value_and_gradients(ops._beta_implicit_grad, operands_at(point, dtype, target))
    )
    tolerance = 1e-3 if dtype == torch.float32 else 1e-9
    for k, unit in enumerate([point[0], point[1], max(1, abs(point[2]))]):
        expected = exact_change(point, [j == k for j in range(3)])[0]
        assert partials[k] == pytest.approx(expected, rel=tolerance, abs=tolerance * slope / unit)


@each_type
@pytest.mark.parametrize("point", POINTS, ids=str)
def test_curvature_along_the_path(target, dtype, point):
    *shapes, u = operands_at(point, dtype, target)
    slopes = torch.autograd.grad(ops._beta_path(*shapes, u.detach()), shapes, create_graph=True)
    tolerance, exact = 1e-3 if dtype == torch.float32 else 1e-9, exact_slopes(*point)
    scales = [float(mp.sqrt(abs(exact[k]) / point[k])) for k in range(2)]
    for k in range(2):
        expected = exact_change(point, [k == 0, k == 1, exact[k]])
        for j, got in enumerate(torch.autograd.grad(slopes[k], shapes, retain_graph=True)):
            assert got.item() == pytest.approx(expected[j], rel=tolerance, abs=tolerance * scales[j] * scales[k])


@each_type
@pytest.mark.parametrize("point", [(0, 1, -5), (1, 0, inf), (0, 0, nan), (2, 3, inf), (2, 3, -inf)], ids=str)
def test_a_draw_at_an_end_stays(target, dtype, point):
    operands = operands_at(point, dtype, target)
    assert [y.item() for y in value_and_gradients(ops._beta_path, operands)[1:]] == [0, 0, 0]
    assert [y.item() for y in value_and_gradients(ops._beta_implicit_grad, operands)] == [0, 0, 0, 0]


@pytest.mark.parametrize("point", [(-1, 1, 0), (0, -1, 0), (nan, 1, inf), (1, inf, 0), (1, 1, nan)], ids=str)
def test_invalid_operands_give_nan(target, point):
    _, by_a, by_b, _ = value_and_gradients(ops._beta_path, operands_at(point, torch.float32, target))
    assert by_a.isnan() and by_b.isnan()


def test_a_tiny_gradient_brings_a_slope_back_into_range(target):
    """For a tiny a, the slope is (1 / (a + b) - u) / a."""
    operands = operands_at((2.0**-100, 1, -(2.0**100)), torch.float32, target)
    by_a = value_and_gradients(ops._beta_path, operands, torch.tensor(2.0**-120, device=target))[1]
    assert by_a.item() == pytest.approx(2.0**80, rel=1e-6)


def test_a_third_derivative_raises():
    a, b, u = operands_at((2, 3, 0), torch.float64, "cpu")
    y = ops._beta_path(a, b.detach(), u.detach())
    with pytest.raises(NotImplementedError, match="Beta"):
        for _ in range(3):
            (y,) = torch.autograd.grad(y, a, create_graph=True)

"""cdist, on both sides of the sizes from which it uses a matrix product."""

import pytest
import torch
from helpers import assert_same, assert_same_at_any_thread_count, value_and_gradients
from reduction_table import stock_distances

import gradops


def points(kind, count, depth):
    noise = torch.randn(count, depth, dtype=torch.float64)
    clusters = 1000.0 * (torch.arange(count) % 3)[:, None]
    return {
        "spread": noise,
        "far out": 1000 + noise / 100,
        "clusters": clusters + noise / 100,
        "tiny": noise * 1e-24,
        "huge": noise * 1e24,
    }[kind]


@pytest.mark.parametrize("kind", ["spread", "far out", "clusters", "tiny", "huge"])
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(70, 37, 3), (50, 2, 20), (1, 45, 40), (33, 70, 64), (120, 70, 64), (20, 17, 1600)]
)
def test_against_the_differences(target, kind, rows, columns, depth):
    operands = [points(kind, count, depth).float().to(target) for count in (rows, columns)]
    grad, eps = torch.rand(rows, columns, device=target), torch.finfo().eps
    value, *gradients = value_and_gradients(gradops.cdist, operands, grad)
    truth, *slopes = value_and_gradients(stock_distances, [x.double() for x in operands], grad.double())
    torch.testing.assert_close(value.double(), truth, rtol=8 * eps, atol=0)
    for got, exact, weights in zip(gradients, slopes, [grad.sum(1), grad.sum(0)], strict=True):
        assert ((got - exact).norm(dim=1) <= 8 * eps * weights).all()


@pytest.mark.parametrize("depth", [3, 1400])
def test_every_derivative_is_zero_at_distance_zero(target, depth):
    x = torch.randn(20, depth, dtype=torch.float64, device=target, requires_grad=True)
    diagonal = gradops.cdist(x, x).diagonal()
    (slope,) = torch.autograd.grad(diagonal.sum(), x, create_graph=True)
    tangent = torch.func.jvp(gradops.cdist, (x, x), (x, -x))[1].diagonal()
    assert not any(y.any() for y in [diagonal, slope, tangent, *torch.autograd.grad(slope, x, torch.rand_like(x))])


@pytest.mark.parametrize("depth", [3, 1400])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_point_stays_apart_and_a_mask_removes_it(target, depth, bad):
    x, y = torch.randn(2, 20, depth, dtype=torch.float64, device=target)
    masked = lambda x, y: gradops.cdist(x, y)[1:, 1:]  # noqa: E731
    expected = value_and_gradients(masked, [x, y])
    x[0, 1] = y[0, 0] = bad
    torch.testing.assert_close(value_and_gradients(masked, [x, y]), expected)
    assert not gradops.cdist(x, y)[0].isfinite().any()


@pytest.mark.parametrize(
    "shapes",
    [[(2, 1, 5, 3), (4, 6, 3)], [(0, 3), (4, 3)], [(4, 3), (0, 3)], [(3, 0), (2, 0)], [(2, 17, 2001), (16, 2001)]],
    ids=str,
)
def test_batches_and_empty_sets(target, shapes):
    operands = [torch.randn(shape, dtype=torch.float64, device=target).mT.contiguous().mT for shape in shapes]
    torch.testing.assert_close(
        value_and_gradients(gradops.cdist, operands), value_and_gradients(stock_distances, operands)
    )


def test_threads_change_no_bit_and_halves_round_once():
    operands = list(torch.randn(2, 300, 8))
    assert_same_at_any_thread_count(gradops.cdist, operands)
    halves = [x.bfloat16() for x in operands]
    assert_same(gradops.cdist(*halves), gradops.cdist(*(x.float() for x in halves)).bfloat16())


def test_the_differences_are_never_formed():
    x, y = (points("clusters", 1000, 64).float().requires_grad_() for _ in range(2))
    with torch.profiler.profile(profile_memory=True) as profile:
        gradops.cdist(x, y).sum().backward()
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert max(sizes) == 4 * 1000 * 1000


@pytest.mark.parametrize(("count", "depth"), [(5, 3), (130, 40)])
@pytest.mark.parametrize(("size", "weight"), [(1e25, 1e-25), (1e-25, 1e25)])
def test_a_weight_beyond_the_range(target, count, depth, size, weight):
    """grad / distance is out of range, but the gradient is not."""
    operands = [x.to(target) for x in torch.randn(2, count, depth) * size]
    grad = (torch.rand(count, count, device=target) + 1) * weight
    expected = value_and_gradients(stock_distances, [x.double() for x in operands], grad.double())
    for got, exact in zip(value_and_gradients(gradops.cdist, operands, grad)[1:], expected[1:], strict=True):
        assert (got - exact).norm(dim=1).max() <= 16 * torch.finfo().eps * weight * count


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_second_derivatives_where_the_squares_are_out_of_range(target, size):
    def change_of_slope(distances, x, y, direction):
        (slope,) = torch.autograd.grad(distances(x.requires_grad_(), y).sum(), x, create_graph=True)
        return torch.autograd.grad(slope, x, direction)[0]

    operands = [*(torch.randn(2, 6, 3, device=target) * size), torch.randn(6, 3, device=target)]
    exact = change_of_slope(stock_distances, *(x.double() for x in operands))
    error = change_of_slope(gradops.cdist, *operands) - exact
    assert error.abs().max() <= 32 * torch.finfo().eps * exact.abs().max()

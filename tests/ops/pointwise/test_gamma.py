"""The implicit gradient and the incomplete gamma functions where they matter: at quantiles, for all shapes."""

from functools import cache
from math import inf, nan

import gamma_truth
import pytest
import torch
from helpers import assert_same, value_and_gradients
from truth import computed

import gradops

TYPES = [torch.float32, torch.float64]
# The relative error of the value, and of the partials.
BUDGETS = {
    "gamma_implicit_grad": {torch.float32: (2e-6, 1e-5), torch.float64: (1e-13, 1e-11)},
    "gammainc": {torch.float32: (3e-6, 3e-6), torch.float64: (5e-14, 5e-14)},
    "gammaincc": {torch.float32: (3e-6, 3e-6), torch.float64: (5e-14, 5e-14)},
}
TRUTHS = dict(zip(["gammainc", "gammaincc", "gamma_implicit_grad"], gamma_truth.FUNCTIONS.values(), strict=True))


@cache
def points_and_truths(name):
    """Up to 11 standard deviations out for shapes up to 1e6, and both sides of each switch between methods."""
    generator = torch.Generator().manual_seed(0)
    a = 10 ** torch.linspace(-4, 6, 61)
    x = a * torch.exp(torch.empty(61).uniform_(-11, 11, generator=generator) / a.clamp_min(2).sqrt())
    switches = [
        (shape, edge * nudge)
        for shape in [1e-3, 0.99, 1.01, 2.99, 3.01, 5.99, 6.01, 9.99, 10.01]
        for edge in [shape / 3, 3 * shape, shape + 0.875, shape + 2]
        for nudge in [0.999, 1.001]
    ]
    points = torch.cat([torch.stack([a, x], 1), torch.tensor(switches)])
    exact = [[float(TRUTHS[name](*point, *orders)) for point in points.tolist()] for orders in [(0, 0), (1, 0), (0, 1)]]
    return points.T, torch.tensor(exact, dtype=torch.float64)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", BUDGETS)
def test_relative_error(target, name, dtype):
    points, exact = points_and_truths(name)
    got = torch.stack(computed(getattr(gradops, name), points.to(target, dtype), 1)).cpu().double()
    for rows, budget in zip([slice(1), slice(1, 3)], BUDGETS[name][dtype], strict=True):
        torch.testing.assert_close(got[rows], exact[rows], rtol=budget, atol=torch.finfo(dtype).tiny)


def test_tails_agree_with_scipy(target):
    special = pytest.importorskip("scipy.special")
    a = 10 ** torch.empty(20_000, dtype=torch.float64).uniform_(-3, 3)
    x = a * torch.exp(3 * torch.randn_like(a) / a.clamp_min(1).sqrt())
    for name in ["gammainc", "gammaincc"]:
        expected = torch.from_numpy(getattr(special, name)(a.numpy(), x.numpy()))
        torch.testing.assert_close(
            getattr(gradops, name)(a.to(target), x.to(target)).cpu(), expected, rtol=1e-11, atol=1e-300
        )


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_edges(target, dtype):
    a, x = torch.cartesian_prod(*[torch.tensor([-1, 0, 0.5, 1, 20, inf, nan], dtype=dtype)] * 2).T
    for name in ["gammainc", "gammaincc"]:
        expected = getattr(torch.special, name)(a, x).masked_fill(a.isnan() | x.isnan(), nan)
        torch.testing.assert_close(getattr(gradops, name)(a.to(target), x.to(target)).cpu(), expected, equal_nan=True)
    slope = gradops.gamma_implicit_grad(a.to(target), x.to(target)).cpu()
    assert_same(slope.isnan(), ~((a > 0) & (x >= 0)) | (a == inf) & (x == inf))
    assert not slope[(a > 0) & (x == 0)].any()
    shapes, zeros = torch.tensor([[0.5, 1, 2], [0, 0, 0]], dtype=dtype, device=target)
    assert torch.stack(value_and_gradients(gradops.gammainc, [shapes, zeros])).tolist() == [
        [0, 0, 0],
        [0, 0, 0],
        [inf, 1, 0],
    ]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_no_nan_over_the_whole_range(target, dtype):
    info = torch.finfo(dtype)
    sizes = torch.cat(
        [
            (info.max ** torch.linspace(-0.99, 0.99, 199, dtype=torch.float64)).to(dtype),
            torch.tensor([info.tiny, info.max], dtype=dtype),
        ]
    )
    a, x = torch.cartesian_prod(sizes, sizes).to(target).T
    lower, upper = computed(gradops.gammainc, [a, x], 1), computed(gradops.gammaincc, [a, x], 1)
    torch.testing.assert_close(lower[0] + upper[0], torch.ones_like(a))
    assert ((lower[0] >= 0) & (upper[0] >= 0) & (lower[1] <= 0) & (lower[2] >= 0)).all()
    slope, by_shape, by_x = computed(gradops.gamma_implicit_grad, [a, x], 1)
    assert ((slope >= 0) & (by_shape <= 0) & (by_x >= 0)).all()


def test_an_order_that_is_not_supported_raises():
    operands = [torch.tensor([2.0]), torch.tensor([3.0])]
    draw = lambda a: gradops.distributions.Gamma(a, 1.0).rsample()  # noqa: E731
    for function, inputs, order in [
        (gradops.gamma_implicit_grad, operands, 2),
        (gradops.gammainc, operands, 3),
        (draw, operands[:1], 3),
    ]:
        with pytest.raises(
            NotImplementedError, match=r"gradops\.gamma_implicit_grad has derivatives of the first order only"
        ):
            computed(function, inputs, order)

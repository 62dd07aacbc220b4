"""The incomplete beta function and the quantiles: in both tails, for shapes of any size, and at the ends."""

import itertools
import random
from functools import cache
from math import inf, nan

import mpmath as mp
import pytest
import quantile_truth
import torch
from helpers import assert_same, value_and_gradients
from op_table import BY_NAME
from truth import computed, ulps

import gradops

NAMES = ["gammaincinv", "betainc", "betaincinv"]
each_function = pytest.mark.parametrize("name", NAMES)
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@cache
def hard_points(name, low, high, count):
    """Shapes from 10^low to 10^high, at their quantiles of the bulk and of both tails. All are exact in float32."""
    rng = random.Random(0)
    kinds = itertools.cycle([rng.random, lambda: 10 ** rng.uniform(-44, 0), lambda: 1 - 10 ** rng.uniform(-7, 0)])
    rows = [[10 ** rng.uniform(low, high), 10 ** rng.uniform(low, high), next(kinds)()] for _ in range(count)]
    a, b, p = torch.tensor(rows).T
    if name == "betainc":
        p = gradops.betaincinv(a, b, p).clamp(1e-44, 1 - 2**-24)
    return [a, p] if name == "gammaincinv" else [a, b, p]


@each_function
@each_type
@pytest.mark.parametrize("sizes", [(-1, 1.3), (1.8, 3), (-6, 7)], ids=str)
def test_against_mpmath(target, name, dtype, sizes):
    operands = [x.to(target, dtype) for x in hard_points(name, *sizes, 45)]
    columns = [y.tolist() for y in (*operands, *value_and_gradients(getattr(gradops, name), operands))]
    for row in zip(*columns, strict=True):
        point, results = row[: len(operands)], row[len(operands) :]
        for got, exact in zip(results, getattr(quantile_truth, name)(*point), strict=True):
            assert ulps(got, exact, abs(exact), dtype) <= BY_NAME[name].ulps, (point, got, exact)


def assert_float32_follows_float64(name, points, device, epsilons):
    operands, info = [x.to(device) for x in points], torch.finfo(torch.float32)
    function = getattr(gradops, name)
    exact = value_and_gradients(function, [x.double() for x in operands])
    for got, want in zip(value_and_gradients(function, operands), exact, strict=True):
        got, want = got.double().clamp(-info.max, info.max), want.clamp(-info.max, info.max)
        torch.testing.assert_close(got, want, rtol=epsilons * info.eps, atol=info.tiny)


@each_function
def test_float32_follows_float64_for_shapes_up_to_a_trillion(target, name):
    """Beyond 2e9, float32 takes a Beta quantile from its asymptotic series, while float64 still searches."""
    assert_float32_follows_float64(name, hard_points(name, -9, 12, 6000), target, BY_NAME[name].ulps / 2)


@each_function
def test_agrees_with_scipy(name):
    operands = [x.double() for x in BY_NAME[name].operands((500,))]
    expected = torch.from_numpy(getattr(pytest.importorskip("scipy.special"), name)(*(x.numpy() for x in operands)))
    torch.testing.assert_close(getattr(gradops, name)(*operands), expected, rtol=1e-13, atol=0)


@each_function
@each_type
def test_any_valid_operands_give_numbers_and_any_others_nan(target, name, dtype):
    info = torch.finfo(dtype)
    shapes = [info.tiny, 1e-20, 0.3, 1, 7, 1e20, info.max, 0, -1, inf, nan]
    ps = [0, info.tiny / 8, 1e-20, 0.5, 1 - info.eps / 2, 1, -0.1, 1.1, inf, nan]
    lists = [shapes] * (len(BY_NAME[name].domains) - 1) + [ps]
    *given, p = operands = list(torch.tensor(list(itertools.product(*lists)), dtype=dtype, device=target).T)
    valid = torch.stack([(a > 0) & (a < inf) for a in given]).all(0) & (p >= 0) & (p <= 1)
    value, *partials = value_and_gradients(getattr(gradops, name), operands)
    for y in (value, *partials):
        assert torch.stack(operands).T[y.isnan() == valid].tolist() == []
    assert (value[valid] >= 0).all() and (name == "gammaincinv" or (value[valid] <= 1).all())
    assert (partials[-1][valid] >= 0).all()


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("gammaincinv", [0.5, 0], [0, 0, 0]),
        ("gammaincinv", [1, 0], [0, 0, 1]),
        ("gammaincinv", [2, 0], [0, 0, inf]),
        ("gammaincinv", [2, 1], [inf, inf, inf]),
        ("betainc", [0.5, 3, 0], [0, 0, 0, inf]),
        ("betainc", [1, 3, 0], [0, 0, 0, 3]),
        ("betainc", [4, 1, 1], [1, 0, 0, 4]),
        ("betainc", [1, 3, 1], [1, 0, 0, 0]),
        ("betaincinv", [4, 1, 1], [1, 0, 0, 0.25]),
        ("betaincinv", [4, 1, 0], [0, 0, 0, inf]),
    ],
    ids=str,
)
def test_ends(target, name, point, expected):
    operands = list(torch.tensor(point, dtype=torch.float32, device=target))
    assert [y.item() for y in value_and_gradients(getattr(gradops, name), operands)] == expected


def test_a_quantile_that_underflows_keeps_its_slope(target):
    """Near 0, the quantile of Gamma(1/2) is pi p^2 / 4."""
    x, _, by_p = value_and_gradients(gradops.gammaincinv, list(torch.tensor([0.5, 2.0**-100], device=target)))
    assert x == 0
    assert by_p.item() == pytest.approx(torch.pi / 2 * 2.0**-100, rel=1e-6, abs=0)


def test_a_quantile_that_underflows_keeps_its_curvature(target):
    operands = list(torch.tensor([0.15645860135555267, 4.79327368907434e-08], device=target))
    results = computed(gradops.gammaincinv, operands, 2)
    exact = [y.item() for y in computed(gradops.gammaincinv, [x.double() for x in operands], 2)]
    assert exact[3] == pytest.approx(1.56997100095880556e-31, rel=1e-13, abs=0)
    assert [y.item() for y in results] == pytest.approx(exact, rel=1e-5, abs=1e-44)


def test_two_tiny_shapes(target):
    """The distribution function is nearly flat, so an error in it moves the quantile far."""
    operands = list(torch.tensor([1.0833599e-4, 4.982877e-5, 0.29901132], dtype=torch.float64, device=target))
    exact = quantile_truth.betaincinv(*(x.item() for x in operands))[0]
    assert ulps(gradops.betaincinv(*operands).item(), exact, exact, torch.float64) <= 64


def test_second_derivatives_of_betainc_that_involve_x():
    a, b, x = BY_NAME["betainc"].operands((3,), grad=True)
    (density,) = torch.autograd.grad(gradops.betainc(a, b, x).sum(), x, create_graph=True)
    stock = torch.distributions.Beta(a, b).log_prob(x).exp()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [a, b, x]) for y in (density, stock)))


@pytest.mark.parametrize(("name", "order"), [("gammaincinv", 3), ("betainc", 2), ("betaincinv", 2)])
def test_an_order_beyond_the_last_raises(name, order):
    with pytest.raises(NotImplementedError, match=name):
        computed(getattr(gradops, name), BY_NAME[name].operands(), order)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(), (2,)], ids=str)
def test_numbers_beside_a_tensor(device, dtype, shape):
    x = torch.full(shape, 0.25, dtype=dtype, device=device)
    got = gradops.betainc(2, 1.0, x)
    assert (got.dtype, got.shape) == (dtype, shape)
    torch.testing.assert_close(got, x * x)
    torch.testing.assert_close(gradops.betainc_backward(torch.ones_like(x), 2, 1.0, x), 2 * x)
    with mp.workdps(30):
        expected = torch.full_like(x, float(mp.mpf(0.1) ** 4))
    torch.testing.assert_close(gradops.betaincinv(x, 1, 0.1), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_a_number_is_not_rounded_to_a_half_type():
    assert_same(gradops.betainc(1e5, 1e5, torch.tensor(0.5).half()), torch.tensor(0.5).half())
    assert_same(gradops.betaincinv(torch.tensor(2.0).half(), 3, 0.9999), torch.tensor(0.97054).half())


def test_numbers_alone():
    assert_same(gradops.betainc(3, 3, 1), torch.tensor(1.0))


def assert_near(function, point, expected, dtype, device, allowed=64):
    results = value_and_gradients(function, list(torch.tensor(point, dtype=dtype, device=device)))
    for k, (got, exact) in enumerate(zip(results, expected, strict=True)):
        assert ulps(got.item(), exact, abs(exact), dtype) <= allowed, (k, got, exact)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("betainc", [2, 2.0**-145, 0.25]),
        ("betainc", [2.0**-140, 2.0**-142, 0.25]),
        ("betainc", [2.0**-20, 2.0**125, 2.0**-126]),
        ("betaincinv", [1, 2.0**-140, 2.0**-140]),
        ("betaincinv", [2.0**-20, 2.0**125, 1 - 2.0**-21]),
        ("betaincinv", [2.0**-29, 2.0**-27, 0.800000011920929]),
        ("betaincinv", [2.0**-12, 2.0**-37, 2.0**-25]),
        ("betaincinv", [2.0**-50, 3 * 2.0**-50, 0.75]),
    ],
    ids=str,
)
@each_type
def test_extreme_shapes(target, name, point, dtype):
    assert_near(getattr(gradops, name), point, getattr(quantile_truth, name)(*point), dtype, target)


@pytest.mark.parametrize("name", NAMES[1:])
def test_float32_follows_float64_for_shapes_of_any_size(target, name):
    assert_float32_follows_float64(name, hard_points(name, -44, 38, 6000), target, BY_NAME[name].ulps)


@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.float32, 70), (torch.float32, 126), (torch.float64, 200), (torch.float64, 1022)],
    ids=str,
)
def test_the_mean_of_huge_shapes(target, dtype, power):
    """The peak is normal. At the highest powers, the sum of the shapes overflows."""
    unit = mp.mpf(2) ** power
    density = mp.npdf(0, 0, mp.sqrt(3 / (64 * unit)))
    expected = [0.5, -3 / (16 * unit) * density, 1 / (16 * unit) * density, density]
    assert_near(gradops.betainc, [2.0**power, 3 * 2.0**power, 0.25], expected, dtype, target)


@pytest.mark.parametrize(
    ("df", "t"), [(3, -0.5), (16, -0.1), (17, -4), (1e3, -2), (1e9, -0.5), (1e15, -3), (1e40, -1), (1e100, -2)]
)
def test_student_in_float64(target, df, t):
    def tail(df):
        height = mp.exp(mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2)) / mp.sqrt(mp.pi * df)
        density = height * (1 + t * t / df) ** (-(df + 1) / 2)
        return 0.5 + t * density * mp.hyp2f1((df + 1) / 2, 1, 1.5, t * t / (df + t * t)), density

    with mp.workdps(400):
        t, step = mp.mpf(t), mp.mpf(df) / 2**40
        p, density = tail(mp.mpf(df))
        by_df = (tail(df + step)[0] - tail(df - step)[0]) / (2 * step)
    assert_near(torch.ops.gradops._student_t_cdf, [df, float(t)], [p, by_df, density], torch.float64, target)
    expected = [t, -by_df / density, 1 / density]
    assert_near(torch.ops.gradops._student_t_icdf, [df, float(p)], expected, torch.float64, target)


@pytest.mark.parametrize("df", [1e-20, 1e-300, 5e-324])
def test_the_centre_of_student_with_a_tiny_df(target, df):
    density = mp.sqrt(df) / 2
    assert_near(torch.ops.gradops._student_t_cdf, [df, 0], [0.5, 0, density], torch.float64, target)
    assert_near(torch.ops.gradops._student_t_icdf, [df, 0.5], [0, 0, 1 / density], torch.float64, target)

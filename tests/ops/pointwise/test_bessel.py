"""What the table's sweeps do not reach in the Bessel functions."""

import math
from math import inf, nan

import mpmath as mp
import pytest
import torch
from helpers import assert_same, value_and_gradients
from truth import computed, ulps

import gradops

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@each_type
@pytest.mark.parametrize("order", [0, 1])
def test_waves_keep_their_phase_to_the_end_of_the_range(target, dtype, order):
    x = torch.logspace(1, math.log10(torch.finfo(dtype).max) - 0.01, 60, dtype=dtype, device=target)
    results = value_and_gradients([gradops.bessel_j0, gradops.bessel_j1][order], [x])
    with mp.workdps(350):
        for point, *got in zip(x.tolist(), *(y.tolist() for y in results), strict=True):
            exact = mp.besselj(order, point), (mp.besselj(order - 1, point) - mp.besselj(order + 1, point)) / 2
            assert all(ulps(y, want, point**-0.5, dtype) <= 8 for y, want in zip(got, exact, strict=True)), point


@pytest.mark.parametrize("order", [0, 1])
def test_the_patch_gives_the_waves_a_slope_and_all_digits(order):
    """torch 2.13's have no slope, and only seven digits in float64. They save nothing, so x may be overwritten."""
    leaf = torch.linspace(-9, 9, 20, dtype=torch.float64, requires_grad=True)
    x = leaf.clone()
    with gradops.patch():
        y = getattr(torch.special, f"bessel_j{order}")(x)
    x.zero_()
    for n, got in enumerate([y, *torch.autograd.grad(y.sum(), leaf)]):
        assert got.tolist() == pytest.approx([float(mp.besselj(order, t, n)) for t in leaf.tolist()], abs=1e-15)


@pytest.mark.parametrize(
    ("name", "at_zero", "at_infinity"),
    [
        ("i0", [1, 0, 0.5, 0, 0.375], [inf, inf]),
        ("i1", [0, 0.5, 0, 0.375, 0], [inf, inf]),
        ("i0e", [1, 0, 0.5, 0, 0.375], [0, 0]),
        ("i1e", [0, 0.5, 0, 0.375, 0], [0, 0]),
        ("bessel_j0", [1, 0, -0.5, 0, 0.375], [0, 0]),
        ("bessel_j1", [0, 0.5, 0, -0.375, 0], [0, 0]),
    ],
)
@each_type
def test_ends(target, dtype, name, at_zero, at_infinity):
    function, (zero, infinity, not_a_number) = (
        getattr(gradops, name),
        torch.tensor([0, inf, nan], dtype=dtype).to(target),
    )
    derivatives = [y for order in range(1, len(at_zero)) for y in computed(function, [zero], order)]
    assert [y.item() for y in derivatives] == at_zero
    assert [y.item() for y in computed(function, [infinity], 1)] == at_infinity
    assert all(y.isnan() for order in (1, 2, 3) for y in computed(function, [not_a_number], order))


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("i1", lambda x: mp.besseli(1, x)),
        ("i0e", lambda x: mp.besseli(0, x) * mp.exp(-x)),
        ("i1e", lambda x: mp.besseli(1, x) * mp.exp(-x)),
        ("bessel_j1", lambda x: mp.besselj(1, x)),
    ],
)
def test_seventh_derivative(target, name, exact):
    x = torch.tensor([1e-3, 0.7, 3.1, 3.3, 9, 17, 300], dtype=torch.float64, device=target)
    with mp.workdps(40):
        expected = [float(mp.diff(exact, point, 7)) for point in x.tolist()]
    assert computed(getattr(gradops, name), [x], 7)[0].tolist() == pytest.approx(expected, rel=1e-13, abs=0)


@each_type
@pytest.mark.parametrize("v", [0, 1e-3, 0.5, 2.9, 3, 11.9, 31.7, 255, 1023.3])
def test_log_iv_of_any_order(target, dtype, v):
    """The points lie around the switch of methods, and around the root near 2 v / 3."""
    points = [1e-30, 1e-3, 1, 5, 11.9, 12.1, 31.9, 32.1, 1e3, 1e7, 1e15, *(share * v for share in (0.6, 0.67, 1) if v)]
    x = torch.tensor(points, dtype=dtype, device=target)
    results = [y.tolist() for order in (1, 2) for y in computed(lambda x: gradops.log_iv(v, x), [x], order)]
    with mp.workdps(120):
        for t, value, slope, curvature in zip(map(mp.mpf, x.tolist()), *results, strict=True):
            plain = mp.besseli(v, t, maxterms=10**6)
            exact = v / t + mp.besseli(mp.mpf(v) + 1, t, maxterms=10**6) / plain
            bend = 1 + (v / t) ** 2 - exact / t - exact**2
            assert ulps(value, mp.log(plain), max(abs(mp.log(plain)), min(v, 1)), dtype) <= 16, t
            assert ulps(slope, exact, exact, dtype) <= 16, t
            assert ulps(curvature, bend, max(abs(bend), (t + v + 1) ** -2), dtype) <= 256, t


def test_log_iv_agrees_with_scipy():
    x = torch.logspace(-1, 4, 200, dtype=torch.float64)
    for v in [0, 1, 7.5, 63]:
        expected = torch.from_numpy(pytest.importorskip("scipy.special").ive(v, x.numpy())).log() + x
        torch.testing.assert_close(gradops.log_iv(v, x), expected, rtol=1e-13, atol=1e-13)


def test_log_iv_at_the_ends(target):
    x = torch.tensor([0, inf, -1, nan], device=target)
    for v, value, slope in [(0, 0, 0), (2, -inf, inf)]:
        got = value_and_gradients(lambda x, v=v: gradops.log_iv(v, x), [x])
        assert_same(torch.stack(got).cpu(), torch.tensor([[value, inf, nan, nan], [slope, 1, nan, nan]]))


@pytest.mark.parametrize("v", [-0.5, inf, nan])
def test_log_iv_refuses_an_invalid_order(v):
    with pytest.raises(ValueError, match=r"gradops\.log_iv: v must be finite and not negative"):
        gradops.log_iv(v, torch.ones(2))


def test_log_iv_refuses_a_third_derivative():
    with pytest.raises(NotImplementedError, match="log_iv has derivatives up to the second order"):
        computed(lambda x: gradops.log_iv(1, x), [torch.ones(2)], 3)


def test_the_usual_stable_logarithm_of_i0_has_its_curvature_at_zero():
    with gradops.patch():
        assert computed(lambda x: torch.special.i0e(x).log() + x.abs(), [torch.tensor(0.0)], 2)[0] == 0.5


def test_log_iv_refuses_a_tensor_for_its_order():
    """Its gradient would be dropped."""
    with pytest.raises(TypeError, match=r"gradops\.log_iv: v must be a Python number"):
        gradops.log_iv(torch.tensor(1.0, requires_grad=True), torch.ones(2))

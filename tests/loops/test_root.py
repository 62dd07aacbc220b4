"""gradops.find_root against closed forms and mpmath."""

import math

import pytest
import torch
from looping import check_every_mode, leaves, with_derivatives
from torch.testing import assert_close

import gradops

mpmath = pytest.importorskip("mpmath")
INF, NAN = math.inf, math.nan
FULL = [torch.float32, torch.float64]


def ulps_between(got, truth):
    return ((got.double() - truth).abs() / truth.abs() / torch.finfo(got.dtype).eps).max().item()


@pytest.mark.parametrize("dtype", FULL)
@pytest.mark.parametrize(
    ("f", "low", "high"),
    [
        (lambda m, x, a: x * m.exp(x) - a, 0, 9),
        (lambda m, x, a: x - 0.5 * m.sin(x) - a, -1, 9),
        (lambda m, x, a: x**3 + x - a, -INF, INF),
        (lambda m, x, a: m.log(x) + x - a, 0, INF),
        (lambda m, x, a: a - m.erf(x) - x, 50, -50),
    ],
)
def test_roots_and_their_slopes_against_mpmath(target, dtype, f, low, high):
    a = torch.linspace(0.3, 5, 37, device=target, dtype=dtype, requires_grad=True)
    root = gradops.find_root(lambda x, a: f(torch, x, a), low, high, a)
    with mpmath.workdps(30):
        pairs = [
            (mpmath.findroot(lambda x, y=y: f(mpmath, x, y), x), y)
            for x, y in zip(root.tolist(), a.tolist(), strict=True)
        ]
        slopes = [
            -mpmath.diff(lambda *z: f(mpmath, *z), at, (0, 1)) / mpmath.diff(lambda *z: f(mpmath, *z), at, (1, 0))
            for at in pairs
        ]
    truth = torch.tensor([[float(x) for x, _ in pairs], [float(x) for x in slopes]], dtype=torch.float64, device=target)
    assert ulps_between(root, truth[0]) <= 4
    assert ulps_between(torch.autograd.grad(root.sum(), a)[0], truth[1]) <= 8


@pytest.mark.parametrize("dtype", FULL)
@pytest.mark.parametrize(
    "shape",
    [lambda d: d, torch.sign, lambda d: d.clamp(-1e-3, 1e-3), lambda d: torch.where(d > 0, 1e30, d), torch.atan],
)
def test_the_sign_changes_between_neighbours_anywhere_in_the_range(target, dtype, shape):
    span = 0.999 * math.log2(torch.finfo(dtype).max) - 2
    a = (torch.linspace(-span, span, 61, dtype=torch.float64).exp2() * (-1) ** torch.arange(61)).to(target, dtype)
    assert torch.equal(gradops.find_root(lambda x, a: shape(x - a), -INF, INF, a), a)
    jump = gradops.find_root(lambda x, a: torch.where(x > a, 2.0, -1.0), -INF, INF, a)
    assert torch.equal(jump.to(dtype), a) or (dtype == torch.float64 and ulps_between(jump, a.double()) <= 1)


@pytest.mark.parametrize(
    ("f", "low", "high", "root"),
    [
        (lambda x: x * x + 1, -1, 1, NAN),
        (lambda x: x * x - 1, -2, 2, NAN),
        (lambda x: x * NAN, -1, 1, NAN),
        (lambda x: x, NAN, 1, NAN),
        (lambda x: torch.where(x == x, x, 1.0), -1, NAN, NAN),
        (lambda x: x - 1, 1, 3, 1),
        (lambda x: x - 3, 1, 3, 3),
        (lambda x: x - 2, 2, 2, 2),
        (lambda x: x, -1, 3, 0),
        (lambda x: (x - 1) ** 7, 0, 3, 1),
        (lambda x: x.sigmoid(), -INF, INF, -INF),
        (lambda x: x * x.log() - 2 * math.log(2), 0, 9, 2),  # NaN at a bound
        (lambda x: x.sqrt() - 2, -9, 9, 4),
        (lambda x: (-x).sqrt() - 2, -9, 9, -4),
        (lambda x: x.sqrt() + 2, -9, 9, NAN),  # the edge of the domain is no root
        (lambda x: x**3 - 3 * x - 18, -INF, INF, 3),  # NaN at both
        (lambda x: torch.ones_like(x), 0, 1, NAN),
        (lambda x: (3**x - 1) / x - 2, -2, 2, 1),  # NaN at the first midpoint
        (lambda x: (3**-x - 1) / x + 2, -2, 2, -1),
        (lambda x: torch.where(x.abs() < 5, NAN, x - 8), -9, 9, 8),
        (lambda x: torch.where(x.abs() < 5, NAN, x + 8), -9, 9, -8),
        (lambda x: torch.where(x.abs() < 5, NAN, x), -9, 9, NAN),
    ],
)
def test_hard_brackets(target, f, low, high, root):
    """Each lane has a neighbour that needs more rounds."""
    low, high = (torch.tensor([x, y], device=target) for x, y in [(low, -1e30), (high, 1e20)])
    is_first = torch.tensor([True, False], device=target)
    found = gradops.find_root(lambda x: torch.where(is_first, f(x), (x - 5).sign()), low, high)
    assert_close(found, torch.tensor([root, 5.0], device=target), rtol=2e-7, atol=0, equal_nan=True)


def test_the_yield_of_an_annuity_is_not_the_noise_around_0(target):
    price = torch.tensor([6.0, 7.0, 8.0, 9.0], dtype=torch.float64, device=target)
    rate = gradops.find_root(lambda r, price: (1 - (1 + r) ** -10) / r - price, -0.5, 0.5, price)
    assert_close(sum((1 + rate) ** -k for k in range(1, 11)), price)


def test_a_gradient_whose_slopes_are_tiny(target):
    y = torch.tensor(1e-10, device=target, requires_grad=True)
    root = gradops.find_root(lambda x, y: x.exp() - y * 1e-30, -200, 0, y)
    assert_close(torch.autograd.grad(root, y)[0], 1 / y, rtol=1e-3, atol=0)


def test_every_mode(device):
    def function(high, a, b):
        return gradops.find_root(lambda x, a, power: x**power * x.exp() - a * b, 0, 9 + high, a, 1.5)

    check_every_mode(function, leaves((1,), (2, 3), (3,), device=device))


def test_derivatives_up_to_the_fourth(target):
    a, b = leaves((4, 1), (3,), device=target)
    root = gradops.find_root(lambda x, a: b * x * x * x - a, 0, INF, a)
    assert_close(with_derivatives(root, [a, b], 4), with_derivatives((a / b) ** (1 / 3), [a, b], 4))
    assert {edge[0].variable for edge in root.grad_fn.next_functions if edge[0]} == {a, b}


def test_the_implicit_gamma_gradient(target):
    (a,) = leaves((20,), device=target)
    root = gradops.find_root(lambda x, a: gradops.gammainc(a, x) - 0.3, 0, INF, a)
    assert_close(root, gradops.gammaincinv(a, torch.full_like(a, 0.3)))
    assert_close(torch.autograd.grad(root.sum(), a)[0], gradops.gamma_implicit_grad(a, root))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_round_once(target, dtype):
    a = torch.linspace(0.5, 60, 99, device=target).to(dtype)
    assert torch.equal(gradops.find_root(lambda x, a: x * x - a, 0, 1e9, a), a.double().sqrt().to(dtype))


def test_shapes_and_types(device):
    def root_of(low, *args):
        return gradops.find_root(lambda x, *a: x - sum(a, 0.5), low, 9, *args)

    assert root_of(0).dtype == torch.float32 and root_of(0) == 0.5
    assert root_of(torch.zeros(2, 1, dtype=torch.float64, device=device), torch.ones(3, device=device)).shape == (2, 3)
    assert root_of(torch.zeros(2, dtype=torch.float64, device=device)).dtype == torch.float64
    assert root_of(0, torch.arange(2, device=device)).tolist() == [0.5, 1.5]
    assert root_of(0, torch.ones(0, 3, device=device)).shape == (0, 3)
    assert root_of(0, torch.ones(3, 4, device="meta")).shape == (3, 4)
    a = torch.rand(3, 4, 5, device=device).permute(2, 0, 1)
    assert_close(root_of(0, a), a + 0.5, check_stride=True)


def test_a_lane_has_the_same_bits_in_any_company(target):
    a = torch.randn(700, device=target) * 10 ** (4 * torch.randn(700, device=target))
    whole, part = (
        gradops.find_root(lambda x, a: x + x.sin() * 0.9 + x.tanh() - a, -1e20, 1e20, x) for x in (a, a[333:340])
    )
    assert torch.equal(whole[333:340], part)


def test_an_entry_with_no_root_spoils_no_other(target):
    a, b = (
        torch.tensor([4.0, -1.0, NAN], device=target, requires_grad=True),
        torch.ones((), device=target, requires_grad=True),
    )
    root = gradops.find_root(lambda x, a: b * x * x - a, 0, 9, a)
    of_a, of_b = torch.autograd.grad(root[0], (a, b), create_graph=True)
    assert of_a.tolist() == [0.25, 0, 0] and of_b == -1
    assert torch.autograd.grad(of_b, b, retain_graph=True)[0] == 1.5
    assert torch.autograd.grad(gradops.find_root(torch.sub, 0, 9, a).sum(), a)[0].isnan().tolist() == [
        False,
        True,
        True,
    ]
    assert torch.autograd.grad(root.sum(), a)[0].isnan().tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("f", "limit"),
    [
        (lambda x, a: x.sqrt() - a.sqrt(), 1),
        (lambda x, a: x.sqrt() - a, 0),
        (lambda x, a: x**3 - a**3, 1),
        (lambda x, a: x * x - a, INF),
    ],
)
def test_a_singular_root_is_right_or_loud(device, f, limit):
    a = torch.zeros((), device=device)
    for derivative in (torch.func.grad, torch.func.jacfwd):
        slope = derivative(lambda a: gradops.find_root(f, 0, 1, a))(a)
        assert slope.isnan() or slope == limit


JUMPS = {
    "a step": (lambda x, a, b: x - b + 10.0 * (x > a * a), lambda a, b: a * a),
    "a choice": (lambda x, a, b: torch.where(x * b <= a, x - 9, x.exp() * a), lambda a, b: a / b),
    "a sign": (lambda x, a, b: (x - a * b).sign() * 9 + x, lambda a, b: a * b),
    "a staircase": (lambda x, a, b: (x / a).floor() - 1.5 + x * b / 99, lambda a, b: 2 * a),
    "a remainder": (lambda x, a, b: x - x % (a * 2) - a + b / 99, lambda a, b: 2 * a),
    "a jump elsewhere": (lambda x, a, b: x * a - b + 10.0 * (x > 7), lambda a, b: b / a),
}


@pytest.mark.parametrize("dtype", FULL)
@pytest.mark.parametrize(("f", "place"), JUMPS.values(), ids=JUMPS)
def test_a_root_at_a_jump_moves_with_the_jump(f, place, dtype):
    a, b = (torch.linspace(*span, 50, dtype=dtype, requires_grad=True) for span in [(0.7, 1.5), (2.1, 2.9)])

    def derivatives(y):
        first = torch.autograd.grad(y.sum(), [a, b], create_graph=True, materialize_grads=True)
        return y, first, torch.autograd.grad((first[0] * a).sum(), [a, b], materialize_grads=True)

    assert_close(derivatives(gradops.find_root(f, 0.1, 6.9, a, b)), derivatives(place(a, b)))


def test_a_root_at_a_kink_has_the_slope_of_one_side():
    y = torch.linspace(0.5, 2, 200, requires_grad=True)
    at = y.detach() / 3
    x = gradops.find_root(lambda x, y: torch.where(x > at, x - at, 2 * (x - at)) + 3 * at - y, -9, 9, y)
    assert set(torch.autograd.grad(x.sum(), y)[0].tolist()) <= {0.5, 1.0}

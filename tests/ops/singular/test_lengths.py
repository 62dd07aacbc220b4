"""The Hessian of a smooth function of a length, at the origin."""

import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, hvp

import gradops

LENGTHS = {
    "norm": lambda r: r.norm(dim=-1),
    "norm with keepdim": lambda r: torch.linalg.vector_norm(r.mT, dim=0, keepdim=True),
    "our norm": lambda r: gradops.norm(r, -1),
    "a root": lambda r: r.square().sum(-1).sqrt(),
    "hypot": lambda r: torch.hypot(*r.unbind(-1)),
    "hypot that broadcasts": lambda r: torch.stack([torch.hypot(x[0].expand(2), x[1]).mean() for x in r]),
    "dist": lambda r: torch.stack([torch.dist(x, x.new_zeros(2)) for x in r]),
    "fused hypot": gradops.fuse(lambda r: torch.hypot(r[:, 0] * 1, r[:, 1] * 1)),
    "cdist": lambda r: torch.cdist(r, r.new_zeros(1, 2)),
    "cdist in y": lambda r: gradops.cdist(r.new_zeros(1, 2), r),
}
# Each with its Taylor series in the squared length, which is exact near the origin.
FUNCTIONS = {
    "cos": (torch.cos, lambda q: sum((-q) ** k / math.factorial(2 * k) for k in range(9))),
    "sinc": (lambda n: torch.sinc(n / math.pi), lambda q: sum((-q) ** k / math.factorial(2 * k + 1) for k in range(9))),
    "fused": (gradops.fuse(lambda n: (-(3 * n) * (n / 2)).exp()), lambda q: (-1.5 * q).exp()),
    "huber": (lambda n: torch.nn.functional.huber_loss(n, torch.zeros_like(n), reduction="none"), lambda q: q / 2),
    "masked": (lambda n: n.cos().where(n > 0, 0), lambda q: (q + (q == 0)).sqrt().cos().where(q > 0, 0)),
}


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize(("function", "of_square"), FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("length", LENGTHS.values(), ids=LENGTHS)
def test_the_hessian_is_its_limit(length, function, of_square, vectorize):
    r = torch.tensor([[0, 0], [0.3, -0.4], [0, 0]], dtype=torch.float64)
    weights = torch.tensor([1.0, 2.0, -4.0])
    expected = hessian(lambda r: (weights * of_square(r.square().sum(-1))).sum().square(), r)
    with gradops.patch():
        got = hessian(lambda r: (weights * function(length(r)).flatten()).sum().square(), r, vectorize=vectorize)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("distances", [lambda x: gradops.cdist(x, x), lambda x: gradops.norm(x[:, None] - x, -1)])
def test_the_diagonal_of_a_distance_matrix_takes_no_further_pass(distances):
    x, passes = torch.randn(5, 3, requires_grad=True), []
    d = distances(x)
    d.register_hook(lambda grad: grad.register_hook(passes.append) and None if grad.requires_grad else None)
    (forces,) = torch.autograd.grad(d.cos().sum(), x, create_graph=True)
    forces.square().sum().backward()
    assert len(passes) == 1 and x.grad.isfinite().all()


@pytest.mark.parametrize(
    "length", [lambda x: gradops.hypot(x, 0.0), lambda x: gradops.hypot(0 * x.detach(), x), gradops.norm]
)
def test_a_constant_operand_and_a_product_with_the_hessian(length):
    x = torch.zeros(1)
    assert hessian(lambda x: length(x).cos().sum(), x).item() == -1
    assert hvp(lambda x: length(x).cos().sum(), x, x + 2)[1].item() == -2


def forward_over_reverse(f):
    def first_column(r):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(r.clone().requires_grad_(), torch.eye(r.numel(), dtype=r.dtype)[0].view_as(r))
            return forward_ad.unpack_dual(torch.autograd.grad(f(x), x, create_graph=True)[0]).tangent

    return first_column


TRANSFORMS = {
    "hessian": lambda f: lambda r: func.hessian(f)(r)[0, 0],
    "jacrev twice": lambda f: lambda r: func.jacrev(func.jacrev(f))(r)[0, 0],
    "a batch of hessians": lambda f: lambda r: func.vmap(func.hessian(f))(r[None])[0, 0, 0],
    "forward mode": forward_over_reverse,
}
SPELLINGS = LENGTHS | {"a root of products": lambda r: ((x := r[:, 0]) * x + 2 * r[:, 1] ** 2 / 2) ** 0.5}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("length", SPELLINGS.values(), ids=SPELLINGS)
def test_under_a_transform_the_hessian_is_loud_unless_it_is_masked(length, transform):
    r, keeps = torch.tensor([[0, 0], [0.3, -0.4]], dtype=torch.float64), torch.tensor([False, True])
    with gradops.patch():
        assert transform(lambda r: length(r).cos().sum())(r)[0, 0].isnan()
        assert not transform(lambda r: length(r).flatten().cos().where(keeps, 0).sum())(r).any()


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(
    "distances",
    [
        lambda x: torch.cdist(x, x),
        lambda x: (x[:, None] - x).norm(dim=-1),
        lambda x: (x[:, None] - x).square().sum(-1).sqrt(),
        lambda x: torch.hypot(*(x[:, None] - x).unbind(-1)),
    ],
)
def test_under_a_transform_the_diagonal_of_a_distance_matrix_is_right(distances, transform):
    x = torch.randn(4, 2, dtype=torch.float64)
    expected = transform(lambda x: (-(x[:, None] - x).square().sum(-1)).exp().sum())(x)
    with gradops.patch():
        torch.testing.assert_close(transform(lambda x: (-distances(x).square()).exp().sum())(x), expected)


FLAT = {
    "a cube": lambda n: n**3,
    "a fractional power": lambda n: (n / 3).pow(2.5) * 2,
    "a copy": lambda n: n.clone()[None] ** 3,
    "products": lambda n: n * n * n,
    "a square of a square": lambda n: (-n).square() ** 2,
    "weights": lambda n: (torch.full_like(n, 3) * n * n**2).exp(),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("function", FLAT.values(), ids=FLAT)
@pytest.mark.parametrize("length", ["norm", "a root", "hypot", "cdist"])
def test_under_a_transform_a_power_above_two_has_no_curvature(length, function, transform):
    r, length = torch.tensor([[0, 0], [0.3, -0.4]], dtype=torch.float64), LENGTHS[length]
    with gradops.patch():
        assert not transform(lambda r: function(length(r)).sum())(r).any()
        assert transform(lambda r: (function(n := length(r)) + n.cos()).sum())(r)[0, 0].isnan()


@pytest.mark.parametrize("function", [lambda n, m: (n * m) ** 2, lambda n, m: (n.cos() + 1) ** 3])
def test_under_a_transform_other_powers_stay_loud(function):
    r = torch.tensor([[0, 0], [0.3, -0.4]], dtype=torch.float64)
    with gradops.patch():
        got = func.hessian(lambda r: function(r.norm(dim=-1), r.flip(0).norm(dim=-1)).sum())(r)
    assert got[0, 0, 0, 0].isnan()

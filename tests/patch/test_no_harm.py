"""Under patch(), no gradient of a whole formula is worse than stock torch's. float64 is the truth."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import value_and_gradients
from torch import distributions

import gradops

STOCK = contextlib.nullcontext()


def beside(x, other):
    return torch.stack([x, torch.full_like(x, other)], -1)


# Each divides by a rounded value, which only a slope from that value cancels.
FORMULAS = {
    "cross_entropy": (lambda x: F.binary_cross_entropy(x.sigmoid(), 0 * x.detach(), reduction="none"), 0, 25),
    "odds": (lambda x: torch.special.expit(x) / (1 - torch.special.expit(x) + 1e-9), 0, 25),
    "logit": (lambda x: (x + 0).sigmoid_().logit(), -25, 25),
    "squash": (lambda x: torch.log1p(1e-7 - x.tanh() ** 2), -12, 12),
    "atanh": (lambda x: x.tanh().atanh(), -12, 12),
    "expm1": (lambda x: torch.log(x.expm1() + 1 + 1e-12), -25, 3),
    "softsign": (lambda x: torch.log(1 - F.softsign(x.exp()) + 1e-12), 0, 10),
    "unit_vector": (lambda x: torch.log(1 - F.normalize(beside(x.exp(), 1), dim=-1)[:, 0] + 1e-12), 0, 10),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("sees_numbers")
def test_a_formula_that_divides_by_a_rounded_value(name, dtype, mode):
    function, low, high = FORMULAS[name]

    def slope(x):
        if mode == "reverse":
            return value_and_gradients(function, [x])[1].double()
        return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1].double()

    x = torch.linspace(low, high, 4000).to(dtype)
    truth, stock = slope(x.double()), slope(x)
    with gradops.patch():
        patched = slope(x)
    theirs, ours = ((y - truth).abs().nan_to_num(math.inf, math.inf).view(-1, 200).amax(1) for y in (stock, patched))
    rounding = 8 * torch.finfo(dtype).eps * truth.abs().view(-1, 200).amax(1) + torch.finfo(dtype).tiny
    assert (ours <= 4 * theirs + rounding).all()


@pytest.mark.parametrize("exact_tails", [False, True])
def test_an_exact_slope_does_no_harm_even_on_request(exact_tails):
    def gradient(**options):
        with gradops.patch(exact_tails=exact_tails, **options):
            return value_and_gradients(FORMULAS["cross_entropy"][0], [torch.tensor(17.0)])[1].item()

    assert gradient() == gradient(skip="exp") == pytest.approx(1)
    assert gradient(stabilize=False) in (0, pytest.approx(1))


@pytest.mark.parametrize(
    ("draw", "slope_of_the_mean"),
    [
        (lambda a: distributions.Gamma(a, 2.0).rsample().log(), lambda a: a.polygamma(1)),
        (lambda a: distributions.Chi2(2 * a).rsample().log(), lambda a: a.polygamma(1)),
        (lambda a: distributions.Beta(a, 1.0).rsample().log(), lambda a: a**-2),
        (lambda a: (-distributions.Beta(1.0, a).rsample()).log1p(), lambda a: a**-2),
        (lambda a: distributions.Dirichlet(beside(a, 1)).rsample()[:, 0].log(), lambda a: a**-2),
        (lambda a: distributions.StudentT(2 * a).rsample().abs().log(), lambda a: (1 / a - a.polygamma(1)) / 2),
    ],
    ids=["Gamma", "Chi2", "Beta", "Beta near 1", "Dirichlet", "StudentT"],
)
@pytest.mark.parametrize("shape", [0.003, 0.02, 0.1])
def test_a_sampler_has_no_more_bias_than_in_torch(draw, slope_of_the_mean, shape):
    def bias(scope):
        a = torch.tensor(shape, requires_grad=True)
        with scope:
            draw(a.expand(100_000)).mean().backward()
        return abs(1 - a.grad / slope_of_the_mean(a.detach())).nan_to_num(math.inf)

    assert bias(gradops.patch()) <= min(bias(STOCK), 1) + 0.02


def test_a_dirichlet_with_a_zero_shape_draws_as_in_torch():
    with gradops.patch():
        draw = distributions.Dirichlet(torch.tensor([[0.0, 1, 2], [0, 0, 0]]), validate_args=False).sample()
    assert draw[0, 0] < 1e-37
    torch.testing.assert_close(draw.sum(-1), torch.ones(2))

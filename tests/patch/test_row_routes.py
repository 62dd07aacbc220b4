"""What the patch mends in softmax, the losses and the distances, and what it keeps of torch's."""

import math
from math import exp, inf

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_on_gradops, value_and_gradients
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import gradops


@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (lambda x: nn.CrossEntropyLoss()(x, torch.tensor(0)), [20, 0], [-exp(-20), exp(-20)]),
        (lambda x: nn.BCEWithLogitsLoss()(x, torch.ones(1)), [20], [-exp(-20)]),
        (lambda x: nn.Softmax(0)(x - inf)[0], [1, 2], [0, 0]),
        (lambda x: nn.LogSoftmax(0)(x - inf)[0], [1, 2], [0, 0]),
        (lambda x: torch.cdist(x[:, None], torch.full((30, 1), 100.0))[0, 0], [100.001], [1]),
        (lambda x: x.logcumsumexp(0)[-1], [-inf, 1000, 1000], [0, 0.5, 0.5]),
        (lambda x: nn.CosineSimilarity(0)(x, torch.tensor([1e30, 0])), [0, 1e30], [1e-30, 0]),
    ],
)
def test_gradients_that_torch_loses(function, x, gradient):
    with gradops.patch():
        got = value_and_gradients(function, [torch.tensor(x, dtype=torch.float32)])[1]
    torch.testing.assert_close(got, torch.tensor(gradient, dtype=torch.float32), rtol=1e-6, atol=0)


def test_cosine_similarity_keeps_its_eps():
    u, v = torch.randn(2, 6, 4, dtype=torch.float64)
    u[:2] /= 100
    v[1:3] /= 100
    u[5] = 0
    formula = lambda u, v: (F.normalize(u, eps=0.2) * F.normalize(v, eps=0.2)).sum(1)  # noqa: E731
    cosine = gradops.patch()(lambda u, v: F.cosine_similarity(u, v, eps=0.2))
    torch.testing.assert_close(cosine(u, v), F.cosine_similarity(u, v, eps=0.2))
    torch.testing.assert_close(value_and_gradients(cosine, [u, v]), value_and_gradients(formula, [u, v]))
    assert gradgradcheck(cosine, [u.requires_grad_(), v.requires_grad_()], check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("exact_tails", [False, True])
def test_softmax_in_every_mode(name, exact_tails):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    function = gradops.patch(exact_tails=exact_tails)(lambda x: getattr(x, name)(0))
    assert ran_on_gradops(function(x))
    assert gradcheck(function, [x], check_forward_ad=True)
    assert gradgradcheck(function, [x], check_fwd_over_rev=True)


def test_exact_tails_reach_softmax():
    with gradops.patch(exact_tails=True):
        gradient = value_and_gradients(lambda x: x.softmax(0)[0], [torch.tensor([30.0, 0])])[1]
    torch.testing.assert_close(gradient, torch.tensor([exp(-30), -exp(-30)]), rtol=1e-6, atol=0)


def test_a_bad_label_gets_the_error_of_torch():
    with gradops.patch(), pytest.raises(IndexError, match=r"^Target 3 is out of bounds"):
        F.cross_entropy(torch.ones(1, 3, requires_grad=True), torch.tensor([3]))


@pytest.mark.parametrize("length", [2, 700])
def test_a_confident_log_softmax_keeps_its_small_slope(target, length):
    x = torch.zeros(length, device=target)
    x[0] = 30
    miss = (length - 1) / (math.exp(30) + length - 1)
    function = gradops.patch()(lambda x: F.log_softmax(x, 0)[0])
    for slope in (value_and_gradients(function, [x])[1], torch.func.grad(function)(x), torch.func.jacfwd(function)(x)):
        assert [slope[0].item(), slope[1:].sum().item()] == pytest.approx([miss, -miss], rel=1e-5, abs=0)

"""A saturating op takes its exact slope, unless a pole follows it."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import value_and_gradients
from torch import tensor
from torch.utils.checkpoint import checkpoint

import gradops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
WAYS = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(f, fullgraph=True),
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
}


class Logarithm(torch.autograd.Function):
    @staticmethod
    def forward(context, y):
        context.save_for_backward(y)
        return -(1 - y + 1e-12).log()

    @staticmethod
    def backward(context, grad):
        return grad / (1 - context.saved_tensors[0] + 1e-12)


def gradient(function, at, dtype=torch.float32, device="cpu"):
    x = tensor([at], dtype=dtype, device=device, requires_grad=True)
    function(x).backward()
    return x.grad.item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "loss",
    [
        lambda y: F.binary_cross_entropy(F.avg_pool1d(y[None], 1), y.new_zeros(1, 1)),
        lambda y: -torch.log(1 - y.roll(1) + 1e-12),
        lambda y: 2 * y.roll(1).clamp(max=1 - 6e-8).atanh(),
        lambda y: Logarithm.apply(y).sum(),
    ],
)
def test_no_gradient_is_blown_up(way, loss, device):
    """The truth is 1 in each case, and torch gives 0 or about 1."""
    torch.compiler.reset()
    sigmoid = WAYS[way](lambda x: gradops.sigmoid(x))
    for at in (15.5, 16.6, 17.0):
        assert 0 <= gradient(lambda x: loss(sigmoid(x)), at, device=device) <= 1.001


@pytest.mark.parametrize("way", WAYS)
def test_the_slope_is_exact_where_no_pole_follows(way, device):
    torch.compiler.reset()
    tanh = WAYS[way](lambda x: gradops.tanh(x))
    got = gradient(lambda x: (tanh(x) @ x.new_ones(1, 1) / 2).square().sum(), 10.0, device=device)
    assert got == pytest.approx(0.5 / math.cosh(10) ** 2, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_formula_on_a_direct_op_is_rescued_without_a_patch(dtype, device):
    loss = lambda x: F.binary_cross_entropy(gradops.sigmoid(x), torch.zeros_like(x))  # noqa: E731
    assert gradient(loss, 17.0, dtype, device) == pytest.approx(1)
    x = tensor([17.0], dtype=dtype, device=device)
    for function in loss, lambda x: gradops.sigmoid(x).logit(), lambda x: gradops.tanh(x).atanh():
        assert torch.func.jvp(function, (x,), (torch.ones_like(x),))[1].item() == pytest.approx(1)
    assert gradient(lambda x: torch.log(1 - gradops.tanh(x) ** 2), 12.0, dtype, device) == pytest.approx(-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_takes_the_slope_of_torch_before_a_pole(dtype):
    def gradients(softmax):
        return value_and_gradients(lambda x: torch.log(1 - softmax(x, 0)[0] + 1e-12), [tensor([17.0, 0], dtype=dtype)])[
            1
        ]

    torch.testing.assert_close(gradients(gradops.softmax), gradients(torch.softmax), rtol=0.01, atol=0)

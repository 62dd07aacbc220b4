"""cumprod where a partial product is 0, or leaves the range of its type."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from helpers import assert_same, value_and_gradients
from torch import func

import gradops

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

FACTORS = st.sampled_from([0.0, 1.0, -1.5, 0.3, 1e-30, -1e-20, 1e-5, 1e25, -1e30])


def rounded(exact):
    return torch.tensor([float(x) for x in exact], dtype=torch.float64).float()


@hypothesis.settings(
    max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(row=st.lists(FACTORS, min_size=1, max_size=8))
def test_each_entry_of_the_jacobian(target, row):
    x = torch.tensor(row)
    factors = list(map(Fraction, x.tolist()))
    slopes = [
        [math.prod(factors[:k] + factors[k + 1 : n + 1]) * (k <= n) for k in range(len(x))] for n in range(len(x))
    ]
    close = {"rtol": 1e-6, "atol": torch.finfo(x.dtype).tiny, "check_device": False}
    function, x = lambda x: gradops.cumprod(x, 0), x.to(target)
    torch.testing.assert_close(function(x), rounded(math.prod(factors[: n + 1]) for n in range(len(x))), **close)
    for jacobian in [
        torch.autograd.functional.jacobian(function, x),
        func.jacrev(function)(x),
        func.jacfwd(function)(x),
    ]:
        torch.testing.assert_close(jacobian, torch.stack(list(map(rounded, slopes))), **close)


@pytest.mark.parametrize("row", [[2.0, 0, 3, 5], [0.0, 0, 3, 5], [2.0, 0, 3, 0], [0.0, 0, 0, 0]], ids=str)
def test_higher_derivatives_at_zeros(device, row):
    x = torch.tensor(row, dtype=torch.float64, device=device)
    ours, written_out = lambda x: gradops.cumprod(x, 0), lambda x: torch.stack(list(itertools.accumulate(x, torch.mul)))
    for transforms in [[func.jacrev, func.jacfwd], [func.jacrev] * 2, [func.jacfwd] * 2, [func.jacrev] * 3]:
        functions = [ours, written_out]
        for transform in transforms:
            functions = list(map(transform, functions))
        assert_same(*(function(x) for function in functions))


def test_a_long_row(target):
    x, grad = 1 + torch.randn(2, 3, 20000, device=target) / 100
    got = value_and_gradients(lambda x: gradops.cumprod(x, 1), [x], grad)
    expected = value_and_gradients(lambda x: x.cumprod(1), [x.double()], grad.double())
    torch.testing.assert_close([y.double() for y in got], expected, rtol=3e-7, atol=0)


def test_a_mask_removes_what_follows_a_bad_entry(target):
    x = torch.tensor([2, 3, math.nan, math.inf], device=target)
    assert value_and_gradients(lambda x: gradops.cumprod(x, 0)[:2], [x])[1].tolist() == [4, 2, 0, 0]

"""Seeded random programs of stock ops do under patch() what they do in stock torch. float64 is the truth."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_on_gradops

import gradops

SMOOTH = [
    *[torch.sigmoid, torch.tanh, torch.sin, torch.atan, torch.asinh, torch.erf, torch.square, torch.special.ndtr],
    *[F.softplus, F.gelu, F.silu, F.mish, F.logsigmoid, F.softsign, F.leaky_relu, torch.abs],
    lambda x: x.clamp(-3, 3).exp(),
    lambda x: x.clamp(max=1).expm1().log1p(),
    lambda x: (1 - x.sigmoid() + 1e-3).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: 2 ** x.clamp(-4, 4),
    lambda x: F.normalize(x, dim=0),
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x + x.norm(dim=1)[:, None],
    lambda x: torch.linalg.cross(x, x.detach().flip(1)),
    lambda x: x + torch.linalg.solve(x.tanh().float() + 4 * torch.eye(3), x[0].float()).to(x.dtype)[..., None],
]
BINARY = [torch.mul, torch.add, torch.logaddexp, lambda x, y: x / (y.abs() + 1), lambda x, y: torch.hypot(x, y * y + 1)]
IN_PLACE = [torch.sigmoid_, torch.tanh_, torch.sin_, torch.relu_, lambda x: x.clamp_(-2, 2), lambda x: F.silu(x, True)]
IN_PLACE += [lambda x: x.mul_(0.5), lambda x: x[0].tanh_(), lambda x: x[..., 1].mul_(x.detach()[..., 0].clone())]
VIEWS = [lambda x: x.mT, lambda x: x.permute(2, 0, 1), lambda x: x.view(27).view(3, 3, 3), lambda x: x[:1].expand_as(x)]


def run(seed, scope, is_truth=False):
    """The tensors that a program makes, the gradients of its inputs, and the gradients that its hooks see."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    types = [choose.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16]) for _ in range(3)]
    starts = [(torch.randn(3, 3, 3, generator=generator) * choose.choice([1, 1, 12])).to(dtype) for dtype in types]
    leaves = [(x.double() if is_truth else x).requires_grad_(k < 2) for k, x in enumerate(starts)]
    values, hooked = [x.clone() for x in leaves], []
    with scope:
        for _ in range(8):
            kind, x, y = choose.random(), choose.choice(values[-3:]), choose.choice(values)
            if kind < 0.4:
                values.append(choose.choice(SMOOTH)(x))
            elif kind < 0.6:
                values.append(choose.choice(BINARY)(x, y))
            elif kind < 0.75:
                choose.choice(IN_PLACE)(x)
            elif kind < 0.9:
                values.append(choose.choice(VIEWS)(x))
            elif x.requires_grad and not x._is_view():  # torch can crash on a hook on a view that is out of date
                x.register_hook(lambda grad: hooked.append(grad is not None) or (None if grad is None else 2 * grad))
        loss = sum((x.double() * torch.randn(3, 3, 3, generator=generator)).sum() for x in values[-3:])
        return values, torch.autograd.grad(loss + 0 * leaves[0].sum(), leaves[:2], materialize_grads=True), hooked


def described(values):
    return [(x.dtype, x.stride(), x._is_view(), x.requires_grad, x._version) for x in values]


@pytest.mark.parametrize("first_seed", range(0, 1200, 200))
@pytest.mark.parametrize("options", [{}, {"exact_tails": True}], ids=["default", "exact_tails"])
def test_a_program_that_runs_in_stock_torch(first_seed, options):
    ran = routed = 0
    for seed in range(first_seed, first_seed + 200):
        try:
            stock = run(seed, contextlib.nullcontext())
            truth = run(seed, contextlib.nullcontext(), is_truth=True)
        except RuntimeError:  # it overwrites a saved tensor, or views what it cannot
            continue
        patched = run(seed, gradops.patch(**options))
        ran, routed = ran + 1, routed + ran_on_gradops(tuple(patched[0]))
        assert (described(patched[0]), patched[2]) == (described(stock[0]), stock[2]), seed
        eps = max(torch.finfo(x.dtype).eps for x in [*stock[0], torch.empty(0)])
        compared = [[*values, *([] if options else gradients)] for values, gradients, _ in (patched, stock, truth)]
        for ours, theirs, exact in zip(*compared, strict=True):
            error_of = lambda x, exact=exact: (x - exact).abs().nan_to_num(math.inf, math.inf).max()  # noqa: E731
            size = exact.abs().nan_to_num(0, 0).max().clamp(min=1)  # a smaller result may come of cancellation
            assert error_of(ours) <= 4 * error_of(theirs) + 16 * eps * size, seed
    assert ran > 80 and routed > 0.7 * ran

"""Far behind a singular entry, or behind a custom Function, a vanishing slope is still told from a mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradops


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


def repeated(step, count):
    def run(x):
        for _ in range(count):
            x = step(x)
        return x

    return run


IDENTITIES = {
    "a Function": function(torch.clone, lambda grad, x: grad),
    "a Function that computes": function(torch.clone, lambda grad, x: grad * 1),
    "a checkpoint": lambda x: checkpoint(torch.clone, x, use_reentrant=True),
    "many products": repeated(lambda x: x * 1.0, 60),
    "many views": repeated(lambda x: x[None][0], 60),
    "too many for recursion": repeated(torch.neg, 100_000),
}
COSINE = function(torch.cos, lambda grad, x: -grad * x.sin())


def gradient(loss):
    k = torch.tensor([0.0, 4.0], requires_grad=True)
    with gradops.patch():
        loss(k.sqrt()).backward()
    return k.grad


def assert_right_or_nan(got, expected):
    expected = torch.tensor(expected)
    torch.testing.assert_close(got[1], expected[1])
    assert got[0].isnan() or got[0] == pytest.approx(expected[0])


@pytest.mark.parametrize("between", IDENTITIES.values(), ids=IDENTITIES)
def test_what_lies_between_changes_neither_a_mask_nor_a_singular_point(between):
    assert gradient(lambda u: between(u).where(u > 0, 0).cos().sum())[0] == 0
    assert_right_or_nan(gradient(lambda u: between(u).cos().sum()), [-0.5, -0.22732435])


def test_a_slope_that_vanishes_within_a_function():
    assert_right_or_nan(gradient(lambda u: COSINE(u).sum()), [-0.5, -0.22732435])
    assert gradient(lambda u: COSINE(u)[1])[0] == 0


@pytest.mark.parametrize("is_last", [False, True])
def test_a_function_that_changes_the_shape(is_last):
    squares = function(lambda x: x.square().sum(), lambda grad, x: 2 * grad * x)
    assert_right_or_nan(gradient(lambda u: squares(u) if is_last else squares(u) + 1), [1.0, 1.0])


def test_the_last_op_may_be_one_that_the_patch_never_sees():
    assert_right_or_nan(gradient(lambda u: torch.dot(u, u)), [1.0, 1.0])


def test_a_function_that_only_unseen_ops_follow():
    unseen = repeated(lambda x: x.flip(0), 4)
    assert_right_or_nan(gradient(lambda u: unseen(COSINE(u)).sum()), [-0.5, -0.22732435])

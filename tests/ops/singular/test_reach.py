"""Far behind a singular entry, or behind a custom Function, a vanishing slope is still told from a mask."""

import pytest
import torch
import torch.nn.functional as F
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
    "many matrix products": repeated(lambda x: x @ torch.eye(2), 8),
    "many indices": repeated(lambda x: x[torch.tensor([1, 0])], 8),
    "many unseen ops": repeated(lambda x: x.flip(0).roll(1), 6),
    "many rectifiers": repeated(lambda x: (x + 1).relu() @ torch.eye(2) - 1, 8),
    "a checkpoint that ends in a product": lambda x: checkpoint(lambda x: x @ torch.eye(2), x, use_reentrant=False),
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


@pytest.mark.usefixtures("sees_numbers")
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


def test_weights_that_sum_to_zero_are_no_mask():
    assert_right_or_nan(gradient(lambda u: (u[:, None] @ torch.tensor([[1.0, -1.0]])).square().sum()), [2.0, 2.0])


def test_without_the_patch_the_ops_of_torch_are_followed_too():
    far = IDENTITIES["many matrix products"]
    for loss, expected in [(lambda u: far(u).cos().sum(), -0.5), (lambda u: far(u).cos()[1], 0.0)]:
        k = torch.tensor([0.0, 4.0], requires_grad=True)
        loss(gradops.sqrt(k)).backward()
        assert_right_or_nan(k.grad, [expected, -0.22732435])
        assert expected or k.grad[0] == 0


@pytest.mark.parametrize("differentiate", [torch.func.grad, torch.func.jacrev])
def test_far_under_a_transform(differentiate):
    far, k = IDENTITIES["many matrix products"], torch.tensor([0.0, 4.0])
    with gradops.patch():
        assert_right_or_nan(differentiate(lambda k: far(k.sqrt()).cos().sum())(k), [-0.5, -0.22732435])
        assert differentiate(lambda k: far(k.sqrt()).cos()[1])(k)[0] == 0


SOURCES = {
    "sqrt": (torch.sqrt, torch.cos, [-0.5, -0.22732435]),
    "a quotient": (lambda k: torch.ones(2) / k, torch.atan, [-1.0, -1 / 17]),
    "a fused run": (gradops.fuse(lambda k: (2 * k / 2).sqrt()), torch.cos, [-0.5, -0.22732435]),
}


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("source", "outer", "expected"), SOURCES.values(), ids=SOURCES)
def test_a_source_within_a_checkpoint(source, outer, expected, use_reentrant):
    def gradient_of(loss):
        k = torch.tensor([0.0, 4.0], requires_grad=True)
        with gradops.patch():
            loss(checkpoint(source, k, use_reentrant=use_reentrant)).backward()
        return k.grad

    assert_right_or_nan(gradient_of(lambda u: outer(u).sum()), expected)
    for masked in [lambda u: outer(u)[1], lambda u: outer(u[torch.tensor([False, True])]).sum()]:
        torch.testing.assert_close(gradient_of(masked), torch.tensor([0, expected[1]]))


def test_a_source_within_a_function_that_runs_its_own_backward_pass():
    def backward(grad, k):
        with torch.enable_grad():
            k = k.detach().requires_grad_()
            return torch.autograd.grad(gradops.sqrt(k), k, grad)[0]

    k = torch.tensor([0.0, 4.0], requires_grad=True)
    function(torch.sqrt, backward)(k).cos().sum().backward()
    assert_right_or_nan(k.grad, [-0.5, -0.22732435])


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_padding_stays_masked_through_a_deep_network_with_attention(is_fused, is_checkpointed):
    def block(h):
        q, k, v = (F.layer_norm(h, [8]) @ weights[4:7]).unbind()
        mixed = (
            F.scaled_dot_product_attention(*(x[None, None] for x in (q, k, v)), bias)[0, 0]
            if is_fused
            else (q @ k.T + bias).softmax(-1) @ v
        )
        return h + F.gelu(mixed @ weights[7])

    def gradient_at(x):
        h = x.requires_grad_().sqrt()
        for weight in weights[:4]:
            h = (h @ weight + 0.1).tanh()
        for _ in range(3):
            h = checkpoint(block, h, use_reentrant=False) if is_checkpointed else block(h)
        return torch.autograd.grad(h[:3].square().sum(), x)[0]

    weights, x = torch.randn(8, 8, 8) / 3, torch.rand(5, 8) + 0.5
    bias = torch.tensor([0, 0, 0, -torch.inf, -torch.inf]).expand(5, 5)
    expected, x = gradient_at(x.clone()), x.index_fill(0, torch.tensor([3, 4]), 0)
    with gradops.patch():
        torch.testing.assert_close(gradient_at(x), expected, rtol=1e-3, atol=1e-4)


def test_a_far_mask_holds_in_the_second_derivative():
    far, k = IDENTITIES["many indices"], torch.tensor([0.0, 4.0])
    with gradops.patch():
        got = torch.autograd.functional.vhp(lambda k: far(k.sqrt()).square()[1] ** 2, k, k / 4)[1]
    torch.testing.assert_close(got, torch.tensor([0.0, 2.0]))


@pytest.mark.parametrize(
    ("source", "is_followed"),
    [
        (lambda x: x.relu().sqrt(), False),
        (lambda x: (3 * (x - 1).clamp(min=0)).pow(0.5), False),
        (lambda x: (x / 2 + 2).clamp(-1, 1).acos(), False),
        (lambda x: x.where(x > -1, 0).sqrt(), True),  # 0 passes this mask
    ],
)
def test_slopes_that_an_earlier_mask_drops_need_no_witnesses(source, is_followed):
    def gradient_and_products():
        x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
        loss = repeated(lambda y: y @ torch.eye(3), 8)(source(x)[None])[:, 1:].cos().sum()
        with torch.profiler.profile() as profile:
            loss.backward()
        return x.grad, sum(event.name == "aten::mm" for event in profile.events())

    expected, products = gradient_and_products()
    with gradops.patch():
        got, products_under_patch = gradient_and_products()
    torch.testing.assert_close(got, expected, equal_nan=True)
    assert (products_under_patch > products) == is_followed


def by_inputs(loss, r):
    return torch.autograd.grad(loss, r)[0]


def by_retaining(loss, r):
    r.retain_grad(), loss.backward()
    return r.grad


def by_hook(loss, r):
    seen = []
    r.register_hook(seen.append), loss.backward()
    return seen[0]


@pytest.mark.parametrize("gradient_of", [by_inputs, by_retaining, by_hook])
def test_the_gradient_between_a_mask_and_its_source(gradient_of):
    def gradient_with(loss):
        with gradops.patch():
            r = torch.tensor([-1.0, 4.0], requires_grad=True).relu()
            return gradient_of(loss(IDENTITIES["many matrix products"](r.sqrt())), r)

    assert_right_or_nan(gradient_with(lambda u: u.cos().sum()), [-0.5, -0.22732435])
    assert gradient_with(lambda u: u.cos()[1])[0] == 0

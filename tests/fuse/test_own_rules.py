"""`slope=` and `backward=`."""

import pytest
import torch
from fusing import derivatives, leaves, nodes_of
from torch.utils.checkpoint import checkpoint

import gradops


def in_forward_mode(f, x):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(
            f(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        ).tangent


def in_reverse_mode(f, x):
    return torch.autograd.grad(f(x := x.clone().requires_grad_()).sum(), x)[0]


class Holder(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


REVERSE = {
    "reverse": in_reverse_mode,
    "second": lambda f, x: derivatives(f, [x.clone().requires_grad_()], order=3),
    "vmap": lambda f, x: torch.vmap(torch.func.grad(f))(x),
    "checkpoint": lambda f, x: in_reverse_mode(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "compile": lambda f, x: in_reverse_mode(torch.compile(lambda x: f(x), fullgraph=True), x),
    "backend": lambda f, x: in_reverse_mode(torch.compile(lambda x: f(x), fullgraph=True, backend="gradops"), x),
    "within another": lambda f, x: in_reverse_mode(gradops.fuse(lambda x: f(x + 0) * x), x),
}
MODES = REVERSE | {
    "forward": in_forward_mode,
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    "forward twice": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x),
    "export": lambda f, x: in_reverse_mode(torch.export.export(Holder(f), (x,)).module(), x),
    "export without grad": lambda f, x: in_reverse_mode(
        torch.no_grad()(torch.export.export)(Holder(f), (x,)).module(), x
    ),
}


def softened_root(x, eps, depth=3):
    """The root within its slope is softened too, for as many orders as the tests take."""
    if depth == 0:
        return x.sqrt()
    return ROOT(x, eps, depth)


ROOT = gradops.fuse(lambda x, *_: x.sqrt(), slope=lambda x, eps, depth: 0.5 / (softened_root(x, eps, depth - 1) + eps))


@pytest.mark.parametrize("mode", MODES)
def test_a_root_with_a_softened_slope_is_the_op(device, mode):
    x = torch.tensor([1e-4, 0.3, 2, 50], dtype=torch.float64, device=device)
    got, expected = (MODES[mode](lambda x, f=f: f(x, 0.1), x) for f in (softened_root, gradops.sqrt_with_gradeps))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(in_reverse_mode(lambda x: softened_root(x, 0.1), 0 * x), torch.full_like(x, 5))


@pytest.mark.parametrize("mode", REVERSE)
def test_a_backward_rule_serves_every_reverse_mode(device, mode):
    own = gradops.fuse(lambda x: x.sin() * 2, backward=lambda grad, x: grad * 2 * x.cos())
    x = torch.tensor([0.1, 0.3, 2], dtype=torch.float64, device=device)
    torch.testing.assert_close(*(REVERSE[mode](f, x) for f in (own, lambda x: x.sin() * 2)))


def test_a_backward_rule_may_look_at_its_gradient_and_has_no_forward_mode():
    floor = gradops.fuse(
        lambda x, low: x.maximum(low), backward=lambda grad, x, low: (grad * ((x >= low) | (grad < 0)), grad)
    )
    x, low = torch.tensor([0.0, 2.0], requires_grad=True), torch.ones((), requires_grad=True)
    for sign, expected in [(1, [[0, 1], 2]), (-1, [[-1, -1], -2])]:
        assert [g.tolist() for g in torch.autograd.grad(sign * floor(x, low=low).sum(), (x, low))] == expected
    with pytest.raises(NotImplementedError, match="slope="):
        torch.func.jacfwd(floor)(x, low)


def test_partials_follow_the_order_of_the_parameters():
    @gradops.fuse(slope=lambda x, mask, step, scale=1: (scale, None, (x / step).round() - x / step))
    def quantise(x, mask, step, scale=1):
        return (x / step).round() * step * mask

    x, step = torch.tensor([0.3, 0.8], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    y = quantise(x, scale=3, step=step, mask=torch.ones(2, requires_grad=True))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, step)), (torch.full((2,), 3.0), torch.tensor(0.8)))
    assert len(nodes_of(y)) == 1


def test_the_value_may_be_any_code_and_the_slope_costs_nothing_without_grad():
    calls = []
    noisy = gradops.fuse(lambda x: torch.bernoulli(x), slope=lambda x: calls.append(1) or 1)
    assert in_reverse_mode(noisy, torch.full((3,), 0.5)).tolist() == [1, 1, 1]
    with torch.no_grad():
        noisy(torch.ones(3))
    assert calls == [1]


@pytest.mark.parametrize("rule", [{"slope": lambda x: -2}, {"backward": lambda grad, x: -2 * grad}], ids=list)
def test_the_identity_gives_a_tensor_of_its_own(rule):
    (x,) = leaves((3,))
    y = gradops.fuse(lambda x: x, **rule)(x)
    assert y.data_ptr() != x.data_ptr() and torch.autograd.grad(y.mul_(2).sum(), x)[0].tolist() == [-4] * 3


WEIGHT = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize("keyword", ["slope", "backward"])
@pytest.mark.parametrize(
    ("function", "result", "error", "words"),
    [
        (torch.sin, (None, None), ValueError, "which makes 1, but returned 2"),
        (torch.sin, torch.ones(5), ValueError, r"shape \[5\]"),
        (torch.sin, "1", TypeError, "but got a str"),
        (torch.sin, torch.ones(3) * 1j, TypeError, "complex"),
        (lambda x: (x, x), None, TypeError, "one float tensor, but got a tuple"),
        (lambda x: x > 0, None, TypeError, "one float tensor"),
        (lambda x: x * WEIGHT, None, ValueError, "Pass that tensor as an argument"),
    ],
)
def test_a_wrong_rule_is_refused(keyword, function, result, error, words):
    with pytest.raises(error, match=rf"gradops\.fuse.*{keyword}=.*{words}"):
        in_reverse_mode(gradops.fuse(function, **{keyword: lambda *arguments: result}), torch.ones(3))


@pytest.mark.parametrize("rule", [{"slope": lambda x: 1}, {"backward": lambda grad, x: grad}], ids=list)
def test_no_transform_loses_the_gradient_of_a_captured_tensor(rule):
    def scaled(weight, x):
        return gradops.fuse(lambda x: x * weight, **rule)(x)

    one = torch.tensor(1.0)
    for transform in [torch.func.grad, torch.func.jacfwd]:
        with pytest.raises(ValueError, match="Pass that tensor as an argument"):
            transform(scaled)(one, one)
    assert torch.func.grad(lambda weight: torch.func.grad_and_value(scaled, 1)(weight, one)[1])(one).isnan()
    with pytest.raises(TypeError, match="complex"):
        gradops.fuse(torch.abs, **rule)(one * 1j)


def test_a_backward_rule_leaves_grad_mode_on_in_an_exported_program():
    own, x = gradops.fuse(torch.round, backward=lambda grad, x: grad), torch.ones(3, requires_grad=True)
    assert torch.export.export(Holder(lambda x: own(x) * x), (x,)).module()(x).requires_grad


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="not both"):
        gradops.fuse(torch.sin, slope=torch.cos, backward=torch.mul)
    with pytest.raises(TypeError, match="slope= must be a function"):
        gradops.fuse(torch.sin, slope=1.0)
    with pytest.raises(TypeError, match="must be a function or a module"):
        gradops.fuse(torch.nn.ReLU)
    with pytest.raises(ValueError, match="elementwise"):
        in_reverse_mode(gradops.fuse(torch.sum, slope=lambda x: 1), torch.ones(3))

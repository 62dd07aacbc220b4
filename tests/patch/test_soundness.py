"""A rescue never overrides a write, never confuses two histories, and keeps the gradients of intermediates."""

import contextlib
import io
import math
import random

import pytest
import torch
from helpers import assert_same, value_and_gradients
from torch import tensor

import gradops

FAR = [200.0, 199.0]


def assert_as_in_stock(program, *arguments):
    torch.testing.assert_close(gradops.patch()(program)(*arguments), program(*arguments), equal_nan=True)


def write_unseen(x, change):
    """As a kernel would, through a pointer: no version is counted, and no alias is made."""
    with torch.autograd._unsafe_preserve_version_counter(x), torch.no_grad():
        change(x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.exp())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


SPOILS = {
    "in place": lambda x, y: y.mul_(1),
    "through a view": lambda x, y: y[:1].zero_(),
    "the input": lambda x, y: x.zero_(),
    "detached": lambda x, y: y.detach_(),
    "data": lambda x, y: y.data.add_(1),
    "new data": lambda x, y: setattr(y, "data", torch.ones(2)),
    "the input's data": lambda x, y: x.data.add_(1),
    "numpy": lambda x, y: y.detach().numpy().__iadd__(1),
    "a pointer": lambda x, y: write_unseen(y, lambda y: y.fill_(3)),
    "the input's pointer": lambda x, y: write_unseen(x, lambda x: x.sub_(1)),
    "freed": lambda x, y: x.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.usefixtures("sees_numbers")
def test_a_write_stops_a_rescue(spoil, sign):
    def program():
        x = (sign * tensor(FAR)).requires_grad_().clone()
        y = x.exp().clone()
        spoil(x, y)
        return y.sum().log().detach()

    assert_as_in_stock(program)


ASKS = {
    "grad": lambda loss, x, y: torch.autograd.grad(loss, y),
    "grad of both": lambda loss, x, y: torch.autograd.grad(loss, [x, y]),
    "inputs": lambda loss, x, y: (loss.backward(inputs=[y]), y.grad)[1],
    "retain_grad": lambda loss, x, y: (y.retain_grad(), loss.backward(), y.grad, x.grad)[2:],
    "hook": lambda loss, x, y: (y.register_hook(lambda grad: 3 * grad), loss.backward(), x.grad)[2],
    "node's hook": lambda loss, x, y: (y.grad_fn.register_hook(lambda g, _: (2 * g[0],)), loss.backward(), x.grad)[2],
}


@pytest.mark.parametrize("ask", ASKS.values(), ids=ASKS)
@pytest.mark.parametrize("size", [2, 20000])
@pytest.mark.usefixtures("sees_numbers")
def test_an_intermediate_keeps_its_gradient(ask, size):
    def program(scope):
        x = torch.ones(size).index_fill(0, tensor(0), 70).requires_grad_()
        with scope:
            y = x.exp()
            loss = torch.log(1 + y).sum()
        return ask(loss, x, y)

    torch.testing.assert_close(program(patch := gradops.patch()), program(contextlib.nullcontext()))
    assert patch.rewrites


@pytest.mark.usefixtures("sees_numbers")
def test_a_hook_behind_a_tensor_that_is_both_taken_and_passed_by():
    def function(x):
        (hooked := x.log() * x).register_hook(lambda grad: 2 * grad)
        y = (hooked.square().sum().sqrt() + x).cosh()
        return (y.log() * y * 1e-140).square().sum().sqrt() * 1e140

    assert_as_in_stock(value_and_gradients, function, [tensor([0.3, 0.6], dtype=torch.float64)])


def test_a_normalised_vector_within_a_formula():
    assert_as_in_stock(lambda x: 1 - (1 - x / x.norm()).cos(), tensor([0.01, 1]))


def test_the_gradient_of_an_input_does_not_stop_a_rescue():
    with gradops.patch():
        x = 2 * tensor([100.0], requires_grad=True)
        x.retain_grad()
        assert torch.autograd.grad(x.exp() / (1 + x.exp()) + torch.log(1 + x.exp()), x)[0] == 1


@pytest.mark.parametrize("twin", [lambda x: x / 2, lambda x: x[:]])
@pytest.mark.parametrize("hooked", [0, 1])
@pytest.mark.usefixtures("sees_numbers")
def test_equal_values_with_other_histories(twin, hooked):
    def program():
        x = tensor([100.0, 101.0], requires_grad=True) / (1 if twin(tensor([2.0])) == 1 else 2)
        a, b = both = twin(x), twin(x)
        both[hooked].register_hook(torch.zeros_like)
        return torch.autograd.grad((a.exp() / b.exp().sum())[0] + ((a * b) * 1e-38).sum().sqrt(), x)

    assert_as_in_stock(program)


@pytest.mark.parametrize("first", [torch.no_grad()(torch.exp), Doubled.apply])
def test_a_result_with_another_history_is_an_input(first):
    assert_as_in_stock(value_and_gradients, lambda x: first(x).sum().log() + x.sum(), [tensor([70.0, 71.0])])


@pytest.mark.usefixtures("sees_numbers")
def test_a_fused_optimiser_moves_the_input():
    def program():
        w = tensor([3e-20, 4e-20], requires_grad=True)
        optimiser, loss = torch.optim.Adam([w], 1e-20, eps=0, fused=True), (w * w).sum()
        w.grad = torch.ones(2)
        optimiser.step()
        return loss.sqrt().detach() * 1e20

    assert_as_in_stock(program)


class Overwriting(torch.autograd.Function):
    """As a loss that keeps its gradient in the memory of its logits."""

    forward = staticmethod(lambda ctx, x: (x.sum(), write_unseen(x, lambda x: x.fill_(0.25)))[0])
    backward = staticmethod(lambda ctx, grad: grad.expand(2))


def step_fused(w):
    w.grad = torch.ones(2)
    torch.optim.SGD([w], 0.5, fused=True).step()
    return 0


@pytest.mark.usefixtures("sees_numbers")
@pytest.mark.parametrize("first", [torch.sigmoid, lambda x: x.softmax(0), torch.exp, torch.expm1])
@pytest.mark.parametrize(
    "write",
    [
        lambda w, p: step_fused(w),
        lambda w, p: Overwriting.apply(w),
        lambda w, p: Overwriting.apply(p),
        lambda w, p: w.data[1:].add_(3)[0],
    ],
)
def test_the_gradient_after_a_write_within_a_formula(first, write):
    def program():
        w = tensor([-6.0, 1.0], requires_grad=True)
        other = write(w, p := first(w))
        loss = p.log()[1] + other
        return loss, torch.autograd.grad(loss, w)

    assert_as_in_stock(program)


@pytest.mark.usefixtures("sees_numbers")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_an_overflow_is_not_taken_for_a_write(dtype):
    x = tensor([-200, 12, 200], dtype=dtype, requires_grad=True)
    y = gradops.patch()(lambda: (1 + x.exp()).log())()
    torch.testing.assert_close([y, *torch.autograd.grad(y.sum(), x)], [x.relu(), (x > 0).to(dtype)], rtol=1e-4, atol=0)


@pytest.mark.usefixtures("sees_numbers")
@pytest.mark.parametrize("formula", [lambda x, c: (x * x + c * c).sqrt(), lambda x, c: (x.exp() + c.cosh()).log()])
def test_a_constant_may_be_overwritten_after_a_rescue(formula):
    def gradient(dtype):
        x, c = tensor([1, 100, 1e-20], dtype=dtype, requires_grad=True), tensor([0.5, 99, 1e-20], dtype=dtype)
        y = formula(x, c)
        c.add_(5)
        return torch.autograd.grad(y.sum(), x)[0].float()

    torch.testing.assert_close(gradops.patch()(gradient)(torch.float32), gradient(torch.float64))


@pytest.mark.usefixtures("sees_numbers")
@pytest.mark.parametrize("formula", [lambda x: (2 * x.exp()).log(), lambda x: x.sigmoid().logit()])
def test_a_linear_stable_form_has_a_second_derivative(formula):
    x = tensor([1.0, 80], requires_grad=True)
    (slope,) = torch.autograd.grad(gradops.patch()(formula)(x).sum(), x, create_graph=True)
    torch.testing.assert_close([slope, *torch.autograd.grad(slope.sum(), x)], [torch.ones(2), torch.zeros(2)])


def log_of_open_bins(m):
    far = math.inf if m.dtype == torch.float32 else 1e3  # torch's own second derivative needs a finite edge
    return (torch.special.ndtr(tensor([0, far]) - m) - torch.special.ndtr(tensor([-far, 0]) - m)).log()


@pytest.mark.usefixtures("sees_numbers")
@pytest.mark.parametrize(
    ("formula", "at"),
    [
        (log_of_open_bins, [3, -3]),
        (lambda x: x.exp() - 1 - x, [-1e4, 1e-3]),
        (lambda x: x.expm1() / x, [-2e4, 0.1]),
        (lambda x: 1 - x.tanh() ** 2, [1e-8, 5]),
        (lambda x: x.sin() / x, [math.pi, 0.1]),
    ],
)
def test_a_stable_form_is_accurate_beside_its_symptom(formula, at):
    def derivatives(x):
        first = torch.autograd.grad(formula(x.requires_grad_()).sum(), x, create_graph=True)[0]
        tangent = torch.func.jvp(formula, (x,), (torch.ones_like(x),))[1]
        return [y.float() for y in (formula(x), first, tangent, *torch.autograd.grad(first.sum(), x))]

    x = tensor(at, dtype=torch.float32)
    torch.testing.assert_close(gradops.patch()(derivatives)(x), derivatives(x.detach().double()), rtol=1e-4, atol=1e-30)


def test_the_log_of_a_share_near_one_keeps_the_digits_of_torch():
    a, b = tensor([70.0]), tensor([58.0])
    with gradops.patch():
        assert (a.exp() / (a.exp() + b.exp())).log().item() == pytest.approx(-math.exp(-12), abs=2e-7)


@pytest.mark.usefixtures("sees_numbers")
def test_a_bad_target_is_refused():
    with gradops.patch(), pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.nn.functional.binary_cross_entropy(tensor([1.0, 30.0]).sigmoid(), tensor([0.0, 2.0]))


def test_printing_inside_a_transform():
    def function(x):
        print(y := x.exp(), file=io.StringIO())
        return y.sum()

    with gradops.patch():
        assert_same(torch.func.grad(function)(torch.zeros(2)), torch.ones(2))


STEPS = [
    "a.exp()",
    "a.sigmoid()",
    "a.tanh()",
    "a.softmax(-1)",
    "a.cosh()",
    "a.erf()",
    "a.sin()",
    "a.cos()",
    "a * a",
    "a ** 2",
    "a.expm1()",
    "a.sqrt()",
    "a.rsqrt()",
    "a.log()",
    "a.log1p()",
    "1 / a",
    "1 - a",
    "1 + a",
    "a - 1",
    "-a",
    "30 * a",
    "a / 1024",
    "a + b",
    "a - b",
    "a * b",
    "a / b",
    "a.mT",
    "a[:, [2, 0, 0]]",
    "a.sum(0).expand(3, 3)",
    "a / a.sum(1, True)",
    "a / a.sum(1)",
    "b / a.mean(0)",
    "b * a.square().mean(1, True).rsqrt()",
    "a.norm(dim=0) ** 2 * b",
    "a.square().sum(1).sqrt() + b",
    "a.log() * a",
    "a.sin() / a",
    "(a.exp() - 1) / a",
    "a.cumsum(1)",
    "torch.cat([a[:1], b[1:]])",
    "torch.stack([a, b]).mean(0)",
    "a.where(b > 0.6, b)",
    "a.masked_fill(b > 0.6, 0.5)",
    "a * (b > 0.5)",
    "Doubled.apply(a)",
    "a.logsumexp(1) + b",
    "(a + 0).mul_(b)",
    # These need a rescue for most arguments, whose own formulas are then rewritten too.
    "(1 - (a / 16).cos()) * 512",
    "((a / -256).exp() - 1) * 256",
    "(1 + a / 512).log() * 512",
    "(1 - (a.sin() + 7).sigmoid()) * 1024",
    "(1 + (6 - a).exp()).log()",
    "(a / 8).sin() / (a / 8)",
    "((a - 560).exp() * 3).sum(1, True).log() + 560 * b.new_ones(3)",
    "(a * 1e-140).square().sum(0).sqrt() * 1e140 + b",
    "(a + 6).exp() / (1 + (a + 6).exp())",
    "(a / a.norm(dim=1, keepdim=True) * (b / b.norm(dim=1, keepdim=True))).sum(1).acos() + b",
]
EVENTS = [
    lambda y: y.register_hook(lambda grad: grad if grad is None else 2 * grad),
    lambda y: write_unseen(y, lambda y: y[0, 0].mul_(1.5)),
    lambda y: y.data[0, 0].add_(0.25),
    lambda y: y.retain_grad(),
    *[lambda y: None] * 12,
]


class Nudging(torch.overrides.TorchFunctionMode):
    """Gives each new tensor a few dozen times its rounding error, to show where stock torch has lost its digits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        is_new = isinstance(y, torch.Tensor) and y.requires_grad and torch.is_grad_enabled()
        return y * (1 + 4e-15 * torch.randn_like(y)) if is_new and not function.__name__.endswith("_") else y


@pytest.mark.parametrize("first_seed", range(0, 4000, 1000))
@pytest.mark.usefixtures("sees_numbers")
def test_random_formulas_agree_with_stock(first_seed):
    """In float64, where torch keeps enough digits even at the entries that are rescued."""
    rescued = 0
    for seed in range(first_seed, first_seed + 1000):
        choose, x = random.Random(seed).choice, torch.rand(3, 3, dtype=torch.float64, generator=torch.manual_seed(seed))
        program = [(choose(STEPS), choose(range(k + 1)), choose(EVENTS)) for k in range(6)]

        def run(x, program=program):
            values = [x * 1]
            for text, other, event in program:
                y = eval(text, globals(), {"a": values[-1], "b": values[other]})
                values.append(y)
                # A write to a tensor that torch has saved spoils its gradient, and gradops saves other tensors.
                if event not in EVENTS[1:3] or text in ("1 - a", "1 + a", "-a", "a + b", "a.cumsum(1)"):
                    event(values[-1])
            return values[-1] * x

        def run_nudged(x, run=run):
            with Nudging():
                return run(x)

        expected, nudged = value_and_gradients(run, [x]), value_and_gradients(run_nudged, [x])
        is_tame = all(
            y.isfinite().all() and torch.allclose(y, z, 1e-7, 1e-9) for y, z in zip(expected, nudged, strict=True)
        )
        if not is_tame:
            continue
        with gradops.patch() as patch:
            got = value_and_gradients(run, [x])
        scale = max(y.abs().max().item() for y in expected)
        torch.testing.assert_close(
            got, expected, rtol=1e-6, atol=1e-8 * (1 + scale), msg=f"{seed} {[p[:2] for p in program]}"
        )
        rescued += bool(patch.rewrites)
    assert rescued > 200


@pytest.mark.parametrize("size", [8, 5000])
@pytest.mark.usefixtures("sees_numbers")
def test_formulas_that_look_alike_are_mended_each_in_its_own_way(size):
    x = torch.linspace(1, 2, size)
    x[::8] = 1e-5
    near, wide = x * 1.001, x.double()
    with gradops.patch():
        for _ in range(2):
            remainders = [(x.exp() - 1 - y)[0].item() for y in (x, near)]
            scaled = [(k * x.exp() - k)[0].item() for k in (2, 3)]
            in_double = (wide.exp() - 1)[0].item()
    assert remainders == pytest.approx([5e-11, 5e-11 - 1e-8], rel=1e-3, abs=0)
    assert scaled == pytest.approx([k * math.expm1(1e-5) for k in (2, 3)], rel=1e-6, abs=0)
    assert in_double == pytest.approx(math.expm1(wide[0]), rel=1e-15, abs=0)


def test_the_log_of_a_scale_near_one_needs_no_node_of_a_rescue():
    log_scale = tensor([1e-9, 0.5], requires_grad=True)
    with gradops.patch():
        y = torch.distributions.Normal(0, log_scale.exp()).scale.log()
    assert y[0] == log_scale[0] and "Log" in y.grad_fn.name()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), log_scale)[0], torch.ones(2))

"""A mask gives the gradient 0. Any other 0 times infinity gives the limit or NaN, and never another number."""

import contextlib
import functools
import itertools
import math
import random

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, value_and_gradients
from torch import func, tensor
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import checkpoint

import gradops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
FUNCTIONS = ["sqrt", "exp", "log", "log1p", "sin", "cos", "cosh", "sinh", "tanh", "atan", "acos", "acosh", "erf"]
# A part with an infinite slope at the point, which is approached from above or from below.
SOURCES = [
    ("sqrt(3 * x)", 0, 1), ("sqrt(2 - x)", 2, -1), ("sqrt(sinh(x))", 0, 1), ("acos(x)", 1, -1), ("acosh(x)", 1, 1),
    ("log(x)", 0, 1), ("log1p(x)", -1, 1), ("exp(-log(x))", 0, 1),
]  # fmt: skip
HEALERS = [
    "cos(3 * u)", "cosh(u)", "u * u", "u * sinh(u)", "erf(u) * tanh(u)", "(1 + u) * exp(-u)", "sin(u) - u + u * u",
    "exp(u - 1)", "log1p(exp(u))", "atan(u)", "exp(-u * u)", "u * u * u", "tanh(exp(u))",
]  # fmt: skip


def function_of(text, home):
    return eval(f"lambda x: {text}", {name: getattr(home, name) for name in FUNCTIONS})


@functools.cache
def cases():
    """Each formula that has a finite derivative at its point, with that derivative."""
    found, choose = [], random.Random(0).choice
    for (source, point, side), healer in itertools.product(SOURCES, HEALERS):
        if "exp(-log" in source and "atan" not in healer:
            continue  # mpmath would take too long
        text = choose(["{}", "sin({})", "({}) * (2 + x)"]).format(f"(lambda u: {healer})({source})")
        with mp.workdps(150):
            f = function_of(text, mp)
            near, nearer = ((f(point + 2 * h) - f(point + h)) / h for h in (side * mp.mpf(10) ** -k for k in (30, 45)))
        if abs(near - nearer) < 1e-12 and abs(nearer) < 1e3:
            found.append((text, point, side, float(nearer)))
    return found


def gradient_beside_a_mask(function, point, side, dtype=torch.float32, device="cpu"):
    x = tensor([point, point, point + side / 2], dtype=dtype, device=device)
    return value_and_gradients(lambda x: function(x).masked_fill(x.new_tensor([0, 1, 0]).bool(), 0), [x])[1].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_limits_under_the_patch(dtype):
    missed = []
    for text, point, side, truth in cases():
        got, masked, ordinary = gradient_beside_a_mask(gradops.patch()(function_of(text, torch)), point, side, dtype)
        assert (masked, math.isfinite(ordinary)) == (0, True), text
        assert not math.isfinite(got) or got == pytest.approx(truth, rel=1e-6, abs=1e-7), text
        missed += [text] * (not math.isfinite(got))
    assert len(cases()) > 50
    assert len(missed) <= len(cases()) // 10, missed


MODES = {
    "direct": lambda f: f,
    "func.grad": lambda f: func.grad(lambda x: f(x).sum()),
    "vmap": lambda f: func.vmap(func.grad(f)),
    "forward": lambda f: lambda x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "compiled": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
}


@pytest.mark.parametrize("mode", MODES)
def test_right_or_loud_in_every_mode(mode, device):
    for text, point, side, truth in cases()[:: 5 if mode == "compiled" else 1]:
        torch.compiler.reset()
        function = MODES[mode](function_of(text, gradops if mode == "direct" else torch))
        with contextlib.nullcontext() if mode == "direct" else gradops.patch():
            if mode in ("direct", "compiled", "checkpoint"):
                got, masked, _ = gradient_beside_a_mask(function, point, side, device=device)
                assert masked == 0, text
            else:
                got = function(tensor([float(point)], device=device)).item()
        assert not math.isfinite(got) or got == pytest.approx(truth, rel=1e-5, abs=1e-6), text


def assert_right_or_loud(got, truth):
    truth = tensor(truth).to(got)
    torch.testing.assert_close(got.where(got.isfinite(), truth), truth)


@pytest.mark.parametrize(
    ("text", "at", "truth"),
    [
        ("x.sqrt().sum().cos()", [0], [-0.5]),
        ("x.sqrt()[:, None].expand(1, 2).cos()", [0], [-1]),
        ("torch.log1p(-x).cumsum(0).exp()[1]", [1, 0.25], [-0.75, 0]),
        ("(root := x.sqrt().diag()) @ root.T", [0, 1], [1, 1]),
        ("(x.sqrt() * x.new_tensor([3, 1])).square()", [0, 1], [9, 1]),
        ("x.sqrt().where(x < 5, 0).cos()", [0], [-0.5]),
        ("x.clone().sqrt_().cos()", [0], [-0.5]),
        ("torch.stack([1 + (r := x.sqrt()), (-r).exp()]).prod(0)", [0], [-0.5]),
        ("torch.log1p(r := x.sqrt()).sum() - r.sum()", [0], [-0.5]),
        ("(1e6 * x.sqrt()).square().neg().exp() / 1e12", [0], [-1]),
        ("(x / x.norm() * x.norm().sin())[0]", [0, 0], [1, 0]),
        ("(x[0] ** 2 + x[1] ** 2).sqrt() * torch.atan2(x[1], x[0]).cos()", [0, 0], [1, 0]),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_beyond_an_elementwise_chain(text, at, truth, is_compiled, device):
    torch.compiler.reset()
    function = eval(f"lambda x: ({text}).sum()", {"torch": torch})
    with gradops.patch():
        function = MODES["compiled"](function) if is_compiled else function
        assert_right_or_loud(value_and_gradients(function, [tensor(at, dtype=torch.float32, device=device)])[1], truth)


@pytest.mark.parametrize(
    "text",
    [
        "r.where(keep, 0).square()",
        "r.cos().masked_fill(~keep, 0)",
        "(r * keep).square()",
        "r.square() * keep",
        "r[keep].cos()",
        "r[1:].cos()",
        "r.clamp(min=0.5).square()",
        "(r - 0.5).relu().square()",
        "r.max(0).values.cos()",
        "r.amax(0).cos()",
        "(r @ r.new_ones(2, 2)).tanh().sum(1) * keep[:, 0]",
        "(r @ r.new_ones(2, 2).requires_grad_()).softmax(1)[1, 0]",
        "F.layer_norm(r, (2,)).square()[1]",
        "F.cross_entropy(r, keep[:, 0] * 101 - 100)",
        "(r * r.new_zeros(2).requires_grad_()).exp()",
    ],
)
@pytest.mark.parametrize("source", ["x.sqrt()", "x.sqrt().sqrt()"])
def test_a_mask_cures_wherever_it_stands(text, source, device):
    function = eval(
        f"lambda x: (lambda r: {text})({source})",
        {"F": F, "keep": (keep := tensor([[0, 0], [1, 1]], device=device).bool())},
    )
    x = tensor([[0.0, 0], [1, 2]], device=device)
    got = value_and_gradients(gradops.patch()(function), [x])[1]
    torch.testing.assert_close(got, value_and_gradients(function, [x.where(keep, 1e-9)])[1])


def distances(x):
    return (x.square().sum(1)[:, None] + x.square().sum(1) - 2 * x @ x.T).clamp(min=0).sqrt()


@pytest.mark.parametrize("root", [distances, lambda x: (x[:, None] - x).square().sum(-1).sqrt()])
@pytest.mark.parametrize("mode", ["direct", "compiled"])
@pytest.mark.parametrize(
    ("kernel", "slope"), [(lambda r: (1 + r) * (-r).exp(), 2 / math.e), (lambda r: (-r).exp(), 2 / math.e)]
)
def test_the_diagonal_of_a_distance_matrix(root, mode, kernel, slope, device):
    torch.compiler.reset()
    function = gradops.patch()(MODES[mode](lambda x: kernel(root(x))))
    torch.testing.assert_close(
        value_and_gradients(function, [tensor([[0.0], [1]], device=device)])[1].cpu(), tensor([[slope], [-slope]])
    )


@pytest.mark.parametrize("text", ["gradops.cbrt(x**3)", "(x * x * x) ** (1 / 3)", "(x.sin() ** 1.5).tanh() ** (2 / 3)"])
def test_a_vanishing_tangent_is_no_mask(text, device):
    function, x = eval(f"lambda x: {text}"), torch.zeros(2, device=device)
    with gradops.patch():
        live, masked = func.jvp(function, (x,), (x.new_tensor([1, 0]),))[1]
        assert func.jvp(lambda x: (x.relu() ** 3).sqrt() + (x**2) ** 0.5, (x,), (x + 1,))[1].tolist() == [0, 0]
    assert_right_or_loud(live, 1.0)
    assert masked == 0


def test_compiled_autograd_is_right_or_loud():
    torch.compiler.reset()
    k, masked, logit = (tensor([at], requires_grad=True) for at in (0.0, 0.0, 17.0))
    loss = gradops.sqrt(k).cos() + gradops.sqrt(masked).where(masked > 0, 0)
    loss = loss + F.binary_cross_entropy(gradops.sigmoid(logit).roll(1), torch.zeros(1))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_right_or_loud(k.grad, [-0.5])
    assert (masked.grad, 0 <= logit.grad <= 1) == (0, True)


def test_second_derivatives():
    with gradops.patch():
        matern = lambda x: (1 + (r := x.square().sum().sqrt())) * (-r).exp()  # noqa: E731
        torch.testing.assert_close(hessian(matern, torch.zeros(2)), -torch.eye(2))
        assert_right_or_loud(hessian(lambda x: x[1] * x[0].sqrt().cos(), tensor([0.0, 1])), [[1 / 12, -0.5], [-0.5, 0]])
        masked = lambda x: torch.where(x > 0, x.sqrt(), 0).cos().sum()  # noqa: E731
        assert_same(hessian(masked, tensor([0.0, 1]))[0], torch.zeros(2))
        assert_right_or_loud(jacobian(lambda x: x.sqrt().cos(), torch.zeros(1), vectorize=True), [[-0.5]])


@pytest.mark.parametrize("text", ["z / z.abs()", "z.log()", "1 / z", "z.sqrt()", "z[1] / z"])
def test_masked_complex_quotients_and_logarithms(text, device):
    def function(x):
        z = torch.view_as_complex(x)
        return torch.where(z.real > 0.5, eval(text, {"z": z}), 0).real

    x = tensor([[0.0, 0], [1, 2]], device=device)
    got = value_and_gradients(gradops.patch()(function), [x])[1]
    torch.testing.assert_close(got, value_and_gradients(function, [x + x.new_tensor([[0.1], [0]])])[1])


def test_a_graph_that_is_kept_gives_the_same_again():
    x = tensor([0.0, 0], requires_grad=True)
    y = gradops.cos(gradops.sqrt(x))
    assert [torch.autograd.grad(y[k], x, retain_graph=True)[0].tolist() for k in (0, 1)] == [[-0.5, 0], [0, -0.5]]

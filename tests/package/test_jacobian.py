"""Jacobian and Hessian products against dense ones from torch.func, and the small helpers."""

import pytest
import torch
from helpers import assert_same
from torch import func

import gradops
from gradops import flatten, hvp, jvp, jvp_diff, torch_version, unflatten_like, vjp

FUNCTIONS = {
    "mixed": lambda a, b: (torch.sin(a @ b), gradops.hypot(a, b).sum()),
    "linear": lambda a, b: (2 * a + b, a.sum()),
    "identity": lambda a, b: (a, b),
    "unused input": lambda a, b: (a.exp(),),
    "constant output": lambda a, b: (a * b, torch.ones(2).to(a)),
    "steps": lambda a, b: (a.floor(), b.sign() * 2),
    "repeated output": lambda a, b: (y := a.tanh() * b, y, y * y),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.fixture
def inputs(device):
    return tuple(torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in [(2, 3), (3,)])


@each_function
def test_products_match_the_dense_jacobian(inputs, function):
    outputs = function(*inputs)
    dense = func.jacfwd(lambda flat: flatten(function(*unflatten_like(flat, inputs))))(flatten(inputs).detach())
    for _ in range(2):  # on one graph
        left, right = [torch.randn_like(y) for y in outputs], [torch.randn_like(x) for x in inputs]
        torch.testing.assert_close(vjp(outputs, inputs, left), unflatten_like(flatten(left) @ dense, inputs))
        for product in (jvp, jvp_diff):
            torch.testing.assert_close(product(outputs, inputs, right), unflatten_like(dense @ flatten(right), outputs))
    assert not any(y.requires_grad for y in jvp(outputs, inputs, right) + vjp(outputs, inputs, left))
    assert all(x.grad is None for x in inputs)


@each_function
def test_second_order_matches_the_dense_hessian(inputs, function):
    total = lambda *xs: flatten(function(*xs)).sum()  # noqa: E731
    dense = func.jacfwd(func.jacfwd(lambda flat: total(*unflatten_like(flat, inputs))))(flatten(inputs).detach())
    loss, v = total(*inputs), [torch.randn_like(x) for x in inputs]
    expected = unflatten_like(dense @ flatten(v), inputs)
    with torch.no_grad():
        torch.testing.assert_close(hvp(loss, iter(inputs), v), expected)
    torch.testing.assert_close(torch.autograd.grad(jvp_diff(loss, inputs, v), inputs), expected)


def test_jvp_diff_is_differentiable_in_v(inputs):
    x, v = inputs[1], torch.ones_like(inputs[1], requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(jvp_diff(x.sin(), x, v)[0].sum(), v)[0], x.cos())


def test_complex_and_intermediate_inputs():
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True) * 2
    v = torch.randn_like(z)
    for product in (jvp, jvp_diff):
        torch.testing.assert_close(product([z.exp(), z.abs()], z, v), (z.exp() * v, (z.sgn().conj() * v).real))


def test_results_are_the_callers_to_overwrite():
    x, v = torch.ones(3, requires_grad=True), torch.ones(3)
    for result in [*vjp(x + 1, x, v), *vjp(x.sum(), x, v[0]), *jvp(x + 1, x, v), *hvp(x.abs().sum(), x, v)]:
        result.add_(1)
    assert v.tolist() == [1, 1, 1]


class Once(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda context, grad: 2 * grad))


X, V = torch.ones(3, requires_grad=True), torch.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vjp(X.sum(), X, V), r"vjp: v\[0\] has the shape \[3\], but y\[0\] has \[\]"),
        (lambda: jvp(X * 2, X, V[:1]), r"jvp: v\[0\] has the shape \[1\], but x\[0\] has \[3\]"),
        (lambda: jvp_diff(X * 2, X, [V, V]), "jvp_diff: v has 2 tensors, but x has 1"),
        (lambda: vjp(X.detach(), X, V), "vjp: y has no graph"),
        (lambda: jvp(X * 2, V, V), r"jvp: x\[0\] does not require grad"),
        (lambda: jvp(X * 2, [], []), "jvp: x is empty"),
        (lambda: jvp(X * 2, X, 1.0), "jvp: v must hold tensors, but has a float"),
        (lambda: jvp(Once.apply(X), X, V), "jvp: .* backward is not differentiable"),
        (lambda: hvp(Once.apply(X).square().sum(), X, V), "hvp: .* backward is not differentiable"),
        (lambda: hvp(X * 2, X, V), "hvp: loss must have one element, but has 3"),
        (lambda: unflatten_like(V, [X, X]), "unflatten_like: vector has 3 elements, but the tensors have 6"),
        (lambda: unflatten_like(torch.ones(2, 3), [X, X]), "unflatten_like: vector must have one dimension"),
        (lambda: unflatten_like([1.0], [X]), "unflatten_like: vector must be a tensor"),
        (lambda: torch_version("=>", 2), "torch_version: mode must be one of"),
        (lambda: torch_version(">", "nightly"), "torch_version: version must start with a number"),
        (lambda: torch_version(">", 2.10), "torch_version: version must be an int"),
        (lambda: torch_version(">", ()), "torch_version: version needs one part"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"gradops.{message}"):
        call()


def test_unflatten_gives_views_and_inverts_flatten():
    tensors = [torch.rand(2, 3).mT, torch.rand(()), torch.rand(0, 2), torch.rand(4)]
    stepped = flatten(iter(tensors)).repeat_interleave(2)[::2]
    for vector in [stepped, stepped[:, None]]:
        assert_same(unflatten_like(vector, iter(tensors)), tensors)
    unflatten_like(stepped, tensors)[1].fill_(7)
    assert stepped[6] == 7
    assert unflatten_like(flatten([]), []) == []


@pytest.mark.parametrize(
    "installed",
    [
        "2.13.0",
        "2.13",
        "2.13.0+cu130",
        "2.13.0.dev20260401+cpu",
        "2.13.0rc2",
        "2.13.0a0+git1a2b3c4.nv26.04",
        "2.13.0-rocm7.1",
    ],
)
def test_torch_version(monkeypatch, installed):
    monkeypatch.setattr(torch, "__version__", installed)
    relations = {
        "==": [2, (2, 13), "2.13", "2.13.0", "2.13.0rc1", "v2.13.0+cpu"],
        ">": [1, (2, 9), "2.2", "2.12.9"],
        "<": [3, (2, 13, 1), "2.100"],
    }
    holds = {"==": "== >= <= eq ge le", ">": "> >= != gt ge ne", "<": "< <= != lt le ne"}
    for relation, versions in relations.items():
        for version in versions:
            modes = {mode for mode in " ".join(holds.values()).split() if torch_version(mode, version)}
            assert modes == set(holds[relation].split()), version


def test_a_product_keeps_the_type_of_a_narrower_result():
    x = torch.ones(3, requires_grad=True)
    (product,) = gradops.jvp_diff(x.sum().half(), x, torch.ones(3))
    assert (product.dtype, product.item()) == (torch.float16, 3)

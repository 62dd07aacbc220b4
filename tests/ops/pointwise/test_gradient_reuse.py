"""A backward pass overwrites its incoming gradient, but only if nothing else can see that."""

import pytest
import torch
from helpers import assert_same, ran_on_gradops, value_and_gradients

import gradops


class Source(torch.autograd.Function):
    """The identity, whose backward pass sends on what `make` returns."""

    @staticmethod
    def forward(ctx, y, make):
        ctx.make = make
        return y.clone()

    @staticmethod
    def backward(ctx, _):
        return ctx.make(), None


def gradients_under(make, function, operands):
    """Python holds on to what it returns. The view passes its memory on in a tensor that Python has not seen."""
    return value_and_gradients(lambda x: Source.apply(function(x).view(x.shape), make), operands)[1:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fresh_gradient_is_reused_with_the_same_results(op, dtype):
    """A pass that overwrites its gradient calls no op."""
    operands, weights = op.operands((3, 45), dtype, grad=True), torch.randn(3, 45).to(dtype)
    loss = (op(*operands) * weights).sum()
    with torch.profiler.profile() as profile:
        got = torch.autograd.grad(loss, operands)
    assert_same(got, value_and_gradients(op, operands, weights)[1:])
    calls = [event.name for event in profile.events() if event.name.startswith("gradops::")]
    assert len(calls) == (op.name in ("add", "sub", "mod"))  # these pass the gradient itself on to x


@pytest.mark.parametrize("order", [2, 3])
def test_higher_orders_give_the_same_results(op, order):
    op.skip_beyond(order)
    operands, weights = op.operands((600,), grad=True), torch.randn(600, dtype=torch.float64)
    y = op(*operands)
    for _ in range(order - 1):
        y = torch.autograd.grad((y * y).sum(), operands, create_graph=True)[-1]
    options = {"retain_graph": True, "materialize_grads": True}
    reused = torch.autograd.grad((y * weights).sum(), operands, **options)
    assert_same(reused, torch.autograd.grad(y, operands, weights, create_graph=True, **options))


def test_a_gradient_whose_memory_is_held_elsewhere_is_left_alone():
    x, kept, array = torch.randn(8), torch.ones(8), pytest.importorskip("numpy").ones(8, "float32")
    storage = kept.untyped_storage()
    for make in [
        lambda: kept,
        kept.detach,
        lambda: kept.view(8),
        lambda: torch.empty(0).set_(storage),
        lambda: torch.from_numpy(array),
        lambda: torch.from_dlpack(kept),
        kept._lazy_clone,
    ]:
        assert_same(gradients_under(make, gradops.sin, [x]), [gradops.cos(x)])
        assert kept.tolist() == array.tolist() == [1] * 8


@pytest.mark.parametrize("way", ["hook", "hook of the node", "retained", "asked for", "shared by a sum"])
def test_a_gradient_that_autograd_shows_is_left_alone(way):
    x, other, seen = torch.randn(8, requires_grad=True), torch.zeros(8, requires_grad=True), []
    y = gradops.sin(x)
    if way == "hook":
        y.register_hook(seen.append)
    elif way == "hook of the node":
        y.grad_fn.register_hook(lambda _, grads: seen.append(grads[0]))
    elif way == "retained":
        y.retain_grad()
    loss = (2 * (other.clone() + y if way == "shared by a sum" else y)).sum()
    if way == "asked for":
        seen.append(torch.autograd.grad(loss, [y, x])[0])
    else:
        loss.backward()
    assert_same(seen[0] if seen else y.grad if way == "retained" else other.grad, torch.full((8,), 2.0))


def test_a_transposed_gradient_and_a_broadcast_operand():
    x, y, weights = torch.randn(4, 6), torch.rand(6) + 1, torch.randn(6, 4)
    got = value_and_gradients(lambda x, y: gradops.div(x, y).T.contiguous() * weights, [x, y])[1:]
    assert_same(got, value_and_gradients(gradops.div, [x, y], weights.T)[1:])


@pytest.mark.parametrize("shapes", [[(70, 48), (48,)], [(70, 1), (70, 48)], [(70, 1), (48,)], [(5000, 3), ()]], ids=str)
def test_a_broadcast_operand(binary_op, shapes):
    operands = [binary_op.operands(shape, torch.float32)[k] for k, shape in enumerate(shapes)]
    weights = torch.randn(torch.broadcast_shapes(*shapes))
    got = value_and_gradients(lambda x, y: binary_op(x, y) * weights, operands)[1:]
    assert_same(got, value_and_gradients(binary_op, operands, weights)[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [257, 1 << 15])
@pytest.mark.parametrize(
    ("number", "fits_float32"),
    [(n, False) for n in (1e40, 1e-40)] + [(n, True) for n in (1.7, 49, -1 / 3, 2, -0.125, True, 2**62, 2.0**127)],
)
def test_scaling_has_the_bits_of_torch(dtype, count, number, fits_float32):
    x, weights = torch.randn(2, count, dtype=dtype) * torch.logspace(-30, 30, count, dtype=dtype)
    for function, is_routed in [(lambda x: number * x, True), (lambda x: x / number, fits_float32)]:
        with gradops.patch():
            assert ran_on_gradops(function(x.clone().requires_grad_())) == is_routed
            got = value_and_gradients(function, [x], weights)
        assert_same(got, value_and_gradients(function, [x], weights))

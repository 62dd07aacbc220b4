"""Every autograd mode, and their nestings."""

import itertools
import warnings

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import BY_NAME
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from truth import computed

import gradops

ALL_CHECKS = {"check_batched_grad": True, "check_undefined_grad": True}


@pytest.fixture(autouse=True)
def _no_per_sample_fallback():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    torch._C._debug_only_display_vmap_fallback_warnings(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*batching rule for gradops.*")
        yield
    torch._C._debug_only_display_vmap_fallback_warnings(False)
    torch._C._functorch._set_vmap_fallback_enabled(True)


def check_both_orders(function, operands, highest_order=2):
    assert gradcheck(function, operands, check_forward_ad=True, check_batched_forward_grad=True, **ALL_CHECKS)
    assert highest_order < 2 or gradgradcheck(function, operands, check_fwd_over_rev=True, **ALL_CHECKS)


def test_gradcheck(device, op):
    # eps is 2^-20, so even sqrt_with_gradeps is within the tolerance of finite differences.
    operands = [
        op.operands(shape, device=device, grad=True)[k] for k, shape in enumerate([(2, 1), (3,), ()][: len(op.domains)])
    ]
    check_both_orders(op, operands, op.highest_order)


def test_gradcheck_of_backward(device, op):
    if op.name == "sqrt_with_gradeps":
        pytest.skip("its higher orders are a convention")
    op.skip_beyond(2)
    operands = op.operands((2,), device=device, grad=True)
    check_both_orders(op.backward, [torch.randn_like(operands[0], requires_grad=True), *operands], op.highest_order - 1)


@pytest.mark.parametrize("number", [1.5, 2, 3, 0.5, -0.5, -1, -2])
def test_gradcheck_beside_a_number(binary_op, number):
    x, y = binary_op.operands((2,), grad=True)
    if binary_op.domains[1][0] < number < binary_op.domains[1][1]:
        check_both_orders(lambda x: binary_op(x, number), [x], binary_op.highest_order)
    check_both_orders(lambda y: binary_op(abs(number), y), [y], binary_op.highest_order)


def test_gradcheck_of_tensor_bounds(device):
    operands = [
        torch.tensor(v, dtype=torch.float64, device=device, requires_grad=True)
        for v in ([[-3.0], [0.5], [3]], [-1.0, 0], 2.0)
    ]
    check_both_orders(gradops.clip, operands)
    value, *gradients = value_and_gradients(gradops.clip, operands)
    assert_same(
        [value, *gradients], value_and_gradients(lambda *xs: torch.clamp(*torch.broadcast_tensors(*xs)), operands)
    )
    assert_same(list(gradops.clip_backward(torch.ones_like(value), *operands)), gradients)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_every_nesting_of_modes(device, op, order):
    op.skip_beyond(order)
    point = torch.cat(op.operands((1,), device=device))
    expected = torch.cat(computed(op, list(point[:, None]), order)[order == 1 :])
    for transforms in itertools.product([func.jacrev, func.jacfwd], repeat=order):
        function = lambda v: op(*v)  # noqa: E731
        for transform in transforms:
            function = transform(function)
        torch.testing.assert_close(function(point).flatten(), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_func_transforms(device, op, dtype):
    operands = tuple(op.operands((4,), dtype, device))
    value, *slopes = value_and_gradients(op, operands)
    ones, every = torch.ones_like(value), tuple(range(len(operands)))
    assert_same(list(func.vjp(op, *operands)[1](ones)), slopes)
    assert_same(list(func.vmap(func.grad(op, every))(*operands)), slopes)
    assert_same(list(func.grad(lambda *xs: func.vmap(op)(*xs).sum(), every)(*operands)), slopes)
    wide = [x.to(torch.promote_types(dtype, torch.float32)) for x in (ones, *operands)]
    terms = slopes if len(slopes) == 1 else op.backward(*wide)  # their sum rounds once
    assert_same(func.jvp(op, operands, (ones,) * len(operands)), (value, sum(terms).to(dtype)))
    if op.highest_order > 1:
        assert_same(func.vmap(func.hessian(op))(*operands), computed(op, operands, 2)[0])
    assert_same(func.functionalize(op)(*operands), value)


def test_vmap_over_any_dimensions(device, binary_op):
    x, y = binary_op.operands((3, 4), device=device)
    assert_same(func.vmap(binary_op, (1, None), 1)(x, y[:, 0]), binary_op(x, y[:, :1]))
    assert_same(func.vmap(binary_op, (None, 0))(x, y[0]), binary_op(x, y[0, :, None, None]))
    assert_same(func.vmap(func.vmap(binary_op, (None, 0)), (0, None))(x[0], y[:, 0]), binary_op(x[0, :, None], y[:, 0]))
    assert_same(
        func.vmap(lambda a: func.vmap(lambda b: binary_op(a, 2.0) + b)(y[0]))(x[0]),
        binary_op(x[0, :, None], 2.0) + y[0],
    )
    for a, b in [(x.float(), y[:, 0]), (x[:, 0].half(), y[:, 0].float())]:  # a 0-d sample yields to a dimensioned one
        assert_same(func.vmap(binary_op)(a, b), torch.stack([binary_op(*pair) for pair in zip(a, b, strict=True)]))


def test_an_unneeded_partial_is_not_computed(binary_op):
    x, y = binary_op.operands(grad=True)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(binary_op(x, y).sum(), y)
    passes = {event.name.rsplit("_backward", 1)[1] for event in profile.events() if "_backward" in event.name}
    assert passes == {"_y"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, op, reentrant):
    operands = op.operands(device=device, grad=True)
    checkpoint(op, *operands, use_reentrant=reentrant).sum().backward()
    assert_same([x.grad for x in operands], value_and_gradients(op, operands)[1:])


def saved_by(function, operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach().clone(), lambda x: x):
        output = function(*operands)
    return output, saved


def test_saves_only_inputs_or_the_output(op):
    operands = op.operands(grad=True)
    output, saved = saved_by(op, operands)
    allowed = [output] if op.name in ("sqrt", "relu") else operands
    assert {x.data_ptr() for x in saved} <= {x.data_ptr() for x in allowed}
    assert (not saved) == (op.name in ("neg", "add", "sub", "rad2deg", "deg2rad"))
    assert_same(list(torch.autograd.grad(output.sum(), operands)), value_and_gradients(op, operands)[1:])


def test_a_product_saves_only_the_other_factor():
    x, y = torch.rand(3, requires_grad=True), torch.rand(3)
    assert [t.data_ptr() for t in saved_by(gradops.mul, [x, y])[1]] == [y.data_ptr()]


@pytest.mark.parametrize("name", ["tanh", "sqrt", "hypot"])
def test_overwritten_or_freed_saves_raise(name):
    op = BY_NAME[name]
    operands = [x.clone() for x in op.operands(grad=True)]
    output = op(*operands)
    output.sum().backward(retain_graph=True)
    with torch.no_grad():
        (output if name == "sqrt" else operands[0]).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    output = op(*op.operands(grad=True)).sum()
    output.backward()
    with pytest.raises(RuntimeError, match="second time"):
        output.backward()


def test_tangents_are_not_shared():
    with forward_ad.dual_level():
        tangent = torch.ones(3)
        x = forward_ad.make_dual(torch.rand(3), tangent)
        gradops.add(x, 1).mul_(5)
        gradops.mul_backward(torch.ones(3), x, torch.ones(3))[1].mul_(5)
    assert_same(tangent, torch.ones(3))


def test_inference_and_no_grad_modes(device, op):
    operands = op.operands(device=device, grad=True)
    for mode in [torch.inference_mode, torch.no_grad]:
        with mode():
            output = op(*operands)
        assert not output.requires_grad
        assert_same(output, op(*operands))


def test_anomaly_mode_names_the_op():
    with pytest.warns(UserWarning, match="(?i)anomaly|error detected"), torch.autograd.detect_anomaly():
        output = gradops.log_sigmoid(torch.tensor(torch.nan, requires_grad=True))
        with pytest.raises(RuntimeError, match=r"GradopsLogSigmoidBackward.*nan"):
            output.backward()

"""angle and abs of a complex tensor."""

import contextlib

import pytest
import torch
from helpers import assert_same, value_and_gradients
from torch.autograd import gradcheck, gradgradcheck

import gradops

RULES = {"abs": gradops.hypot, "angle": lambda x, y: gradops.atan2(y, x)}
each_name = pytest.mark.parametrize("name", RULES)


def scope_and_function(name, is_patched):
    return (gradops.patch(), getattr(torch, name)) if is_patched else (contextlib.nullcontext(), getattr(gradops, name))


@each_name
@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_has_the_bits_of_the_real_op(device, name, is_patched, dtype):
    sizes = [0.0, 1e-42, 3e-23, 0.7, 1e25, 2e38, torch.inf]
    x, y = torch.cartesian_prod(*[torch.tensor(sizes + [-s for s in sizes], dtype=dtype, device=device)] * 2).T
    value, by_x, by_y = value_and_gradients(RULES[name], [x, y])
    z, (scope, function) = torch.complex(x, y).requires_grad_(), scope_and_function(name, is_patched)
    with scope:
        got = function(z)
        with torch.inference_mode():
            assert_same(function(z), value)
    assert_same(got, value)
    expected = torch.stack([by_x, by_y], -1)
    assert_same(torch.view_as_real(torch.autograd.grad(got, z, torch.ones_like(got))[0]), expected)
    assert_same(torch.view_as_real(getattr(gradops, f"{name}_backward")(torch.ones_like(x), z)), expected)


def test_a_faint_bin_has_a_gradient_of_its_phase():
    z = torch.tensor(3e-23 + 4e-23j, requires_grad=True)
    assert torch.autograd.grad(gradops.angle(z), z)[0].item() == pytest.approx(-1.6e22 + 1.2e22j, rel=1e-6)


@each_name
def test_every_mode(device, name):
    z = torch.randn(2, 3, dtype=torch.complex128, device=device, requires_grad=True)
    for function in [getattr(gradops, name), lambda z: getattr(gradops, name)(z.conj().T)]:
        assert gradcheck(function, [z], check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, [z], check_fwd_over_rev=True)
    assert_same(torch.vmap(getattr(gradops, name), 1)(z), getattr(gradops, name)(z.T))


@each_name
@pytest.mark.parametrize("is_patched", [False, True])
def test_views_and_strides_are_those_of_torch(name, is_patched):
    """torch's angle is always contiguous. Outside the patch, ours keeps the memory format."""
    base = torch.randn(2, 3, 4, 6, dtype=torch.complex64)
    for z in [
        base.contiguous(memory_format=torch.channels_last),
        base.mT.conj(),
        base[..., ::2],
        base[0, 0, 0, 0],
        base[:0],
    ]:
        expected, (scope, function) = getattr(torch, name)(z), scope_and_function(name, is_patched)
        with scope:
            got = function(z)
        torch.testing.assert_close(got, expected, check_stride=z.numel() > 0 and (is_patched or name == "abs"))
        assert not got._is_view()


@each_name
@pytest.mark.parametrize("is_patched", [False, True])
def test_a_compiled_spectral_loss(name, is_patched):
    signal, (scope, function) = torch.randn(3, 32), scope_and_function(name, is_patched)

    def loss(x):
        return function(torch.fft.rfft(x)[:, 1:-1]).square()

    with scope:
        eager = value_and_gradients(loss, [signal])
        compiled = value_and_gradients(torch.compile(loss, fullgraph=True, dynamic=True), [signal])
    torch.testing.assert_close(compiled, eager)


@each_name
def test_overwriting_the_operand_raises(name):
    z = torch.randn(3, dtype=torch.complex64, requires_grad=True).clone()
    y = getattr(gradops, name)(z)
    z.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified .*inplace"):
        y.sum().backward()


@each_name
def test_a_complex_grad_is_refused(name):
    z = torch.ones(2, dtype=torch.complex64)
    with pytest.raises(TypeError, match=f"gradops.{name}_backward: grad must be real"):
        getattr(gradops, f"{name}_backward")(z, z)


@each_name
def test_overwriting_the_operand_where_that_is_allowed(name):
    leaf = torch.tensor([1 + 2j, 3 - 1j], requires_grad=True)
    with gradops.patch(), torch.autograd.graph.allow_mutation_on_saved_tensors():
        z = leaf * 1
        y = getattr(torch, name)(z)
        z.mul_(2)
        y.sum().backward()
    torch.testing.assert_close(leaf.grad, value_and_gradients(getattr(torch, name), [leaf])[1])

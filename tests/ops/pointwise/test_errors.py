"""Bad input gets an error that names the op and the cause."""

from math import inf, nan

import pytest
import torch
from helpers import assert_runs

import gradops as g

X = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        *[
            (
                lambda eps=eps: g.sqrt_with_gradeps(X, eps),
                ValueError,
                "sqrt_with_gradeps: eps must be finite and positive",
            )
            for eps in [0, -1, inf, nan]
        ],
        (lambda: g.sqrt_with_gradeps(X[:0], 0), ValueError, "eps must be"),
        (lambda: g.sqrt_with_gradeps_backward(X, X.to("meta")[0], 0), RuntimeError, "x is on the device meta"),
        (lambda: g.sqrt_with_gradeps_backward(X, X, 0), ValueError, "sqrt_with_gradeps_backward: eps must be"),
        (lambda: g.smooth_l1(X, 0), ValueError, "smooth_l1: sigma must be finite and positive"),
        (lambda: g.softplus(X, 0), ValueError, "softplus: beta must be finite and not zero"),
        (lambda: g.leaky_relu(X, nan), ValueError, "leaky_relu: slope must be finite"),
        (lambda: g.gelu(X, "erf"), ValueError, 'gelu: approximate must be "none" or "tanh", but got erf'),
        (lambda: g.polygamma(-1, X), ValueError, "polygamma: n must be from 0 to 200"),
        (lambda: g.add(X, X, 1j), ValueError, "add: alpha must be real"),
        (lambda: g.clip(X), ValueError, "clip: min and max must not both be None"),
        (lambda: g.mod(X.long(), 0), RuntimeError, "mod: ZeroDivisionError"),
        (lambda: g.mod(5, torch.tensor([1, 0])), RuntimeError, "mod: ZeroDivisionError"),
        (lambda: g.mod(X.bool(), X.bool()), TypeError, "mod: the operands have the type Bool"),
        (lambda: g.tanh(X.to(torch.float8_e4m3fn)), TypeError, "tanh: x has the type Float8"),
        (lambda: g.tanh_backward(X, X * 1j), TypeError, "tanh_backward: x has the type Complex"),
        (lambda: g.tanh(None), TypeError, "tanh: x must be a tensor"),
        (lambda: g.hypot(X.clone().requires_grad_(), None), TypeError, "hypot: y must be a tensor"),
        (lambda: g.tanh([1.0]), RuntimeError, "tanh.*'Tensor' for argument 'x'"),
        (lambda: g.hypot(X, "2"), RuntimeError, "hypot.*argument 'y'"),
        (lambda: g.tanh(X.to_mkldnn()), NotImplementedError, "tanh: x has the layout Mkldnn"),
    ],
)
def test_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("grad", [False, True])
def test_sparse_tensors(op, grad):
    for convert in [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]:
        with pytest.raises(NotImplementedError, match=f"gradops.{op.name}: .* has the layout Sparse"):
            op(*(convert(x).requires_grad_(grad) for x in op.operands((2, 2))))


def test_shapes_that_do_not_broadcast(op):
    operands = op.operands((2, 3))
    with pytest.raises(RuntimeError, match=rf"gradops.{op.name}_backward: .* shape \[2, 3\].* does not broadcast"):
        op.backward(torch.ones(4), *operands)
    if len(operands) == 2:
        with pytest.raises(RuntimeError, match=rf"gradops.{op.name}: .* shape \[2\].* does not broadcast"):
            op(operands[0], torch.ones(2))


def test_mixed_devices(binary_op, device):
    with pytest.raises(RuntimeError, match=f"gradops.{binary_op.name}: .* is on the device {device}.* on meta"):
        binary_op(X.to("meta"), X.to(device))


def test_an_unsupported_device_is_named():
    script = """
import torch, torch._lazy.ts_backend, gradops
torch._lazy.ts_backend.init()
x = torch.ones(3, device="lazy")
try:
    torch.ops.gradops.tanh.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, x)
except NotImplementedError as error:
    print(error)
"""
    assert "gradops.tanh: the device lazy:0 is not supported" in assert_runs(script)

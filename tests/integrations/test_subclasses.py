"""Tensor subclasses, modes and tracers see our ops."""

import torch
from helpers import assert_same, value_and_gradients
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    pass


class Boxed(torch.Tensor):
    """Holds another tensor, and works below autograd."""

    def __new__(cls, inner):
        boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        boxed.inner = inner
        return boxed

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def test_subclass_is_kept(op):
    operands = op.operands()
    result = op(*operands[:-1], operands[-1].as_subclass(Tagged))
    assert type(result) is Tagged
    assert_same(result.as_subclass(torch.Tensor), op(*operands))


def test_wrapper_subclass(op):
    operands = op.operands()
    assert_same(
        [y.inner for y in value_and_gradients(op, [Boxed(x) for x in operands])], value_and_gradients(op, operands)
    )


def test_modes(op):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            functions.append(str(function))
            return function(*args, **(kwargs or {}))

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            kernels.append(str(function))
            return function(*args, **(kwargs or {}))

    functions, kernels, operands = [], [], op.operands(grad=True)
    grad = torch.ones_like(operands[0])
    with Functions():
        value = op(*operands)
    with Kernels():
        torch.autograd.grad(value, operands, grad)
    assert functions == [f"gradops.{op.name}.default"]
    (kernel,) = [name for name in kernels if "detach" not in name]  # the backward pass is one kernel
    assert kernel.startswith("gradops.") and op.name in kernel


def test_meta_tensors(op):
    results = value_and_gradients(op, op.operands((2, 3), torch.float16, "meta"))
    assert {(y.device.type, y.shape, y.dtype) for y in results} == {("meta", (2, 3), torch.float16)}


def test_fx_tracing(op):
    traced = torch.fx.symbolic_trace(
        [lambda x: op(x), lambda x, y: op(x, y), lambda x, y, z: op(x, y, z)][len(op.domains) - 1]
    )
    assert_same(traced(*op.operands()), op(*op.operands()))

"""Higher derivatives, and the gradients of broadcast operands, take one pass over memory."""

import mpmath as mp
import pytest
import torch
from helpers import assert_same, threads, value_and_gradients
from op_table import BY_NAME, FLOAT_TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradops


class Calls(TorchDispatchMode):
    """The ops that compute on tensors of this size."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and any(torch.is_tensor(x) and x.numel() == self.size for x in tree_leaves(args)):
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def test_each_order_is_one_kernel(op):
    op.skip_beyond(2)
    if not op.is_fused:
        pytest.skip("its rule stands alone")
    grad = torch.randn(7, dtype=torch.float64, requires_grad=True)
    inputs = [grad, *op.operands((7,), grad=True)]
    outputs = op.backward(*inputs)
    for _ in range(2 if len(op.domains) == 1 and op.highest_order > 2 else 1):
        directions = [torch.randn_like(y) for y in outputs]
        with Calls(7) as calls:
            outputs = torch.autograd.grad(outputs, inputs, directions, create_graph=True, allow_unused=True)
        assert len(calls.names) == 1, calls.names
        # As in torch, the slope of these does not use the input. So the next order does not exist.
        if op.name in ("neg", "rad2deg", "deg2rad", "clip"):
            assert outputs[1] is None
            break
        outputs = [y for y in outputs if y is not None]


def test_the_tangent_of_a_gradient_is_one_kernel(op):
    op.skip_beyond(2)
    if not op.is_fused:
        pytest.skip("its rule stands alone")
    inputs = [torch.randn(7, dtype=torch.float64), *op.operands((7,))]
    with torch.autograd.forward_ad.dual_level():
        duals = [torch.autograd.forward_ad.make_dual(x, torch.randn_like(x)) for x in inputs]
        with Calls(7) as calls:
            op.backward(*duals)
    assert len([name for name in calls.names if name.startswith("gradops::")]) == 2, calls.names


def test_a_derivative_that_no_program_holds():
    """The seventh derivative is too long for a program, and so is split into several."""
    x = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    y, one = gradops.mish(x), torch.ones_like(x)
    for _ in range(7):
        (y,) = torch.autograd.grad(y, x, one, create_graph=True)
    with mp.workdps(40):
        assert y.item() == pytest.approx(float(mp.diff(lambda x: x * mp.tanh(mp.log1p(mp.exp(x))), 0.3, 7)), rel=1e-11)


SHAPES = [
    [(700, 96), (96,)],
    [(700, 96), (700, 1)],
    [(703, 49), (49,)],
    [(703, 49), (703, 1)],
    [(1001, 16), (1001, 1)],
    [(9, 1500), (1500,)],
    [(30_000, 3), (3,)],
    [(30_000, 3), (30_000, 1)],
    [(5, 7, 33, 41), (7, 1, 1)],
    [(5, 7, 33, 41), (5, 1, 33, 1)],
    [(3, 50_001), (3, 1)],
    [(70_001,), ()],
    [(300, 1), (257,)],
]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["mul", "add", "hypot"])
def test_the_gradient_of_a_broadcast_operand_is_an_accurate_sum(target, name, shapes, dtype):
    op = BY_NAME[name]
    operands = [torch.rand(shape, device=target).add(0.5).to(dtype) for shape in shapes]
    if operands[0].dim() == 4:
        operands[0] = operands[0].contiguous(memory_format=torch.channels_last)
    grad = (torch.rand(torch.broadcast_shapes(*shapes), device=target) / 8).to(dtype)
    got = threads(1)(value_and_gradients)(op, operands, grad)
    assert_same(threads(3)(value_and_gradients)(op, operands, grad), got)
    wide = value_and_gradients(op.in_torch, [x.double() for x in operands], grad.double())
    ulps = 16 if dtype == torch.float64 else 4 if dtype == torch.float32 else 1
    torch.testing.assert_close([y.double() for y in got[1:]], wide[1:], rtol=ulps * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("width", [3, 5, 16, 49])
def test_a_sum_of_negative_zeros_is_positive_in_any_layout(target, dtype, width):
    x = torch.zeros(9, width, dtype=dtype, device=target)
    for x_laid_out in [x, x.T.contiguous().T]:
        for y in [x[:, :1] + 1, x[0] + 1]:
            assert not value_and_gradients(gradops.mul, [x_laid_out, y], x_laid_out - 1)[2].signbit().any()


def test_a_broadcast_gradient_takes_no_full_temporary():
    x, bias = torch.randn(512, 512), torch.randn(512, requires_grad=True)
    y, grad = gradops.hypot(x, bias), torch.ones_like(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        y.backward(grad)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 0 < max(sizes) <= bias.nbytes

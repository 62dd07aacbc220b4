import pytest
import torch
from helpers import assert_same, fake_cuda_autocast
from op_table import FLOAT_TYPES

import gradops


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
def test_policy_is_that_of_torch(device, stock_op, dtype, lower):
    operands = stock_op.operands(dtype=dtype, device=device, grad=True)
    if stock_op.name == "atan2" and dtype.itemsize == 2 and dtype != lower:
        pytest.skip("torch refuses the other half type")
    if stock_op.name == "angle" and device == "cuda" and dtype.itemsize == 2:
        pytest.skip("torch has no kernel")
    if stock_op.name == "ldexp" and device == "cuda":
        pytest.skip("torch's has no policy, but inherits that of the pow within it")
    with torch.autocast(device, lower):
        got, dtype_in_torch = stock_op(*operands), stock_op.in_torch(*operands).dtype
    assert_same(got, stock_op(*(x.to(dtype_in_torch) for x in operands)))
    assert all(gradient.dtype == dtype for gradient in torch.autograd.grad(got.sum(), operands))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_cuda_policy_without_a_gpu(stock_op, dtype):
    with fake_cuda_autocast():
        operands = [torch.empty(4, dtype=dtype, device="cuda") for _ in stock_op.domains]
        in_torch = torch.prelu if stock_op.name == "prelu" else stock_op.in_torch
        expected = (
            in_torch(torch.empty(1, 4, dtype=dtype, device="cuda"), operands[1])
            if stock_op.name == "prelu"
            else in_torch(*operands)
        )
        assert stock_op(*operands).dtype == expected.dtype


def test_cuda_atan2_takes_the_widest_type():
    """Even that of a 0-d tensor, which plain promotion would pass over."""
    with fake_cuda_autocast():
        y, x = torch.empty(4, dtype=torch.float16, device="cuda"), torch.empty((), device="cuda")
        assert gradops.atan2(y, x).dtype == torch.atan2(y, x).dtype == torch.float32


def test_grad_scaler_skips_a_step_that_overflowed(device, op):
    weights = op.operands((8,), torch.float32, device, grad=True)
    before = [weight.detach().clone() for weight in weights]
    optimizer, scaler = torch.optim.SGD(weights, lr=0.1), torch.amp.GradScaler(device, init_scale=2.0**40)
    with torch.autocast(device, torch.float16):
        loss = op(*(weight.half() for weight in weights)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_same([weight.detach() for weight in weights], before)
    assert scaler.get_scale() == 2.0**39


def test_overflow_is_seen_through_a_zero_slope():
    x = torch.zeros(1, dtype=torch.float16, requires_grad=True)
    (gradops.square(x).float() * 2.0**40).backward()
    assert x.grad.isnan()

"""Promotion, Python numbers, integers and complex inputs."""

import itertools

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import FLOAT_TYPES

import gradops

INTEGER_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def test_promotion_is_that_of_torch(target, binary_op):
    types = [*FLOAT_TYPES, torch.int64, torch.uint8, torch.bool]
    for (first, second), shape in itertools.product(itertools.product(types, repeat=2), [(), (3,)]):
        x, y = torch.tensor([3, 2, 5], device=target).to(first), torch.full(shape, 2, device=target).to(second)
        dtype = torch.result_type(x, y)
        if dtype.is_floating_point or not binary_op.keeps_integers:
            dtype = dtype if dtype.is_floating_point else torch.float32
            assert_same(binary_op(x, y), binary_op(x.to(dtype), y.to(dtype)))


@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
def test_integers_give_the_default_float_type(op, default):
    if op.keeps_integers:
        pytest.skip("it keeps integers")
    torch.set_default_dtype(default)
    try:
        for dtype in [*INTEGER_TYPES, torch.bool, torch.uint16, torch.uint64]:
            operands = [torch.tensor([0, 1, 2]).to(dtype)] * len(op.domains)
            assert_same(op(*operands), op(*(x.to(default) for x in operands)))
    finally:
        torch.set_default_dtype(torch.float32)


def test_gradients_have_their_operands_types(binary_op):
    x, y = binary_op.operands()
    operands = [x.half(), y]
    expected = [torch.float16, torch.float64]
    assert [gradient.dtype for gradient in value_and_gradients(binary_op, operands)[1:]] == expected
    assert [gradient.dtype for gradient in binary_op.backward(torch.ones_like(y), *operands)] == expected


@pytest.mark.parametrize("number", [2, 3, 0.5, -0.5, -1, -2, 1.7, True])
@pytest.mark.parametrize("side", [0, 1])
def test_a_number_on_either_side(target, binary_op, number, side):
    def with_operand(other):
        return lambda x: binary_op(*([other, x] if side == 0 else [x, other]))

    x = binary_op.operands(device=target)[1 - side]
    expected = value_and_gradients(with_operand(torch.full_like(x, number)), [x])
    for other in [number, torch.tensor(number, dtype=torch.float64)]:  # on the CPU, wherever x is
        torch.testing.assert_close(
            value_and_gradients(with_operand(other), [x]), expected, rtol=1e-15, atol=0, equal_nan=True
        )
    (gradient,) = binary_op.backward(torch.ones_like(x), *([number, x] if side == 0 else [x, number]))
    assert_same(gradient, value_and_gradients(with_operand(number), [x])[1])


def test_numbers_keep_float32_precision_beside_halves(target):
    x = torch.tensor([2.0**-10], dtype=torch.float16, device=target)
    assert gradops.mul(x, 2.0**20).item() == 1024
    assert gradops.ldexp(x.bfloat16() * 2.0**-120, torch.tensor([257], device=target)).item() == 2.0**127


@pytest.mark.parametrize("step", [2**-8, 2**-8 + 2**-20, 2**-8 - 2**-20, 1.0])
def test_bfloat16_is_rounded_to_nearest_even(target, step):
    x = torch.arange(-(2**15), 2**15, device=target).to(torch.int16).view(torch.bfloat16)
    assert_same([gradops.mul(x, 1 + step)], [(x.float() * (1 + step)).bfloat16()])


@pytest.mark.parametrize("bits", [-1, 2**31 - 1])
def test_rounding_to_bfloat16_does_not_carry_out_of_a_nan(target, bits):
    nan = torch.tensor(bits, dtype=torch.int32, device=target).view(torch.float32)
    assert gradops.mul(torch.ones(64, dtype=torch.bfloat16, device=target), nan).isnan().all()


def test_other_spellings_of_numbers():
    numpy = pytest.importorskip("numpy")
    x = torch.tensor([3.0])
    assert gradops.hypot(x, numpy.float32(4)).item() == gradops.hypot(numpy.int64(4), x).item() == 5
    assert torch.ops.gradops.hypot(x, 4).item() == torch.ops.gradops.hypot(4.0, x).item() == 5
    assert_same([gradops.hypot(3, 4), gradops.mod(7, 4)], [torch.tensor(5.0), torch.tensor(3)])


@pytest.mark.parametrize("dtype", INTEGER_TYPES, ids=str)
def test_integer_kernels(target, dtype):
    info = torch.iinfo(dtype)
    values = [n for n in [info.min, -70, -7, -1, 0, 1, 2, 7, 8, 31, 63, 64, info.max] if n >= info.min]
    x, y = torch.tensor(list(itertools.product(values, repeat=2)), dtype=dtype).T
    for name in ["bitwise_left_shift", "bitwise_right_shift"]:
        assert_same(getattr(gradops, name)(x.to(target), y.to(target)).cpu(), getattr(torch, name)(x, y))
    x, y = x[y != 0], y[y != 0]
    expected = torch.tensor([a % b for a, b in zip(x.tolist(), y.tolist(), strict=True)], dtype=dtype)
    assert_same(gradops.mod(x.to(target), y.to(target)).cpu(), expected)
    assert gradops.mod(x.to(target), 7).tolist() == [a % 7 for a in x.tolist()]


def test_complex_goes_to_torch_where_it_has_the_op(device, op):
    operands = [torch.randn(4, dtype=torch.complex128, device=device) for _ in op.domains]
    if op.name == "silu":  # torch has its value, but no gradient
        assert_same(op(*operands), op.in_torch(*operands))
        return
    try:
        expected = value_and_gradients(op.in_torch, operands)
    except (RuntimeError, TypeError, AttributeError):
        expected = None
    if expected is None or op.name in ("softsign", "prelu"):  # those two are no ATen ops for complex input
        with pytest.raises(TypeError, match=f"gradops.{op.name}: .* has the type Complex"):
            op(*operands)
        return
    compare = torch.testing.assert_close if op.name in ("abs", "angle") else assert_same  # those two are ours
    compare(value_and_gradients(op, operands), expected)
    with torch.inference_mode():
        compare(op(*operands), expected[0])


def test_complex_numbers_and_lazy_conjugates():
    x, z = torch.rand(3), torch.randn(3, dtype=torch.complex64)
    torch.testing.assert_close(
        [gradops.mul(x, 2j), gradops.pow(2, z), gradops.exp(z.conj())], [x * 2j, 2**z, z.conj().exp()]
    )

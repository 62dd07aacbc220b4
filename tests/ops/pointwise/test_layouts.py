"""Shapes, strides and threads never change a result's bits."""

import itertools

import pytest
import torch
from helpers import assert_same, assert_same_at_any_thread_count, threads, value_and_gradients
from op_table import BY_NAME, FLOAT_TYPES
from truth import hard_points

import gradops

VIEWS = {
    "transposed": lambda x: x.mT,
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "stepped": lambda x: x[..., ::2],
    "long rows": lambda x: x[..., 1:],
    "short rows": lambda x: x[..., :3],
    "unaligned": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[:, :1].expand_as(x),
    "constant rows": lambda x: x[..., :1].expand_as(x),
    "one element": lambda x: x[0, 0, 0, 0].expand(77),
    "overlapping": lambda x: x.flatten()[:99].unfold(0, 7, 2),
    "negated": lambda x: torch._neg_view(-x),
    "0-d": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_any_view(target, op, dtype):
    operands = op.operands((2, 3, 4, 139), dtype, target)
    grad = torch.randn_like(operands[0])
    before, expected = [x.clone() for x in operands], value_and_gradients(op, operands, grad)
    for view in VIEWS.values():
        got = value_and_gradients(op, [view(x) for x in operands], view(grad))
        assert_same(got, [view(y) for y in expected])
    assert_same(operands, before)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_result_does_not_depend_on_its_neighbours(target, op, dtype):
    """Extreme neighbours send a whole SIMD register down the slow path."""
    hard = torch.tensor(hard_points(op, dtype, 100, order=1, seed=1), dtype=dtype, device=target).T
    extremes = torch.tensor([0, -1.5, torch.inf, torch.nan, torch.finfo(dtype).tiny / 8], dtype=dtype, device=target)
    operands = [torch.cat([x, extremes]) for x in hard]
    alone = value_and_gradients(op, [x.repeat_interleave(32) for x in operands])
    order = torch.randint(0, len(operands[0]), (1000,))
    assert_same(value_and_gradients(op, [x[order] for x in operands]), [y[::32][order] for y in alone])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_power_beside_one_that_needs_scaling(target, dtype):
    """The short way for results far from the ends of the range must give the bits of the long one."""
    info, count = torch.finfo(dtype), 2000
    x = info.max ** (torch.rand(count, dtype=dtype, device=target) ** 3 * torch.randn(count, device=target).sign())
    small = info.tiny ** (torch.rand_like(x) ** 3)
    y = torch.where(torch.rand_like(x) < 0.5, small, torch.randn_like(x) * 3)
    alone = value_and_gradients(gradops.pow, [x.repeat_interleave(64), y.repeat_interleave(64)])
    beside = [torch.stack([t, torch.full_like(t, 300)], 1).flatten() for t in (x, y)]
    assert_same([t[::2] for t in value_and_gradients(gradops.pow, beside)], [t[::64] for t in alone])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(16, 128), (3, 37, 307), (200, 161)], ids=str)
def test_operands_that_are_transposed_to_each_other(target, dtype, shape):
    """They are read in tiles, which end within a row, a matrix and a thread's share."""
    op = BY_NAME["atan2"]
    tensors = [*op.operands(shape, dtype, target), torch.randn(shape, dtype=dtype, device=target)]
    expected, quotient = value_and_gradients(op, tensors[:2], tensors[2]), gradops.div(*tensors[:2])
    with threads(2):
        for flips in itertools.product([False, True], repeat=3):
            x, y, grad = (t.mT.contiguous().mT if flip else t.clone() for t, flip in zip(tensors, flips, strict=True))
            assert_same(value_and_gradients(op, [x, y], grad), expected)
            assert_same(gradops.inplace.div_(x, y), quotient)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 16), (131, 16), (1100, 16), (200, 160), (45, 48), (33, 64), (3, 1040), (5, 3, 32)], ids=str
)
def test_rows_that_are_read_in_place(target, dtype, shape):
    """Each operand has other gaps between its rows, and an odd count of them leaves half a group."""
    op, width = BY_NAME["atan2"], shape[-1]
    x, y = op.operands((*shape[:-1], 2 * width + 1), dtype, target)
    grad = torch.randn(width, dtype=dtype, device=target).expand(shape)
    for second in [y[..., :width].contiguous(), y[..., :1].expand(shape), y[..., 1 : width + 1]]:
        operands = [x[..., -width:], second]
        expected = value_and_gradients(op, [x.contiguous() for x in operands], grad.contiguous())
        assert_same(value_and_gradients(op, operands, grad), expected)
    quotient = gradops.div(*(x.contiguous() for x in operands))
    assert_same(gradops.inplace.div_(*operands), quotient)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 17),
        (700, 17),
        (301, 49),
        (45, 48),
        (5, 33, 197),
        (3, 2, 1001),
        (3, 4099),
        (2, 8200),
        (2700, 197),
        (2700, 208),
    ],
    ids=str,
)
def test_rows_of_any_length_in_a_cheap_op(target, dtype, shape):
    """The last register of a row overlaps the one before, also where the output overwrites an input."""
    x, weights = torch.rand(2, *shape, dtype=dtype, device=target) + 1
    wide = torch.rand(*shape[:-1], shape[-1] + 3, dtype=dtype, device=target) + 1
    for y in [wide[..., :1], wide.flatten()[: shape[-1]], wide[..., 1 : shape[-1] + 1], wide[:1, ..., :1]]:
        for ours, theirs in [(gradops.mul, torch.mul), (gradops.div, torch.div)]:
            dense = value_and_gradients(ours, [x, y.expand(shape).contiguous()], weights)[1]
            assert_same(value_and_gradients(lambda x, f=ours, y=y: f(x, y), [x], weights), [theirs(x, y), dense])
            torch.testing.assert_close(*(value_and_gradients(f, [x, y], weights) for f in (ours, theirs)))
        assert_same(gradops.inplace.mul_(x.clone(), y), x * y)


def test_thread_count_does_not_matter(op):
    operands = [x[:, 1:] for x in op.operands((211, 337), torch.float32)]
    assert_same_at_any_thread_count(op, operands)


@pytest.mark.parametrize(
    "shapes", [[(3, 1), (200,)], [(200, 3), (3,)], [(), (5, 40)], [(4, 150), (4, 1)], [(0, 1), (3,)]], ids=str
)
def test_broadcasting(target, binary_op, shapes):
    operands = [binary_op.operands(shape, device=target)[k] for k, shape in enumerate(shapes)]
    value, *full = value_and_gradients(binary_op, [x.contiguous() for x in torch.broadcast_tensors(*operands)])
    expected = [gradient.sum_to_size(x.shape) for gradient, x in zip(full, operands, strict=True)]
    torch.testing.assert_close(value_and_gradients(binary_op, operands), [value, *expected], rtol=1e-13, atol=0)
    torch.testing.assert_close(
        list(binary_op.backward(torch.ones_like(value), *operands)), expected, rtol=1e-13, atol=0
    )


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_are_those_of_torch(device, view):
    x = view(torch.rand(2, 3, 4, 6, device=device))
    row = torch.rand(x.shape[-1:], device=device)
    assert gradops.exp(x).stride() == torch.exp(x).stride()
    assert gradops.hypot(row, x).stride() == torch.hypot(row, x).stride()
    meta = torch.empty_strided(x.shape, x.stride(), device="meta")
    assert gradops.hypot(row.to("meta"), meta).stride() == gradops.hypot(row, x).stride()


def test_more_than_2_to_the_31_elements(request, device):
    if not request.config.getoption("--huge"):
        pytest.skip("needs --huge")
    row = torch.linspace(-3, 3, 2**16 + 1, dtype=torch.bfloat16, device=device)
    column = torch.linspace(1, 2, 2**15 + 1, dtype=torch.bfloat16, device=device)[:, None]
    broadcast = gradops.hypot(column, row)
    dense = gradops.tanh_backward(broadcast, broadcast)
    assert dense.numel() > 2**31
    for k in [0, 2**14, -2, -1]:
        expected = gradops.hypot(column[k], row)
        assert_same([broadcast[k], dense[k]], [expected, gradops.tanh_backward(expected, expected)])
    del dense
    assert_same(gradops.neg(broadcast[:: 2**15, -5:]), -broadcast[:: 2**15, -5:].clone())

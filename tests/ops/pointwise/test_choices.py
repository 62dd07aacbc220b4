"""where, masked_fill, maximum and minimum have torch's results and ties, directly and under the patch."""

import itertools
from math import inf, nan

import pytest
import torch
from helpers import assert_same, ran_on_gradops, value_and_gradients
from op_table import FLOAT_TYPES
from reduction_table import CHOICE_CASES

import gradops

each_case = pytest.mark.parametrize("case", CHOICE_CASES, ids=str)


@each_case
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_pair_of_edges(target, case, dtype):
    edges = torch.tensor([-inf, -1, 0, 2, inf, nan], dtype=dtype, device=target)
    operands = [x.repeat(3, 1).T for x in torch.cartesian_prod(edges, edges).T][: len(case.operands(1))]
    grad = torch.randn_like(operands[0])
    expected = value_and_gradients(case.in_torch, operands, grad)
    assert_same(value_and_gradients(case, operands, grad), expected)
    assert_same(gradops.patch(only=case.name)(value_and_gradients)(case.in_torch, operands, grad), expected)


@each_case
def test_the_default_patch_routes_it(case):
    with gradops.patch():
        assert ran_on_gradops(case.in_torch(*case.operands(30, grad=True)))


@pytest.mark.parametrize("name", ["maximum", "minimum", "where"])
def test_types_and_broadcasting(name):
    types = [torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64]
    for first, second, shape in itertools.product(types, types, [(), (3, 1)]):
        arguments = [torch.rand(4) < 0.5] * (name == "where")
        arguments += [(torch.randn(4) * 9).to(first), (torch.randn(shape) * 9).to(second)]
        assert_same(getattr(gradops, name)(*arguments), getattr(torch, name)(*arguments))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float64, torch.complex64], ids=str)
def test_numbers(dtype):
    mask, x = torch.tensor([True, False]), torch.tensor([3, 4], dtype=dtype)
    for choices in [(x, 0.1), (2, x), (1, 0.1)]:
        assert_same(gradops.where(mask, *choices), torch.where(mask, *choices))
    assert_same(gradops.masked_fill(x, mask, 7), x.masked_fill(mask, 7))
    assert gradops.where_backward(torch.ones(2), mask, 5, torch.ones(2)).tolist() == [0, 1]


def test_the_other_operand_gets_nothing_of_a_bad_gradient(target):
    mask, x, grad = (torch.tensor(y, device=target) for y in ([True, False], [1.0, 2], [inf, nan]))
    for function in [lambda x, y: gradops.where(mask, x, y), gradops.minimum]:
        got = value_and_gradients(function, [x, x.flip(0)], grad)[1:]
        assert_same([y.cpu() for y in got], [torch.tensor([inf, 0]), torch.tensor([0, nan])])


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradops.where(X, X, X), "where: condition has the type Float"),
        (lambda: gradops.masked_fill(X, X, 0), "masked_fill: mask has the type Float"),
        (lambda: gradops.maximum(X, X.T), "maximum: y has the shape .* does not broadcast"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=f"gradops.{message}"):
        call()

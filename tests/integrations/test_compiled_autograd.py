"""Compiled autograd, which turns the nodes of an eager forward pass into one graph."""

import linalg_table
import pytest
import reduction_table
import torch
from helpers import assert_same, value_and_gradients
from op_table import OPS
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import gradops
from gradops import inplace


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiling(backend="aot_eager"):
    return compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True, dynamic=True))


def check(function, operands, graphs=1):
    with compiling():
        got = value_and_gradients(function, operands)
    assert counters["compiled_autograd"]["captures"] == graphs
    torch.testing.assert_close(got, value_and_gradients(function, operands), rtol=1e-14, atol=1e-14)


def test_every_op_at_two_sizes(device):
    def every_op(*flat):
        operands = iter(flat)
        return torch.stack([op(*(next(operands) for _ in op.domains)) for op in OPS])

    for size in [5, 9]:
        check(every_op, [x for op in OPS for x in op.operands((size,), device=device, seed=size)])


@pytest.mark.parametrize("case", linalg_table.CASES + reduction_table.CASES, ids=str)
@pytest.mark.parametrize("n", [3, 17])
def test_matrices_and_reductions(device, case, n):
    check(case, case.operands(n, (2,), device=device))


def test_second_order_broadcasting_and_inductor(device):
    x = torch.rand(4, 3, dtype=torch.float64, device=device, requires_grad=True)
    y = torch.rand(3, dtype=torch.float64, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(gradops.norm(gradops.hypot(gradops.tanh(x), y)), x, create_graph=True)
    penalty = gradops.pow(slope, 2).sum()
    expected = torch.autograd.grad(penalty, [x, y], retain_graph=True)
    with compiling("inductor"):
        penalty.backward()
    assert counters["compiled_autograd"]["captures"] == 1
    torch.testing.assert_close((x.grad, y.grad), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    "pair",
    [
        (gradops.sin, gradops.cos),
        (lambda x: gradops.pow(x, 2.5), lambda x: gradops.pow(x, 3.5)),
        (lambda x: gradops.pow(x, 2.5), lambda x: gradops.pow(2.5, x)),
        (lambda x: gradops.copysign(x, 0.0), lambda x: gradops.copysign(x, -0.0)),
        (lambda x: gradops.normalize(x, 0), lambda x: gradops.normalize(x, 1)),
        (lambda x: gradops.sqrt(x.clone()), lambda x: torch.ops.gradops.sqrt_(x.clone())),
    ],
    ids=["op", "number", "side", "sign of zero", "dimension", "saved output"],
)
def test_a_graph_is_not_reused_for_another_call(pair):
    for graphs, function in enumerate(pair, 1):
        check(function, [torch.rand(3, 3, dtype=torch.float64)], graphs)


def test_in_place_on_a_view():
    def model(x):
        y = x.clone()
        inplace.mul_(y[1:], 3)
        return gradops.tanh(y)

    check(model, [torch.rand(5, dtype=torch.float64)])


def test_checkpointing():
    x = torch.rand(5, dtype=torch.float64, requires_grad=True)
    expected = value_and_gradients(gradops.erf, [x])[1]
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):  # torch breaks the graph to recompute
        checkpoint(gradops.erf, x, use_reentrant=False).sum().backward()
    assert counters["compiled_autograd"]["captures"] == 1
    assert_same(x.grad, expected)

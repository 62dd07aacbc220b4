"""Fake tensors, torch.compile and torch.export.

A float parameter makes Dynamo start over once, so the tests count compilations from the first call on.
"""

import pytest
import torch
from helpers import assert_runs, assert_same, value_and_gradients
from op_table import BY_NAME, OPS
from torch._dynamo.testing import CompileCounterWithBackend
from truth import hard_points

import gradops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_opcheck(device, op):
    operands = [x.mT.requires_grad_() for x in op.operands((3, 4), torch.float32, device)]
    grad = torch.rand_like(operands[0], requires_grad=True)
    forward, backward = getattr(torch.ops.gradops, op.name), getattr(torch.ops.gradops, f"{op.name}_backward")
    forms = {"default": operands}
    if len(operands) == 2:
        forms = {
            "default": [operands[0], operands[1][0].detach().requires_grad_()],
            "Tensor_Scalar": [operands[0], min(1.5, op.domains[1][1] / 2)],
            "Scalar_Tensor": [1.5, operands[1]],
        }
    for overload, inputs in forms.items():
        torch.library.opcheck(getattr(forward, overload), op.arguments(inputs))
        if op.highest_order < 2:  # opcheck differentiates whatever requires grad
            inputs = [x.detach() if torch.is_tensor(x) else x for x in inputs]
        torch.library.opcheck(getattr(backward, overload), (grad, *op.arguments(inputs)))


def test_compiles_once_for_all_sizes(device, op):
    counter, counts = CompileCounterWithBackend("aot_eager"), set()
    compiled = torch.compile(op, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(3, 5), (4, 9), (40, 70)]:
        operands = op.operands(shape, device=device)
        assert_same(value_and_gradients(compiled, operands), value_and_gradients(op, operands))
        counts.add(counter.frame_count)
    assert len(counts) == 1


class EveryOp(torch.nn.Module):
    """Takes each row's operands in turn."""

    def forward(self, operands):
        return [op(*inputs) for op, inputs in zip(OPS, operands, strict=True)]


def hard_operands(count, device="cpu"):
    points = [torch.tensor(hard_points(op, torch.float32, count, order=1, seed=0), device=device) for op in OPS]
    return [[x.clone().requires_grad_() for x in rows.T] for rows in points]


def values_and_gradients(module, operands):
    values = module(operands)
    return [
        *values,
        *torch.autograd.grad(values, [x for xs in operands for x in xs], [torch.ones_like(y) for y in values]),
    ]


def test_inductor_loses_no_accuracy(device):
    counter, counts = CompileCounterWithBackend("inductor"), set()
    compiled = torch.compile(EveryOp(), backend=counter, fullgraph=True, dynamic=True)
    for count in [50, 77]:
        operands = hard_operands(count, device)
        assert_same(values_and_gradients(compiled, operands), values_and_gradients(EveryOp(), operands))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_inductor_around_our_ops(device):
    """Layouts, broadcasting, symbolic numbers and the public backward, between kernels that Inductor generates."""

    def model(x, weight):
        hidden = gradops.prelu(x * 2, weight) + gradops.clip(x, weight, 2.0)
        hidden = gradops.div(gradops.pow(hidden, 2), x.shape[0]).mT
        return gradops.clip(hidden, max=x.shape[2]).sin() + gradops.hypot_backward(x, x, weight)[1]

    counter, counts = CompileCounterWithBackend("inductor"), set()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for batch, side in [(2, 5), (6, 7)]:
        x = torch.randn(batch, 3, side, side + 3, dtype=torch.float64, device=device).contiguous(
            memory_format=torch.channels_last
        )
        operands = [x, torch.rand(3, 1, 1, dtype=torch.float64, device=device)]
        torch.testing.assert_close(value_and_gradients(compiled, operands), value_and_gradients(model, operands))
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("name", ["tanh", "atan2"])
def test_func_transforms_compile(name):
    op = BY_NAME[name]
    per_sample = torch.func.vmap(torch.func.grad(op))
    operands = op.operands()
    assert_same(torch.compile(per_sample, backend="aot_eager", fullgraph=True)(*operands), per_sample(*operands))


def test_sizes_that_depend_on_data():
    def positive_part(x):
        kept = x[x[:, 0] > 0]
        return gradops.hypot(gradops.log(kept.abs()).mT, kept[:, 0])

    x = torch.randn(9, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(positive_part, backend="aot_eager", fullgraph=True)(x), positive_part(x))


@pytest.mark.parametrize("decompose", [False, True])
def test_export_loads_in_a_fresh_process(tmp_path, decompose):
    example, operands, size = hard_operands(8), hard_operands(50), torch.export.Dim("size")
    program = torch.export.export(EveryOp(), (example,), dynamic_shapes=[[[{0: size}] * len(xs) for xs in example]])
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "ops.pt2")
    torch.save(operands, tmp_path / "operands.pt")
    script = """
import sys, torch, gradops
operands = torch.load(f"{sys.argv[1]}/operands.pt")
values = torch.export.load(f"{sys.argv[1]}/ops.pt2").module()(operands)
gradients = torch.autograd.grad(values, sum(operands, []), [torch.ones_like(y) for y in values])
torch.save([*values, *gradients], f"{sys.argv[1]}/results.pt")
"""
    assert_runs(script, tmp_path)
    assert_same(torch.load(tmp_path / "results.pt"), values_and_gradients(EveryOp(), operands))

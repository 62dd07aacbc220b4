"""gradops.linalg and the reductions in every autograd mode, and under the compilers."""

import itertools

import linalg_table
import pytest
import reduction_table
import torch
from helpers import assert_same, value_and_gradients
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize("case", linalg_table.CASES + reduction_table.ALL_CASES, ids=str)


@pytest.mark.parametrize("n", [1, 3, 5, 17])
def test_gradcheck(device, case, n):
    operands, options = (
        case.operands(n, (2,), device=device, grad=True),
        {"check_batched_grad": True, "fast_mode": n > 3},
    )
    assert gradcheck(case.on_any_input, operands, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(case.on_any_input, operands, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("order", [2, 3])
def test_every_nesting_of_modes(device, case, order):
    """Along a line, against torch's reverse mode, which is right."""
    starts, directions = case.operands(3, device=device), case.operands(3, device=device)

    def along(function, transforms):
        line = lambda t: function(*(x + t * d for x, d in zip(starts, directions, strict=True)))  # noqa: E731
        for transform in transforms:
            line = transform(line)
        return line(torch.tensor(0.1, dtype=torch.float64, device=device))

    stock = case.in_torch
    if case.name == "det":  # torch's third derivative is NaN
        stock = lambda a: (a[0] * torch.linalg.cross(a[1], a[2])).sum()  # noqa: E731
    expected = along(stock, [func.jacrev] * order)
    for transforms in itertools.product([func.jacrev, func.jacfwd], repeat=order):
        torch.testing.assert_close(along(case, transforms), expected, rtol=1e-9, atol=1e-9)


def test_public_backward_is_differentiable(device, case):
    operands = case.operands(3, device=device, grad=True)
    grad = torch.randn_like(case(*operands), requires_grad=True)

    backward = lambda grad, *xs: case.backward(grad, *case.true_input(*xs))  # noqa: E731
    assert gradcheck(backward, [grad, *operands], check_forward_ad=True)


def test_public_backward_checks_the_device_of_grad(case):
    """A 0-d CPU tensor may join those of any device."""
    operands = case.operands(3, device="meta")
    grad = torch.ones(case(*operands).shape, dtype=torch.float64)
    if grad.dim() == 0:
        assert case.backward(grad, *operands).is_meta
    else:
        with pytest.raises(RuntimeError, match=r"gradops.*_backward: .* on the device meta, but .* on cpu"):
            case.backward(grad, *operands)


def test_vmap(device, case):
    samples = [case.operands(3, device=device) for _ in range(4)]
    stacked = [torch.stack(column, 1) for column in zip(*samples, strict=True)]
    expected = [torch.stack(column) for column in zip(*(value_and_gradients(case, xs) for xs in samples), strict=True)]
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        assert_same(func.vmap(case, 1)(*stacked), expected[0])
        torch.testing.assert_close(func.vmap(func.grad(lambda *xs: case(*xs).sum()), 1)(*stacked), expected[1])
        only_first = func.vmap(lambda x: case(x, *samples[0][1:]), 1)(stacked[0])
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)
    assert_same(only_first, torch.stack([case(xs[0], *samples[0][1:]) for xs in samples]))


def test_checkpointing_inference_and_meta(device, case):
    operands = case.operands(3, (2,), device=device)
    expected = value_and_gradients(case, operands)
    assert_same(value_and_gradients(lambda *xs: checkpoint(case, *xs, use_reentrant=False), operands), expected)
    with torch.inference_mode():
        assert_same(case(*operands), expected[0])
    assert [y.shape for y in value_and_gradients(case, [x.to("meta") for x in operands])] == [y.shape for y in expected]


@pytest.mark.parametrize("n", [3, 17])
def test_autocast_loses_nothing(device, case, n):
    operands = case.operands(n, (2,), torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        if case.name == "matmul":
            assert case(*operands).dtype == case.in_torch(*operands).dtype == torch.bfloat16
            return
        got = value_and_gradients(case, operands)
        if device == "cpu" and case.name in ("inv", "solve", "cholesky"):
            halves = [x.bfloat16() for x in operands]
            assert case(*halves).dtype == case.in_torch(*halves).dtype == torch.float32
    assert_same(got, value_and_gradients(case, operands))


@pytest.mark.parametrize("n", [3, 17])
def test_opcheck(device, case, n):
    operands = case.operands(n, (2,), device=device, grad=True)
    arguments = case.arguments(*operands) if isinstance(case, reduction_table.Case) else operands
    torch.library.opcheck(getattr(torch.ops.gradops, case.name).default, arguments, case.options)


def test_compiles_once_for_all_batches(device, case):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(case, backend=counter, fullgraph=True, dynamic=True)
    counts = []  # a float among the arguments makes Dynamo start its first compilation again
    for n, batch in [(4, 7), (5, 40)]:
        operands = case.operands(n, (batch,), device=device)
        torch.testing.assert_close(value_and_gradients(compiled, operands), value_and_gradients(case, operands))
        counts.append(counter.frame_count)
    assert counts[1] == counts[0] > 0


def test_export(tmp_path, case):
    class Module(torch.nn.Module):
        def forward(self, operands):
            return case(*operands)

    shapes = [[{0: torch.export.Dim.AUTO}] * len(case.operands(1))]
    program = torch.export.export(Module(), (case.operands(4, (7,)),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), tmp_path / "case.pt2")
    operands = case.operands(4, (9,))
    assert_same(torch.export.load(tmp_path / "case.pt2").module()(operands), case(*operands))


def test_a_result_is_no_view(case):
    """A view would lose its hook to an in-place op, or refuse that op."""
    for n in [3, 17]:
        assert not case(*case.operands(n, (2,), grad=True))._is_view()


def test_each_gradient_alone(case):
    operands = case.operands(3, (2,))
    expected = value_and_gradients(case, operands)[1:]
    for k, x in enumerate(operands):
        (got,) = value_and_gradients(lambda x, k=k: case(*operands[:k], x, *operands[k + 1 :]), [x])[1:]
        torch.testing.assert_close(got, expected[k], rtol=1e-13, atol=1e-14)

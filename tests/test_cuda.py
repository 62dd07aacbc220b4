"""PyTorch's CUDA conventions. The other files cover the kernels' results, on a GPU and in the simulator."""

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import FLOAT_TYPES
from truth import hard_points

import gradops
from gradops import _C, _build_info
from gradops._extension import matrix_ops, pointwise_ops, reduction_ops


def test_every_op_has_a_cuda_kernel_exactly_if_built_with_cuda():
    registered = {
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CUDA")
        for op in pointwise_ops() + matrix_ops() + reduction_ops()
    }
    assert registered == {_build_info.CUDA}


@pytest.mark.skipif(_build_info.CUDA, reason="gradops was built with CUDA")
def test_without_cuda_the_error_says_how_to_rebuild():
    x = torch.Tensor._make_wrapper_subclass(_Inert, (3,), device="cuda")
    with (
        pytest.raises(NotImplementedError, match=r"gradops.tanh: .* built without CUDA.*GRADOPS_CUDA=1 pip install"),
        torch._C._DisableTorchDispatch(),
    ):
        gradops.tanh(x)


class _Inert(torch.Tensor):
    """Claims a device without needing one."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("Python dispatch should be off")


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_same_bits_as_the_cpu(target, op, dtype):
    """Dense with a tail, and strided, over several blocks of threads."""
    name = _C.instruction_set()
    if "avx2" not in _C.instruction_sets() or (target == "cpu" and name in ("avx2", "portable")):
        pytest.skip("compares another target that has a fused multiply-add with avx2")
    hard = torch.tensor(hard_points(op, dtype, 100, order=1, seed=2), dtype=dtype).T
    operands = [torch.cat([x, y]).view(37, 103) for x, y in zip(op.operands((3711,), dtype), hard, strict=True)]
    for view in [lambda x: x, lambda x: x.mT[1:]]:
        _C.use_instruction_set("avx2")
        expected = value_and_gradients(op, [view(x) for x in operands])
        _C.use_instruction_set(name)
        assert_same([y.cpu() for y in value_and_gradients(op, [view(x.to(target)) for x in operands])], expected)


def test_no_synchronisation(gpu, op):
    operands = op.operands(device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        value_and_gradients(op, operands)
        op(*operands[:1], *[torch.tensor(2.0)] * (len(operands) - 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_graph_capture(gpu, op):
    """Capture works only for launches on the current stream, which is not the default one here."""
    operands, graph = op.operands((1001,), device=gpu), torch.cuda.CUDAGraph()
    grad = torch.ones_like(operands[0])
    op.backward(grad, *operands), op(*operands)  # loads the kernels
    with torch.cuda.graph(graph):
        results = [op(*operands), *op.backward(grad, *operands)]
    for x, fresh in zip(operands, op.operands((1001,), device=gpu, seed=1), strict=True):
        x.copy_(fresh)
    graph.replay()
    assert_same(results, value_and_gradients(op, operands))


def test_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.rand(1000)
    assert_same(gradops.tanh(x.to("cuda:1")).cpu(), gradops.tanh(x.to("cuda:0")).cpu())
    assert torch.cuda.current_device() == 0

"""PyTorch's CUDA conventions. The other files cover the kernels' results, on a GPU and in the simulator."""

import re

import linalg_table
import pytest
import reduction_table
import torch
from helpers import assert_runs, assert_same, value_and_gradients
from op_table import FLOAT_TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from truth import hard_points

import gradops
from gradops import _C, _build_info
from gradops._integrations.kernel_ops import overload_of


def test_every_op_has_a_cuda_kernel_exactly_if_built_with_cuda():
    registered = {
        torch._C._dispatch_has_kernel_for_dispatch_key(overload_of(op).name(), "CUDA") for op in _C.kernel_ops()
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
        got = [y.cpu() for y in value_and_gradients(op, [view(x.to(target)) for x in operands])]
        if dtype.itemsize == 2 and "cuda" in (target, name[:4]):  # a GPU's estimates may round to the neighbour
            got = [torch.where(y.nextafter(x) == x, x, y) for y, x in zip(got, expected, strict=True)]
        assert_same(got, expected)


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


PRIMITIVE_CASES = pytest.mark.parametrize("case", linalg_table.CASES + reduction_table.ALL_CASES, ids=str)
CHECKS_INFO = ("inv", "inverse", "solve", "gesv", "cholesky", "potrf")


class _TagsSeen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tags = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "gradops":
            self.tags.update(function.tags)
        return function(*args, **(kwargs or {}))


@PRIMITIVE_CASES
@pytest.mark.parametrize("n", [3, 17])
def test_inductor_is_told_exactly_which_ops_wait(case, n):
    operands = case.operands(n, (2,))
    with _TagsSeen() as seen:
        value_and_gradients(case, operands)
    may_wait = case.name in CHECKS_INFO or (case.name, n) == ("det", 17) or getattr(case, "is_spectral", False)
    assert (torch.Tag.cudagraph_unsafe in seen.tags) == may_wait


@PRIMITIVE_CASES
def test_graph_capture_of_matrices_and_reductions(gpu, case):
    if case.name in CHECKS_INFO:
        pytest.skip("it waits for the GPU, to raise on failure")
    operands, graph = case.operands(9, (5,), device=gpu), torch.cuda.CUDAGraph()
    grad = torch.rand_like(case(*operands))
    step = lambda: [case(*operands), case.backward(grad, *operands)]  # noqa: E731
    step()  # loads the kernels
    with torch.cuda.graph(graph):
        results = step()
    for x, fresh in zip(operands, case.operands(9, (5,), device=gpu), strict=True):
        x.copy_(fresh)
    graph.replay()
    assert_same(results, step())


@pytest.mark.parametrize("case", [case for case in linalg_table.CASES if case.name != "matmul"], ids=str)
def test_tf32_is_not_used(gpu, case):
    operands = case.operands(64, (2,), torch.float32, gpu)
    expected = value_and_gradients(case, operands)
    torch.set_float32_matmul_precision("high")
    try:
        assert_same(value_and_gradients(case, operands), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_gradient_of_a_cpu_scalar_is_on_the_cpu(gpu):
    x = torch.ones(3, device=gpu)
    assert_same(gradops.mul_backward(x, x, torch.tensor(2.0)), (2 * x, torch.tensor(3.0)))


def test_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.rand(1000)
    assert_same(gradops.tanh(x.to("cuda:1")).cpu(), gradops.tanh(x.to("cuda:0")).cpu())
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs a CUDA torch, and no GPU")
def test_a_build_without_a_gpu_serves_every_gpu_of_torch(pytestconfig):
    script = (
        (pytestconfig.rootpath / "build_support" / "cuda_toolkit.py")
        .read_text()
        .split('ARCHITECTURE_FLAGS = """')[1]
        .split('"""')[0]
    )
    flags = assert_runs(f"import os, torch{script}", TORCH_CUDA_ARCH_LIST="")
    built = [int(number) for number in re.findall(r"code=sm_(\d+)", flags)]
    for gpu in map(int, re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags())):
        assert gpu < 70 or any(number // 10 == gpu // 10 and number <= gpu for number in built), (gpu, flags)
    assert f"code=compute_{max(built)}" in flags


def test_a_cpu_scalar_in_a_row_op_is_not_waited_for(gpu):
    x, number, label = torch.rand(5, device=gpu), torch.tensor(-2.0), torch.tensor(3)
    calls = [
        lambda number, label: gradops.norm_backward(number, x),
        lambda number, label: gradops.cosine_similarity(x[0], number),
        lambda number, label: gradops.cross_entropy(x, label),
        lambda number, label: gradops.cross_entropy_backward(number, x, label),
    ]
    expected = [call(number.to(gpu), label.to(gpu)) for call in calls]
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = [call(number, label) for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, expected)

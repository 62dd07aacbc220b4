"""Shapes that take the CUDA kernels down each of their paths, on a GPU and in the simulator."""

import linalg_table
import pytest
import reduction_table
import torch
import torch.nn.functional as F
from cuda_table import HAS_SIMULATOR, simulator
from helpers import assert_same, value_and_gradients
from op_table import BY_NAME

import gradops
from gradops import _build_info

TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)


@pytest.fixture(params=["cuda-simulator"] * HAS_SIMULATOR + ["cuda"] * (_build_info.CUDA and torch.cuda.is_available()))
def run(request):
    """Calls a function of tensors with the CUDA kernels, keeping their strides. Its results come back to the CPU."""

    def on_gpu(x):
        whole = x.new_empty(0).set_(x.untyped_storage()).cuda()
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def run(function, *tensors):
        if request.param == "cuda":
            return [y.cpu() for y in function(*map(on_gpu, tensors))]
        with simulator():
            return list(function(*tensors))

    return run


def step_of(function):
    return lambda grad, *operands: value_and_gradients(function, operands, grad)


def assert_near(got, expected, ulps):
    for y, truth in zip(got, expected, strict=True):
        slack = ulps * torch.finfo(y.dtype).eps
        torch.testing.assert_close(y.double(), truth, rtol=slack, atol=slack * truth.abs().mean().item())


VIEWS = {
    "a short last packet": lambda x, y: (x[:70003], y[:70003]),
    "past the reach of 32 bits": lambda x, y: (x.view(-1, 2**15)[:, :136], y.view(-1, 2**15)[:, 8:144]),
    "a short last layer": lambda x, y: (x[: 1001 * 96].view(1001, 96), y[:96].expand(1001, 96)),
    "steps along an inner dimension": lambda x, y: (
        x[: 2**17].view(4, 256, 128),
        y[:512].view(4, 1, 128).expand(4, 256, 128),
    ),
    "odd rows": lambda x, y: (x[: 501 * 67].view(501, 67), y[:501, None].expand(501, 67)),
    "17 dimensions": lambda x, y: (x[: 2**17].view([2] * 17), y[: 2**17].view([2] * 17).permute(*range(16, -1, -1))),
}


@TYPES
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_elementwise_layouts(run, view, dtype):
    x, y = view(*(torch.rand(2, 2**22) + 0.5).to(dtype))
    grad = torch.rand_like(x)
    got = run(step_of(gradops.mul), grad, x, y)
    assert_same(got, [x * y, grad * y, grad * x])
    assert_same(run(lambda x, y: [gradops.inplace.mul_(x, y)], x, y), got[:1])


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float16, torch.bool, torch.int32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [4096, 9001])
def test_mixed_types(run, other, count):
    x, y = torch.rand(count), torch.rand(count).mul(3).floor().to(other)
    assert_same(run(lambda x, y: [gradops.mul(x, y), gradops.mul(y[:1], x)], x, y), [x * y, y[:1] * x])


@TYPES
@pytest.mark.parametrize(
    ("shape", "summed"),
    [
        ((3000, 64), (64,)),
        ((3001, 3), (3,)),
        ((5, 4001), (4001,)),
        ((3, 20000), (3, 1)),
        ((900, 7), (900, 1)),
        ((70001,), ()),
        ((6, 10, 20, 12), (10, 1, 12)),
        ((6, 10, 21, 13), (6, 1, 21, 1)),
    ],
    ids=str,
)
def test_summed_gradients(run, shape, summed, dtype):
    tensors = [(torch.rand(size) + 0.5).to(dtype) for size in (shape, shape, summed)]
    got = run(step_of(BY_NAME["div"]), *tensors)
    assert_near(got, step_of(torch.div)(*(x.double() for x in tensors)), ulps=2)
    assert_same(run(step_of(BY_NAME["div"]), *tensors), got)  # in another order of threads


@TYPES
@pytest.mark.parametrize("name", reduction_table.NAMES)
@pytest.mark.parametrize(("count", "length"), [(300, 5), (70, 104), (19, 513), (18, 2504), (3, 9001), (2, 40000)])
def test_a_row_has_the_same_bits_however_it_is_shared(run, name, count, length, dtype):
    """Across the rows, its lanes are in other warps, or in several blocks. One element on, it is not aligned."""
    case = reduction_table.Case(name, {"dim": -1})
    operands = case.random((count, length), dtype)
    grad = torch.randn_like(case(*operands))
    if "cum" in name:  # their sums would cancel
        grad, operands = grad.abs(), [x.abs() if name == "cumprod" else x for x in operands]
    ulps = 16 + (dtype == torch.float64) * length**0.5  # there the reference has the error of its plain sums
    got = run(step_of(case), grad, *operands)
    assert_near(got, step_of(case.in_torch)(*(x.double() for x in [grad, *operands])), ulps)
    assert_same(run(step_of(case), grad, *(x.T.contiguous().T for x in operands)), got)
    assert_same(run(step_of(case), grad, *(F.pad(x, (1, 0))[:, 1:] for x in operands)), got)
    assert_same(run(step_of(case), grad[-1], *(x[-1] for x in operands)), [y[-1] for y in got])


@pytest.mark.parametrize("name", ["normalize", "logsumexp", "log_softmax", "logcumsumexp"])
def test_a_huge_row_takes_several_launches(run, name):
    """The second row needs the scaled sum of squares. Across the rows, a scan has three levels."""
    case = reduction_table.Case(name, {"dim": -1})
    x = torch.randn(2, 270_001) * torch.tensor([[1], [1e-30]])
    grad = torch.rand_like(case(x))
    got = run(step_of(case), grad, x)
    assert_near([y[:1] for y in got], step_of(case.in_torch)(grad[:1].double(), x[:1].double()), 16)
    assert_near([y[1:] for y in got], step_of(case)(grad[1:].double(), x[1:].double()), 16)
    assert_same(run(step_of(case), grad, x.T.contiguous().T), got)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "n", "columns"), [(37, 3, 2), (9, 4, 9), (5, 7, 20), (3, 16, 33), (2, 5, 5000)])
def test_solve_shares_its_columns(run, batch, n, columns, dtype):
    (a,) = linalg_table.Case("inv", "nn", torch.linalg.inv).operands(n, (batch,), dtype)
    a[-1] *= torch.logspace(0, 8, n, dtype=dtype)[:, None]  # only this one is scaled before it is factored
    b, grad = a @ torch.randn(batch, n, columns, dtype=dtype), torch.randn(batch, n, columns, dtype=dtype)
    got, expected = (
        run(step_of(gradops.linalg.solve), grad, a, b),
        step_of(torch.linalg.solve)(grad.double(), a.double(), b.double()),
    )
    assert_near([y[:-1] for y in got], [y[:-1] for y in expected], ulps=64)
    assert_near(got[:1], [gradops.linalg.solve(a.double(), b.double())], ulps=64)

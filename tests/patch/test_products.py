"""Matrix products under the patch. Only on some CPUs do they leave torch's BLAS."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, threads, value_and_gradients
from torch.utils.flop_counter import FlopCounterMode

import gradops
from gradops import _C

pytestmark = pytest.mark.usefixtures("_one_thread")


@pytest.fixture
def _one_thread():
    with threads(1):
        yield


def routed_calls(function, **options):
    with gradops.patch(**options) as patch:
        function()
    return patch.calls["mm"].routed


X = torch.rand(600, 600)  # large enough for oneDNN
PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "transposed": lambda x, w: x.T @ w,
    "strided": lambda x, w: x[:, 1::2] @ w[::2, 3:],
    "expanded": lambda x, w: x[:1].expand_as(x) @ w,
    "scaled": lambda x, w: torch.addmm(w[0], x, w, beta=0.5, alpha=2),
    "whole bias": lambda x, w: torch.addmm(x, x, w),
    "narrow": lambda x, w: x @ w[:, :3].contiguous(),
    "heads": lambda x, w: x.view(6, 600, 100).mT @ w.view(6, 100, 600).mT,
    "outer products": lambda x, w: x[:, :40, None].contiguous() @ w[:, None, :30].contiguous(),
    "batch": lambda x, w: F.linear(x.view(6, 100, 600), w),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_results_are_as_accurate_as_a_sum_in_float32(product):
    operands = list(torch.randn(2, 600, 600))
    grad = torch.randn_like(stock := product(*operands))
    got = gradops.patch()(value_and_gradients)(product, operands, grad)
    assert got[0].stride() == stock.stride()
    for ours, exact in zip(
        got, value_and_gradients(product, [x.double() for x in operands], grad.double()), strict=True
    ):
        assert (ours - exact).norm() < 5 * torch.finfo(torch.float32).eps * exact.norm()


def test_a_backward_pass_after_the_block_is_the_same_and_others_are_torchs():
    function, operands = PRODUCTS["linear"], [X, X.flip(0)]
    before = value_and_gradients(function, operands, X)
    within = gradops.patch()(value_and_gradients)(function, operands, X)
    assert_same(value_and_gradients(gradops.patch()(function), operands, X), within)
    assert_same(value_and_gradients(function, operands, X), before)


def test_what_stays_with_torch():
    assert routed_calls(lambda: X @ X, skip="mm") == routed_calls(lambda: X.bfloat16()[:20] @ X.bfloat16()) == 0
    assert routed_calls(lambda: X[:1] @ X) == routed_calls(lambda: X[:, :0] @ X[:0]) == 0
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert routed_calls(lambda: X @ X) == 0
    for switch, changed, usual in [
        (torch.use_deterministic_algorithms, True, False),
        (torch.set_float32_matmul_precision, "medium", "highest"),
    ]:
        switch(changed)
        try:
            assert routed_calls(lambda: X @ X) == 0
        finally:
            switch(usual)


def test_errors_modes_and_bad_entries_are_those_of_torch():
    x = X.clone()
    x[3, 4], x[5, 6] = torch.nan, torch.inf
    with gradops.patch():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            X @ X[1:]
        with FlopCounterMode(display=False) as counter:
            got = x @ X
    assert counter.get_total_flops() == 2 * 600**3
    torch.testing.assert_close(got, x @ X, equal_nan=True, rtol=1e-5, atol=0)


@pytest.fixture
def _on_any_cpu():
    _C.multiply_anywhere(True)
    yield
    _C.multiply_anywhere(False)


def draw_matrix(draw, shape, dtype):
    """Small whole numbers, whose products are exact in any order, between NaNs that a stray read would meet."""
    is_transposed, step = draw.random() < 0.4, draw.choice([1, 1, 1, 2])
    *batch, rows, columns = [*shape[:-2], shape[-1], shape[-2]] if is_transposed else shape
    whole = torch.full([*batch, rows, columns * step + draw.choice([0, 0, 3])], torch.nan, dtype=dtype)
    x = whole[..., : columns * step : step].random_(-4, 5)
    x = x[..., :1, :].expand_as(x) if draw.random() < 0.1 else x
    return x.mT if is_transposed else x


@pytest.mark.usefixtures("_on_any_cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_random_layouts_and_shapes_are_exact(target, dtype, count):
    draw, routed = random.Random(count), 0
    for _ in range(300):
        sizes = [round(2 ** draw.uniform(0, most)) for most in (6, 7.5, 11.5)]
        (m, k, n), batch = draw.sample(sizes, 3), draw.choice([[], [], [3]])
        a, b = draw_matrix(draw, [*batch, m, k], dtype), draw_matrix(draw, [*batch, k, n], dtype)
        addend = None if batch else draw.choice([None, [n], [1, n], [m, n], [m, 1], []])
        operands = [a, b] if addend is None else [torch.randint(9, addend, dtype=dtype), a, b]
        product = torch.bmm if batch else torch.mm if addend is None else torch.addmm
        out = {"out": torch.full([*batch, m, n], torch.nan, dtype=dtype)} if draw.random() < 0.3 else {}
        with threads(count), gradops.patch(only="mm") as patch:
            got = product(*operands, **out)
        assert got.is_contiguous() and torch.equal(got, product(*operands)), (m, k, n)
        routed += patch.calls["mm"].routed
    assert routed > 100


@pytest.mark.usefixtures("_on_any_cpu")
@pytest.mark.parametrize("sizes", [(3000, 20, 20), (20, 30000, 20), (20, 30000, 2), (20, 300, 3000)], ids=str)
def test_the_number_of_threads_changes_no_bit(sizes):
    a, b = torch.randn(sizes[1], sizes[0]).T, torch.randn(sizes[1:])
    results = [threads(count)(gradops.patch()(torch.mm))(a, b) for count in (1, 3)]
    assert_same(*results)
    exact = a.double() @ b.double()
    assert (results[0] - exact).norm() < 5 * torch.finfo(torch.float32).eps * exact.norm()


@pytest.mark.usefixtures("_on_any_cpu")
def test_an_out_that_does_not_fit_is_left_to_torch():
    a, b = X[:40, :40].clone(), X[40:80, :40].clone()
    for product in [
        lambda: torch.mm(a, b, out=torch.empty(0)),
        lambda: torch.mm(a, b, out=torch.empty(40, 40).T),
        lambda: torch.addmm(c := a.clone(), a, b, out=c),
    ]:
        assert_same(gradops.patch()(product)(), product())


@pytest.mark.usefixtures("_on_any_cpu")
def test_compiled_products_are_routed_also_in_a_backward_pass_after_the_block():
    operands = [X[:64, :300].clone(), X[:300, :64].clone()]
    compiled = torch.compile(torch.mm)
    expected = gradops.patch()(value_and_gradients)(torch.mm, operands, X[:64, :64].clone())
    assert_same(value_and_gradients(gradops.patch()(compiled), operands, X[:64, :64].clone()), expected)


@pytest.mark.parametrize("setting", [{"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}, {"ONEDNN_MAX_CPU_ISA": "AVX2"}], ids=str)
def test_onednn_is_not_taken_where_it_is_coarse_or_refuses(setting):
    script = "import torch, gradops; x = torch.rand(600, 600); y = gradops.patch()(torch.mm)(x, x); "
    assert_runs(script + "assert (y / (x.double() @ x.double()) - 1).abs().max() < 3e-6", **setting)

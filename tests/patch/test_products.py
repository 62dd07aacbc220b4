"""Large float32 products under the patch. Only on some CPUs do they leave torch's BLAS."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, threads, value_and_gradients
from torch.utils.flop_counter import FlopCounterMode

import gradops

pytestmark = pytest.mark.usefixtures("_one_thread")


@pytest.fixture
def _one_thread():
    with threads(1):
        yield


def routed_calls(function, **options):
    with gradops.patch(**options) as patch:
        function()
    return patch.calls["mm"].routed


X = torch.rand(600, 600)  # large enough to be routed however many shapes have come before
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
    assert routed_calls(lambda: X @ X, skip="mm") == routed_calls(lambda: X.double() @ X.double()) == 0
    assert routed_calls(lambda: X[:8] @ X) == routed_calls(lambda: X[:50, :50] @ X[:50, :50]) == 0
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


CHANGING_SHAPES = """
import json, torch, gradops
torch.set_num_threads(1)
x, w = torch.randn(900, 128), torch.randn(128, 128)
with gradops.patch() as probe:
    torch.ones(600, 600) @ torch.ones(600, 600)
with gradops.patch() as patch:
    passes = [[x[:rows] @ w for rows in range(200, 900, 7)] for _ in range(2)]
print(json.dumps([probe.calls["mm"].routed, patch.calls["mm"].routed, all(map(torch.equal, *passes))]))
"""


def test_a_size_that_changes_generates_little_code_and_each_shape_keeps_its_bits():
    is_faster, routed, are_equal = json.loads(assert_runs(CHANGING_SHAPES))
    assert (routed, are_equal) == (12 * is_faster, True)


@pytest.mark.parametrize("setting", [{"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}, {"ONEDNN_MAX_CPU_ISA": "AVX2"}], ids=str)
def test_onednn_is_not_taken_where_it_is_coarse_or_refuses(setting):
    script = "import torch, gradops; x = torch.rand(600, 600); y = gradops.patch()(torch.mm)(x, x); "
    assert_runs(script + "assert (y / (x.double() @ x.double()) - 1).abs().max() < 3e-6", **setting)

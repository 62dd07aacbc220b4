"""The launches and the memory traffic of the CUDA kernels, as the simulator counts them."""

import linalg_table
import pytest
import reduction_table
import torch
from cuda_table import CASES, HAS_SIMULATOR, SECTOR, TorchTraffic, simulator
from helpers import ran_on_gradops, value_and_gradients
from op_table import STOCK_OPS

import gradops
from gradops import _C

pytestmark = pytest.mark.skipif(not HAS_SIMULATOR, reason="gradops was built without the CUDA simulator")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_launches_and_sectors(case):
    launches, traffic, _, _ = case.count()
    assert len(launches) == case.launches
    assert 1 <= traffic <= case.traffic


@pytest.mark.parametrize(("batch", "n", "columns"), [(1, 16, 4096), (1, 3, 4096), (4, 8, 1000), (128, 16, 1)])
def test_few_matrices_fill_the_gpu(batch, n, columns):
    a, b = torch.randn(batch, n, n), torch.randn(batch, n, columns)
    with simulator():
        (launch,) = _C.count_simulated_launches(lambda: gradops.linalg.solve_ex(a, b))
    assert launch.blocks * launch.threads >= 2048


def cost_of(step):
    with simulator(), TorchTraffic() as traffic:
        launches = _C.count_simulated_launches(step)
    return traffic.launches + len(launches), traffic.bytes + SECTOR * sum(launch.sectors for launch in launches)


ROW_CASES = [reduction_table.Case(name, {"dim": -1}) for name in reduction_table.NAMES if "cum" not in name]
LEFT_TO_TORCH = {"neg", "add", "sub", "rad2deg", "deg2rad", "ldexp", "angle", "relu", "tril", "triu", "trace"}
ROUTED = [
    *((op, lambda op: op.operands((64, 64))) for op in STOCK_OPS),
    *((case, lambda case: case.random((64, 256))) for case in ROW_CASES),
    *(
        (case, lambda case: case.operands(8, (64,)))
        for case in linalg_table.CASES
        if case.batched and case.options.get("dim") != -2
    ),
]


@pytest.mark.parametrize(("case", "make_operands"), ROUTED, ids=[str(case) for case, _ in ROUTED])
def test_the_patch_moves_no_more_bytes_in_no_more_launches(case, make_operands):
    operands = [x.float().requires_grad_() for x in make_operands(case)]
    # These two are formulas of several calls, and their rescue is a further op.
    patch = gradops.patch(stabilize=case.name not in ("polar", "nearest_rotation"))
    with patch:
        value = case.in_torch(*operands)
    assert ran_on_gradops(value) != (case.name in LEFT_TO_TORCH)
    grad = torch.rand_like(value)
    for step in [
        lambda: value_and_gradients(case.in_torch, operands, grad),
        torch.no_grad()(lambda: case.in_torch(*operands)),
    ]:
        (stock_launches, stock_bytes), (launches, moved) = cost_of(step), cost_of(patch(step))
        assert launches <= stock_launches
        assert moved <= 1.02 * stock_bytes  # only ours are counted in whole sectors, even for one number a row


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.sigmoid().log(),
        lambda x: (1 + x.exp()).log(),
        lambda x: x * (1 + x.erf()),
        lambda x: (p := x.sigmoid()).log() * (1 - p).log(),
        lambda x: (1 - x.tanh() ** 2 + 1e-6).log(),
    ],
)
def test_an_elementwise_rescue_differentiates_only_the_stable_form(formula):
    """With both forms, our kernels alone would move over twice as much as torch's."""
    x, grad = torch.randn(2, 64, 64)

    def step():
        return value_and_gradients(formula, [x], grad)

    _, stock_bytes = cost_of(step)
    _C.override_gpu_classes(holds_for_all_devices=True)
    with simulator(), gradops.patch() as patch:  # under the mode that counts torch's ops, both forms would be
        launches = _C.count_simulated_launches(step)
    assert patch.rewrites and SECTOR * sum(launch.sectors for launch in launches) <= 1.5 * stock_bytes

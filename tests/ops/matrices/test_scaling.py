"""The LU family on badly scaled rows and columns, wide systems, and large determinants' higher derivatives."""

import math
from functools import partial

import pytest
import torch
from helpers import assert_same, assert_same_at_any_thread_count, value_and_gradients
from linalg_table import CASES

from gradops import linalg

BY_NAME = {case.name: case for case in CASES}
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_within(got, expected, dtype, ulps=256):
    error = (got.double() - expected).abs().max()
    assert error <= ulps * torch.finfo(dtype).eps * expected.abs().max()


@each_type
@pytest.mark.parametrize("n", [2, 3, 4, 7, 16, 17, 40])
@pytest.mark.parametrize("scaled", ["rows", "columns", "both", "some rows"])
def test_scaled_by_powers_of_two(target, n, dtype, scaled):
    """The truth is that of the plain matrix, scaled. Each entry is judged at its own scale."""
    reach = math.log2(torch.finfo(dtype).max) * {"both": 0.3, "some rows": 0.15}.get(scaled, 0.6)
    exponents = torch.linspace(-reach, reach, n, dtype=torch.float64, device=target).round()
    rows = (exponents[torch.randperm(n)] * (scaled != "columns")).exp2()[:, None]
    columns = (exponents[torch.randperm(n)] * (scaled in ("columns", "both"))).exp2()[:, None]
    plain, b = (x.double() for x in BY_NAME["solve"].operands(n, (5,), dtype, target))
    if scaled != "both":  # there, no method can tell a small entry from a small row
        plain[:, rows.argmax(), 0] *= 2.0**-12  # plain partial pivoting would take this entry
    assert_near = partial(assert_within, dtype=dtype, ulps=1024 if scaled == "both" else 256)
    a, outer = (rows * plain * columns.T).to(dtype), rows * columns.T

    assert_near(linalg.inv(a) * outer.T, plain.inverse())
    assert_same(linalg.inv_ex(a)[0], linalg.inv(a))
    assert_same(linalg.solve_ex(a, b.to(dtype))[0], linalg.solve(a, b.to(dtype)))
    for ours, stock in [(linalg.det, torch.det), (BY_NAME["slogdet"], BY_NAME["slogdet"].in_torch)]:
        (value, slope), expected = value_and_gradients(ours, [a]), value_and_gradients(stock, [plain])
        torch.testing.assert_close(value.double(), expected[0], rtol=0, atol=256 * n * torch.finfo(dtype).eps * 30)
        assert_near(slope * outer, expected[1])
    grad = torch.randn_like(b).to(dtype).double()
    got = value_and_gradients(linalg.solve, [a, (rows * b).to(dtype)], (grad * columns).to(dtype))
    expected = value_and_gradients(torch.linalg.solve, [plain, b], grad)
    for y, factor, want in zip(got, [columns, outer, rows], expected, strict=True):
        assert_near(y * factor, want)


def test_entries_at_the_ends_of_the_range(target):
    rows = torch.tensor([[1e23, 2e23], [1e-23, 1e-23]], device=target)
    assert [linalg.det(rows).item(), linalg.det(rows.T).item()] == pytest.approx([-1, -1], rel=1e-6)
    turn = torch.tensor([[1.0, 1], [-1, 1]], device=target)
    assert linalg.slogdet(2e38 * turn)[1].item() == pytest.approx(math.log(8e76), rel=1e-6)
    torch.testing.assert_close(linalg.solve(2.0**-140 * turn, 2.0**-140 * turn[0]), turn.new_tensor([0, 1]))
    diagonal = torch.tensor([1e36, 1e-36], device=target)
    torch.testing.assert_close(linalg.solve(diagonal.diag(), turn[0]), 1 / diagonal, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["inv", "solve", "det", "slogdet"])
@pytest.mark.parametrize("n", [3, 9])
def test_a_badly_scaled_neighbour_changes_no_bit(target, name, n):
    operands = BY_NAME[name].operands(n, (40,), torch.float32, target)
    before = value_and_gradients(BY_NAME[name], operands)
    operands[0][::2, 0] *= 2.0**70
    assert_same([y[1::2] for y in value_and_gradients(BY_NAME[name], operands)], [y[1::2] for y in before])


@each_type
@pytest.mark.parametrize(("batch", "n", "width"), [((), 3, 5003), ((), 16, 1100), ((2, 3), 5, 47), ((20,), 2, 130)])
@pytest.mark.parametrize("by_columns", [False, True])
def test_many_right_hand_sides(target, dtype, batch, n, width, by_columns):
    a, b = (
        BY_NAME["inv"].operands(n, batch, dtype, target)[0],
        torch.randn(*batch, n, width, dtype=dtype, device=target),
    )
    b = b.mT.contiguous().mT if by_columns else b
    got = value_and_gradients(linalg.solve, [a, b])
    assert_same(got[0], torch.cat([linalg.solve(a, part) for part in b.split(7, -1)], -1))
    for y, want in zip(got, value_and_gradients(torch.linalg.solve, [a.double(), b.double()]), strict=True):
        assert_within(y, want, dtype)
    assert_same_at_any_thread_count(lambda b: linalg.solve(a, b), [b])
    assert_same(linalg.gesv(b, a)[1], linalg.gesv(b[..., :1], a)[1])
    assert linalg.solve_ex(0 * a, b).info.eq(1).all()


@each_type
@pytest.mark.parametrize("least", [1, 1e-3, 1e-6, 1e-12, 0])
def test_second_derivative_of_a_large_determinant(dtype, least):
    """At a diagonal matrix it has a closed form, and a rotation keeps that."""
    n = 20
    values, direction = torch.rand(n, dtype=torch.float64) + 0.5, torch.randn(2, n, n, dtype=torch.float64)
    values[3] = least
    own = torch.eye(n, dtype=torch.bool)
    others = torch.where(own[:, None] | own[None], 1, values).prod(-1) * ~own  # of all but the i-th and the j-th
    expected = (others * direction.diagonal(0, -2, -1)[:, None]).sum(-1).diag_embed() - others * direction.mT
    turn = torch.linalg.matrix_exp((skew := torch.randn(n, n, dtype=torch.float64)) - skew.T)
    a, direction, expected = (turn @ x @ turn.T for x in (values.diag().expand(2, n, n), direction, expected))
    slope = torch.func.grad(lambda a: linalg.det(a).sum())
    got = torch.func.jvp(slope, (a.to(dtype),), (direction.to(dtype),))[1]
    assert_within(got, expected, dtype, 2**14 if dtype == torch.float64 else 64)


def test_that_derivative_takes_memory_of_the_matrix_only():
    a = (torch.eye(100) + torch.randn(100, 100) / 100).requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(linalg.det(a), a, create_graph=True)[0].square().sum().backward()
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert a.nbytes <= max(sizes) <= 2 * a.nbytes

"""The factorisations and the functions of matrices on hard input: repeated values, any rank and any scale."""

import itertools
from math import inf, nan

import mpmath as mp
import pytest
import torch
from helpers import assert_same, value_and_gradients
from linalg_table import symmetric
from spectral_truth import derivatives, exact_polar, of_eigenvalues, orthogonal, true_derivatives, with_eigenvalues
from torch import func
from torch.autograd import gradcheck, gradgradcheck

from gradops import linalg

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
FUNCTIONS = {
    "sqrt": (linalg.sym_sqrtm, mp.sqrt),
    "log": (linalg.sym_logm, mp.log),
    "exp": (linalg.sym_expm, mp.exp),
    **{f"power {p}": (lambda a, p=p: linalg.sym_powm(a, p), lambda x, p=p: x**p) for p in (-0.5, 1e-3, 3, 20.5)},
}


def hard_matrices(m, n):
    """One of each kind, none of them over 1 by much."""
    k, noise = min(m, n), torch.randn(m, n, dtype=torch.float64)
    left, right = orthogonal(m, k), orthogonal(n, k)
    steps = torch.arange(k, dtype=torch.float64)
    spectra = [steps * 0 + 1, 1 + steps * 1e-7, 10**-steps, steps % 2, (steps == 0).double()]
    plain = [noise * 0, noise * 0 + 1, torch.eye(m, n).flip(0), noise.round(), noise.triu(1), noise * (noise > 1)]
    graded = [noise * 1e-4 ** torch.arange(n, dtype=torch.float64), noise * 1e-4 ** torch.arange(m).double()[:, None]]
    return torch.stack([noise, *plain, *graded, *(left * values @ right.mT for values in spectra)])


def scales_of(dtype):
    return [1, torch.finfo(dtype).max / 512, torch.finfo(dtype).tiny * 2**30]


def assert_small(error, scale, dtype, epsilons):
    assert (error.flatten(1).abs().amax(1) <= epsilons * torch.finfo(dtype).eps * scale).all()


def assert_orthonormal(columns, dtype, epsilons):
    assert_small(columns.mT @ columns - torch.eye(columns.size(-1), device=columns.device), 1, dtype, epsilons)


@each_type
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 16, 17])
def test_eigh_at_any_rank_and_scale(target, dtype, n):
    hard = hard_matrices(n, n)
    for scale in scales_of(dtype)[: 1 if n in (8, 16) else 3]:
        a = (torch.cat([symmetric(hard), hard @ hard.mT / n]) * scale).to(target, dtype)
        values, vectors = linalg.eigh(a)
        alone = linalg.eigvalsh(a)
        if n <= 16:
            assert_same(alone, values)
        a, values, vectors = a.cpu().double() / scale, values.cpu().double() / scale, vectors.cpu().double()
        size = values.abs().amax(1)
        assert (values.diff() >= 0).all()
        assert_orthonormal(vectors, dtype, 8 + 2 * n)
        assert_small(a @ vectors - vectors * values[:, None], size, dtype, 8 + n)
        for found in (values, alone.cpu().double() / scale):
            assert_small(found - torch.linalg.eigvalsh(a), size, dtype, 8 + 2 * n)


@each_type
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (4, 4), (3, 1), (2, 4), (9, 5), (16, 16), (3, 20)], ids=str)
def test_svd_and_polar_at_any_rank_and_scale(target, dtype, shape):
    k, budget = min(shape), 8 + 2 * max(shape)
    for scale in scales_of(dtype)[: 3 if k < 8 else 1]:
        given = (hard_matrices(*shape) * scale).to(target, dtype)
        u, values, vh = linalg.svd(given)
        if max(shape) <= 16:
            assert_same(list(linalg.svd(given, full_matrices=False)), [u[..., :k], linalg.svdvals(given), vh[:, :k]])
        a, u, values, vh = (x.cpu().double() for x in (given, u, values, vh))  # LAPACK is the better judge
        a, values = a / scale, values / scale
        assert (values.diff() <= 0).all()
        assert_orthonormal(u, dtype, budget), assert_orthonormal(vh, dtype, budget)
        assert_small(u[..., :k] * values[:, None] @ vh[:, :k] - a, values[:, 0], dtype, budget)
        assert_small(values - torch.linalg.svdvals(a), values[:, 0], dtype, budget)
        if shape[0] >= shape[1]:
            turn, stretch = (x.cpu().double() for x in linalg.polar(given))
            assert_same(stretch, stretch.mT)
            assert_orthonormal(turn, dtype, 2 * budget)
            assert_small(turn @ (stretch / scale) - a, values[:, 0], dtype, 2 * budget)
        if shape[0] == shape[1]:
            rotation = linalg.nearest_rotation(given).cpu().double()
            best = values.sum(1) - 2 * values[:, -1] * (torch.linalg.det(u @ vh) < 0)
            assert_small(torch.linalg.det(rotation)[:, None] - 1, 1, dtype, k * budget)
            assert_small(((rotation * a).sum((1, 2)) - best)[:, None], values[:, 0], dtype, k * budget)


@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_a_hard_neighbour_changes_no_bit(target, n):
    a = torch.cat([hard_matrices(n, n), torch.full((1, n, n), inf)]).float().to(target)
    for function in (linalg.eigh, linalg.svd, linalg.polar):
        together = function(a)
        assert all(y[-1].isnan().all() for y in together)
        for k in range(len(a) - 1):
            assert_same([y.view(torch.int32) for y in function(a[k])], [y[k].view(torch.int32) for y in together])


def test_small_values_of_a_graded_matrix_keep_their_digits(target):
    scales = 1e-3 ** torch.arange(5.0)
    a = symmetric(with_eigenvalues([1, 2, 2, 3, 4]).float() * scales.sqrt() * scales.sqrt()[:, None])
    with mp.workdps(60):
        truth = torch.tensor([float(x) for x in mp.eigsy(mp.matrix(a.tolist()))[0]])
    torch.testing.assert_close(linalg.eigvalsh(a.to(target)).cpu(), truth, rtol=2e-6, atol=0)


def assert_derivatives(function, exact, a, direction, epsilons):
    """One budget for each order, in epsilons of the largest entry."""
    truths = list(true_derivatives(exact, a, direction, len(epsilons) - 1))
    for mode in (func.jacrev, func.jacfwd):
        found = derivatives(function, a, direction, len(epsilons) - 1, mode)
        for order, (got, truth, budget) in enumerate(zip(found, truths, epsilons, strict=True)):
            error = (got.cpu() - truth).abs().max() / truth.abs().max()
            assert error <= budget * torch.finfo(a.dtype).eps, (mode, order)
    grad = torch.randn_like(truths[0])
    slope = value_and_gradients(function, [a], grad.to(a))[1].double().cpu()  # the fused kernel
    error = (slope * direction.cpu()).sum() - (grad * truths[1]).sum()
    assert error.abs() <= epsilons[1] * torch.finfo(a.dtype).eps * grad.norm() * truths[1].norm()


@each_type
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("gap", [0, 1e-9, 1e-4, 0.2, 0.7])
def test_functions_where_eigenvalues_meet(device, name, dtype, gap):
    function, exact = FUNCTIONS[name]
    a = with_eigenvalues([1, 1 + gap, 1 + 2 * gap, 2.5], dtype).to(device)
    direction = symmetric(torch.randn(4, 4)).to(a)
    condition = 6 if name == "power 20.5" else 1
    assert_derivatives(function, of_eigenvalues(exact), a, direction, [condition * x for x in (16, 32, 128, 512)])


@each_type
@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "power -0.5", "power 0.001"])
def test_functions_on_a_wide_spectrum(target, name, dtype):
    """A diagonal matrix has exact eigenvalues, so the divided differences alone decide."""
    function, exact = FUNCTIONS[name]
    values = [-60, -59.5, 0, 1e-9, 30] if name == "exp" else [1e-9, 1e-9, 1.3e-9, 1, 1e6]
    a = torch.tensor(values, dtype=dtype, device=target).diag()
    direction = symmetric(torch.randn(5, 5)).to(a)
    assert_derivatives(function, of_eigenvalues(exact), a, direction, [4, 8, 64])


@each_type
def test_an_ill_conditioned_root_loses_no_more_than_its_condition(dtype):
    a, direction = with_eigenvalues([1e-4, 1e-4, 0.1, 1], dtype), symmetric(torch.randn(4, 4)).to(dtype)
    assert_derivatives(linalg.sym_sqrtm, of_eigenvalues(mp.sqrt), a, direction, [100, 1e4, 3e4])


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_a_slope_that_is_in_range_where_the_power_is_not(target, scale):
    a = torch.tensor([[2.0, 1], [1, 3]], device=target)
    slope = value_and_gradients(lambda a: linalg.sym_powm(a, 2)[0, 1], [a * scale])[1]
    torch.testing.assert_close(slope / scale, a.new_tensor([[1, 2.5], [2.5, 1]]))


@pytest.mark.parametrize("p", [0, 1, 2, 3, -1, -2])
@pytest.mark.parametrize("n", [4, 17])
def test_whole_powers_of_an_indefinite_matrix(device, p, n):
    values = (
        ([-2, -2, 2, 1] if p < 0 else [-2, -3e-17, 7e-17, 2]) + [1, 0 if p >= 0 else 1] * (n // 2 - 2) + [1] * (n % 2)
    )
    direction = symmetric(torch.randn(n, n, dtype=torch.float64)).to(device)
    for a in (with_eigenvalues(values).to(device), torch.tensor(values).to(direction).diag()):
        ours, theirs = (
            list(derivatives(lambda x, f=f: f(x, p) + x, a, direction, 3 if n == 4 else 2, func.jacfwd))
            for f in (linalg.sym_powm, torch.linalg.matrix_power)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


@each_type
@pytest.mark.parametrize("rows", [3, 5])
@pytest.mark.parametrize("values", [[1, 1, 1], [2, 1 + 1e-6, 1], [3, 1, 0.5]], ids=str)
def test_polar_where_singular_values_meet(device, dtype, rows, values):
    a = (orthogonal(rows, 3) * torch.tensor(values) @ orthogonal(3, 3)).to(device, dtype)
    direction = torch.randn_like(a)
    assert_derivatives(lambda x: linalg.polar(x).U, exact_polar, a, direction, [16, 32, 128, 512])
    assert_derivatives(lambda x: linalg.polar(x).P, lambda x: exact_polar(x).T * x, a, direction, [16, 32, 128])


@each_type
@pytest.mark.parametrize("values", [[1, 1, 1], [1, 1, 0], [2, 2, -1]], ids=str)
def test_nearest_rotation_at_rank_two_and_at_reflections(target, dtype, values):
    left, right = (turn * turn.det() for turn in orthogonal(2, 3, 3))
    for a in (left * torch.tensor(values) @ right, torch.tensor(values).diag()):
        a = a.to(target, dtype)
        assert_derivatives(
            linalg.nearest_rotation, lambda x: exact_polar(x, True), a, torch.randn_like(a), [16, 64, 256]
        )


@pytest.mark.parametrize("n", [4, 17])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_edge_of_the_domain(target, n, dtype):
    thin = torch.randn(20, n, 2, dtype=torch.float64, device=target)
    singular = (thin @ thin.mT).to(dtype)
    for root in (linalg.sym_sqrtm(singular).double(), linalg.sym_powm(singular, 0.5).double()):
        assert_small(root @ root - singular, singular.flatten(1).amax(1), dtype, 8 * n)
    indefinite, zero = with_eigenvalues([-0.1] + [1] * (n - 1), dtype).to(target), singular[0] * 0
    for function in (linalg.sym_sqrtm, linalg.sym_logm, lambda a: linalg.sym_powm(a, 0.5)):
        assert all(y.isnan().all() for y in value_and_gradients(function, [indefinite]))
        assert not value_and_gradients(function, [indefinite], zero)[1].any()
    assert linalg.sym_logm(zero).isnan().all()
    assert linalg.sym_powm(zero, -1).isnan().all()
    assert not value_and_gradients(linalg.sym_sqrtm, [zero])[1].isfinite().all()  # the slope of a root at 0


@pytest.mark.parametrize("n", [3, 17])
def test_only_one_triangle_is_read(target, n):
    a = with_eigenvalues(range(1, n + 1)).to(target)
    spoiled = a + torch.full_like(a, nan).triu(1)
    for function in (linalg.eigvalsh, linalg.sym_logm):
        assert_same(value_and_gradients(function, [spoiled]), value_and_gradients(function, [a]))
    assert_same(list(linalg.eigh(spoiled.mT, UPLO="U")), list(linalg.eigh(a)))


@pytest.mark.parametrize("n", [3, 6, 17])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_equal_values_matter_only_if_their_vectors_have_a_gradient(target, name, n, create_graph):
    a = torch.tensor([5.0] + [2] * (n - 1), device=target).diag().requires_grad_()
    vectors = linalg.eigh(a).eigenvectors.flip(1) if name == "eigh" else linalg.svd(a).Vh.mT
    gradient = lambda y: torch.autograd.grad(y, a, retain_graph=True, create_graph=create_graph)[0]  # noqa: E731
    expected = torch.zeros_like(a)
    expected[0, 1], expected[1, 0] = (1 / 6, 1 / 6) if name == "eigh" else (5 / 21, 2 / 21)
    torch.testing.assert_close(gradient(vectors[0, 0] * vectors[1, 0]), expected)
    assert not gradient(vectors[:, 1].square().sum()).isfinite().all()  # also where 0 is divided by 0


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 5), (17, 3), (1, 3)], ids=str)
@pytest.mark.parametrize("full_matrices", [False, True])
def test_the_vectors_in_every_mode(device, shape, full_matrices):
    k = min(shape)

    def invariants(a):
        u, values, vh = linalg.svd(a, full_matrices)
        rests = [x[:, k:] @ x[:, k:].mT for x in (u, vh.mT) if x.size(1) > k]  # only their span is determined
        eigen = linalg.eigh(symmetric(a[:k, :k]))
        return values, u[:, :k].square(), vh[:k].square(), u[:, :k] @ vh[:k], *rests, eigen.eigenvectors.square()

    a = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(invariants, [a], check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(invariants, [a], check_fwd_over_rev=True, **options)


@pytest.mark.parametrize(
    ("name", "shape"), [("eigh", (5, 5)), ("svd", (4, 4)), ("svd", (6, 3)), ("svd", (2, 7)), ("polar", (6, 3))], ids=str
)
def test_the_fused_backward_of_all_outputs(target, name, shape):
    a = torch.randn(9, *shape, dtype=torch.float64, device=target, requires_grad=True)
    arguments = (a, False) if name == "svd" else (a,)
    outputs, backward = getattr(linalg, name)(*arguments), getattr(linalg, f"{name}_backward")
    for wanted in list(itertools.product([False, True], repeat=len(outputs)))[1:]:
        grads = [torch.randn_like(y) if wants else None for y, wants in zip(outputs, wanted, strict=True)]
        ys, given = zip(*((y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None), strict=True)
        by_formula, fused = (torch.autograd.grad(ys, a, given, True, graph)[0] for graph in (True, False))
        torch.testing.assert_close([fused, backward(grads, *arguments)], [by_formula] * 2)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 3), (20, 0)], ids=str)
def test_svd_of_empty_matrices(target, shape):
    a = torch.ones(shape, device=target)
    for full_matrices in (False, True):
        ours, theirs = linalg.svd(a, full_matrices), torch.linalg.svd(a, full_matrices)
        assert_same(list(ours), list(theirs))


M = torch.eye(3)


def eighth_derivative():
    x = torch.ones((), requires_grad=True)
    y = linalg.sym_expm(x.view(1, 1)).sum()
    for _ in range(8):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
        torch.testing.assert_close(y, x.exp())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[
            (lambda name=name: getattr(linalg, name)(M[:2]), rf"{name}: a must be a square matrix.* \[2, 3\]")
            for name in ["eigh", "eigvalsh", "sym_sqrtm", "sym_logm", "nearest_rotation"]
        ],
        (lambda: linalg.polar(M[:2]), "polar: a must be a square or tall matrix"),
        (lambda: linalg.svd(M[0]), "svd: a must be a matrix"),
        (lambda: linalg.eigh(M, "both"), "eigh: UPLO must be 'L' or 'U'"),
        (lambda: linalg.sym_powm(M, nan), "sym_powm: p must be finite"),
        (lambda: linalg.matmul(M, M[:2]), r"matmul: b must be a matrix of the shape \[3, 3\]"),
        (lambda: linalg.matmul(M[0, 0], M), "matmul: a must be a vector, a matrix"),
        (lambda: linalg.eigh_backward((None, None), M), "eigh_backward: at least one gradient"),
        (lambda: linalg.eigh_backward((None, M[0]), M), "eigh_backward: grad must have the output's shape"),
        (eighth_derivative, "sym_function: has derivatives up to the order 7"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=f"gradops.linalg.{message}"):
        call()

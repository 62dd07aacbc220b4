"""Values, gradients, robustness and errors of gradops.linalg."""

import itertools
from math import inf, nan

import mpmath as mp
import pytest
import torch
from helpers import assert_same, assert_same_at_any_thread_count, samples_of, value_and_gradients
from linalg_table import CASES, SIZES, first
from truth import computed

from gradops import _C, linalg

TYPES = [torch.float32, torch.float64]
each_case = pytest.mark.parametrize("case", CASES, ids=str)
each_size = pytest.mark.parametrize("n", SIZES)
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
REFUSE_COMPLEX = ("gesv", "potrf", "sym_", "polar", "nearest_rotation")
BY_NAME = {case.name: case for case in CASES}


def largest(x):
    return x.abs().max().item() if x.numel() else 0


def assert_near(got, expected, dtype, ulps, inherited=None):
    """`inherited` has results whose errors come on top."""
    for k, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert ours.dtype == dtype
        allowed = ulps * torch.finfo(dtype).eps * max(largest(theirs), 1)
        allowed += largest(inherited[k] - theirs) if inherited else 0
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=allowed)


@each_case
@each_type
def test_against_torch(target, case, dtype):
    for n, batch in itertools.product([0, *range(1, 18), 65], [(), (0,), (3, 13)]):
        if n > 4 and batch == (3, 13) and _C.instruction_set() == "cuda-simulator":
            batch = (1, 5)  # a warp holds at most four of these, and each of its barriers is slow
        operands = case.operands(n, batch, dtype, target)
        grad = torch.randn_like(case(*operands))
        expected = value_and_gradients(case.in_torch, [x.double() for x in operands], grad.double())
        # Above 16 x 16 the factors are torch's, and cuSOLVER's are less accurate than LAPACK's.
        stock = value_and_gradients(case.in_torch, operands, grad) if target == "cuda" and n > 16 else []
        assert_near(value_and_gradients(case, operands, grad), expected, dtype, 16 + 4 * n, stock)
        direct = case.backward(grad, *operands)
        assert_near(direct if isinstance(direct, tuple) else [direct], expected[1:], dtype, 16 + 4 * n, stock[1:])


@each_case
@pytest.mark.parametrize("n", SIZES[:-1])
def test_same_bits_in_any_layout_and_position(target, case, n):
    operands = case.operands(n, (6, 17), torch.float32, target)
    grad = torch.randn_like(case(*operands))
    before, expected = [x.clone() for x in operands], value_and_gradients(case, operands, grad)
    by_columns = lambda x: x.mT.contiguous().mT if x.dim() > 1 else x  # noqa: E731
    views = [by_columns, lambda x: torch.stack([x, x], -1)[..., 0]]
    if case.batched:
        views += [lambda x: x[2, 5], lambda x: x[:, 1::2], lambda x: x[:1].expand_as(x), lambda x: x.transpose(0, 1)]
    for view in views:
        assert_same(value_and_gradients(case, [view(x) for x in operands], view(grad)), [view(y) for y in expected])
    assert_same(operands, before)


@each_case
def test_same_bits_at_any_thread_count(case):
    operands = case.operands(3, (9001,), torch.float32)
    assert_same_at_any_thread_count(case, operands)


@each_size
def test_broadcasting_and_many_columns(target, n):
    for a_batch, b_shape in [((2, 1), (3, n, 2)), ((), (5, n, 37)), ((4,), (n,)), ((2, 4), (n, 1)), ((), (n, 0))]:
        a = BY_NAME["inv"].operands(n, a_batch, device=target)[0]
        operands = [a, torch.randn(b_shape).to(a)]
        assert_near(
            value_and_gradients(linalg.solve, operands), value_and_gradients(torch.linalg.solve, operands), a.dtype, 200
        )
        assert linalg.solve_ex(*operands).info.shape == a_batch
        torch.testing.assert_close(linalg.gesv(operands[1], a)[1], torch.linalg.lu_factor(a).LU)
    x, y = torch.randn(4, 1, 3).to(a), torch.randn(3).to(a)
    assert_near(
        value_and_gradients(linalg.cross, [x, y]),
        value_and_gradients(lambda x, y: x.cross(y.expand_as(x), -1), [x, y]),
        a.dtype,
        8,
    )


@each_case
def test_other_types(device, case):
    for dtype in [torch.float16, torch.bfloat16]:
        operands = case.operands(3, (2,), dtype, device)
        in_float32 = value_and_gradients(case, [x.float() for x in operands])
        assert_same(value_and_gradients(case, operands), [y.to(dtype) for y in in_float32])
    whole = [(8 * x).round().long() for x in case.operands(3, (2,), device=device)]
    if case.name == "matmul" and device == "cuda":
        with pytest.raises(NotImplementedError, match="Long"):  # as in torch
            case(*whole)
    else:
        assert_same(case(*whole), case.in_torch(*whole) if case.name == "matmul" else case(*(x.float() for x in whole)))
    operands = [x.to(torch.complex128) for x in case.operands(3, device=device)]
    if case.name.startswith(REFUSE_COMPLEX):
        with pytest.raises(TypeError, match=f"gradops.linalg.{case.name}: \\w+ has the type Complex"):
            case(*operands)
    else:
        torch.testing.assert_close(case(*operands), case.in_torch(*operands))


@each_size
@each_type
@pytest.mark.parametrize("scale", [1, 2.0**60, 2.0**-60])
def test_ill_conditioned_at_any_scale(target, n, dtype, scale):
    """A residual of a few ulps, and so an error within the condition number's bound of mpmath's solution."""
    eps, turns = torch.finfo(dtype).eps, torch.linalg.qr(torch.randn(2, n, n, dtype=torch.float64)).Q
    condition = eps**-0.7 if n > 1 else 1
    stretch = condition ** -torch.linspace(0, 1, n, dtype=torch.float64)
    a, b = (turns[0] * stretch @ turns[1] * scale).to(dtype), torch.randn(n).to(dtype)
    x = linalg.solve(a.to(target), b.to(target)).cpu().double()
    with mp.workdps(60):
        exact_a = mp.matrix(a.tolist())
        assert mp.norm(exact_a * mp.matrix(x.tolist()) - mp.matrix(b.tolist())) <= 4 * n * eps * scale * x.norm().item()
        inverse, log_det = (
            torch.tensor([[float(y) for y in row] for row in (exact_a**-1).tolist()], dtype=torch.float64),
            float(mp.log(abs(mp.det(exact_a)))),
        )
    assert (linalg.inv(a.to(target)).cpu() - inverse).norm() <= 4 * condition * eps * inverse.norm()
    assert linalg.slogdet(a.to(target)).logabsdet.item() == pytest.approx(log_det, abs=4 * condition * eps, rel=2 * eps)
    spd = (turns[0] * stretch @ turns[0].T * scale).to(dtype)
    lower = linalg.cholesky(spd.to(target)).cpu().double()
    assert ((lower @ lower.T - spd).tril() / scale).abs().max() <= 4 * n * eps


@pytest.mark.parametrize("name", ["inv", "solve", "cholesky"])
@each_size
def test_gradients_scale_exactly(target, name, n):
    case, powers = BY_NAME[name], {"inv": [-1, -2], "solve": [-1, -2, -1], "cholesky": [0.5, -0.5]}[name]
    a, *rest = case.operands(n, (), torch.float32, target)
    grad = torch.randn_like(case(a, *rest)) / 64
    expected = value_and_gradients(case, [a, *rest], grad)
    for scale in [2.0**60, 2.0**-60]:
        got = value_and_gradients(case, [a * scale, *rest], grad)
        torch.testing.assert_close(
            [y.double() / scale**p for y, p in zip(got, powers, strict=True)],
            [y.double() for y in expected],
            rtol=1e-5,
            atol=1e-6,
        )


def test_det_does_not_overflow_on_the_way(target):
    assert linalg.det(torch.tensor([2.0**100] * 2 + [2.0**-100] * 2, device=target).diag()).item() == 1


@pytest.mark.parametrize("n", [2, 3, 5, 17])
@pytest.mark.parametrize("lost", [1, 2])
def test_det_at_singular_matrices(target, n, lost):
    """The first two derivatives along a line, against the polynomial's own coefficients."""
    a, direction = torch.randint(-2, 3, (2, n, n)).double()
    a[:lost] = 0
    a = a[torch.randperm(n)]
    with mp.workdps(80):
        step = mp.mpf(2) ** -60
        below, above = (mp.det(mp.matrix(a.tolist()) + t * mp.matrix(direction.tolist())) for t in (-step, step))
        exact = [0, float((above - below) / (2 * step)), float((above + below) / step**2)]
    along = lambda t: linalg.det(a.to(target) + t * direction.to(target))  # noqa: E731
    zero = [torch.zeros((), dtype=torch.float64, device=target)]
    got = [y.item() for y in computed(along, zero, 1) + computed(along, zero, 2)]
    assert got == pytest.approx(exact, abs=1e-11 * max(1, *map(abs, exact)))
    assert tuple(y.item() for y in linalg.slogdet(a.to(target))) == (0, -inf)


@pytest.mark.parametrize("name", ["inv", "solve", "gesv", "cholesky", "potrf"])
@each_size
def test_failure_names_the_batch_index(target, name, n):
    case = BY_NAME[name]
    operands = case.operands(n, (3, 20), device=target)
    a = operands[name == "gesv"]
    a[2, 17, -1], a[2, 17, :, -1] = 0, 0
    with pytest.raises(
        torch.linalg.LinAlgError, match=rf"gradops.linalg.{name}: the matrix at the batch index \[2, 17\] is .* {n}$"
    ):
        case(*operands)
    if f"{name}_ex" in BY_NAME:
        expected = torch.zeros(3, 20, dtype=torch.int32, device=target)
        expected[2, 17] = n
        assert_same(getattr(linalg, f"{name}_ex")(*operands).info, expected)


@each_case
@pytest.mark.parametrize("n", [3, 6, 17])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_nan_stays_in_its_matrix_and_a_mask_removes_it(target, case, n, create_graph):
    if not case.batched:
        pytest.skip("it has no batch")
    clean = case.operands(n, (5,), device=target)
    expected, operands = value_and_gradients(case, clean), [x.clone() for x in clean]
    for x in operands:
        x[1] = nan
        x.requires_grad_()
    value, others = case(*operands), [0, 2, 3, 4]
    assert value[1].isnan().any()
    gradients = torch.autograd.grad(value[others].sum(), operands, create_graph=create_graph)
    torch.testing.assert_close([y[others] for y in [value, *gradients]], [y[others] for y in expected])
    assert not any(gradient[1].any() for gradient in gradients)


def test_only_the_named_triangle_is_read(target):
    a = BY_NAME["potrf"].operands(4, device=target)[0]
    spoiled = a + torch.full_like(a, nan).tril(-1)
    assert_same(value_and_gradients(linalg.potrf, [spoiled]), value_and_gradients(linalg.potrf, [a]))
    assert not value_and_gradients(linalg.potrf, [a])[1].tril(-1).any()
    assert_same([linalg.cholesky(spoiled.mT), linalg.triu(spoiled)], [linalg.cholesky(a), a.triu()])


def test_cross_of_nearly_parallel_vectors(target):
    x = torch.tensor([1 + 2**-23, 1 - 2**-23, 1], device=target)
    y = torch.tensor([1, 1 - 2**-22, 1 - 2**-23], device=target)
    assert_same(linalg.cross(x, y), torch.linalg.cross(x.double(), y.double()).float())


M = torch.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[
            (lambda name=name: getattr(linalg, name)(M[:2]), rf"{name}: a must be a square matrix.* \[2, 3\]")
            for name in ["inv", "cholesky", "potrf", "det", "slogdet"]
        ],
        (lambda: linalg.inv(M[0]), "inv: a must be a square matrix"),
        (lambda: linalg.inv(M * 0), "inv: the matrix is singular"),
        (lambda: linalg.inv(torch.tensor([[3.0, 7], [3, 7]])), "inv: the matrix is singular"),
        (lambda: linalg.inv(None), "inv: a must be a tensor"),
        (lambda: linalg.inv(M.to_sparse()), "inv: a has the layout Sparse"),
        (lambda: linalg.solve(M, M[:2]), "solve: b must be a vector or matrix with as many rows as a"),
        (lambda: linalg.solve(M, M[0, 0]), "solve: b must be"),
        (lambda: linalg.solve(M, M.to("meta")), "solve: b is on the device meta"),
        (lambda: linalg.solve(M.expand(2, 3, 3), M.expand(4, 3, 3)), "solve: b has the shape .* does not broadcast"),
        (lambda: linalg.cross(M[:, :2], M[:, :2]), "cross: x must be of size 3"),
        (lambda: linalg.cross(M, M, 2), "cross: dim is 2"),
        (lambda: linalg.cross(M, M[:2]), "cross: y has the shape .* does not broadcast"),
        (lambda: linalg.trace(M[0]), "trace: x must be a matrix"),
        (lambda: linalg.tril(M[0]), "tril: x must be a matrix"),
        (lambda: linalg.diag(M[None]), "diag: x must be a vector or a matrix"),
        (lambda: linalg.inv_backward(M[0], M), "inv_backward: grad must have the output's shape"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, TypeError, IndexError), match=f"gradops.linalg.{message}"):
        call()


@pytest.mark.parametrize(
    "name",
    [
        "diag",
        "tril",
        "triu",
        "trace",
        "cross",
        "inv",
        "inv_ex",
        "solve",
        "solve_ex",
        "cholesky",
        "cholesky_ex",
        "det",
        "slogdet",
        "matmul",
        "eigvalsh",
        "svdvals",
    ],
)
def test_samples_of_opinfo(device, name):
    pytest.importorskip("expecttest", reason="torch's database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(info for wanted in (f"linalg.{name}", name) for info in op_db if info.name == wanted)
    samples = [s for s in samples_of(info, device, torch.float64) if s.kwargs.get("left", True)]
    assert samples
    for sample in samples:
        arguments = [sample.input, *sample.args]
        tensors, options = (
            [x for x in arguments if torch.is_tensor(x)],
            [x for x in arguments if not torch.is_tensor(x)],
        )
        keywords = {key: value for key, value in sample.kwargs.items() if key != "left"}
        ours, theirs = (
            value_and_gradients(
                lambda *xs, f=f, options=options, keywords=keywords: first(f(*xs, *options, **keywords)), tensors
            )
            for f in (getattr(linalg, name), info.op)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "diagonal",
    [[1e-13] * 3 + [1e13] * 3, [1e5] * 8 + [1e-5] * 8, [16] * 32, [200] * 17, [1e-25] * 2 + [1] * 15],
    ids=lambda diagonal: f"{len(diagonal)}-{diagonal[0]}",
)
def test_cofactors_whose_products_leave_the_range(target, diagonal, mixed):
    scales, n = torch.tensor(diagonal, dtype=torch.float32), len(diagonal)
    plain = torch.eye(n) + mixed * torch.randn(n, n) / (4 * n)
    exact = torch.linalg.inv(plain.double()).mT * plain.double().det() * (scales.double().prod() / scales.double())
    _, got = value_and_gradients(linalg.det, [(plain * scales).to(target)])
    allowed = (1e-5 * exact.abs().amax(0)).clamp(min=torch.finfo().tiny)
    assert ((got.cpu() - exact).abs() <= allowed).all()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("n", [2, 17])
def test_a_masked_cholesky_that_failed_with_finite_numbers(target, n, create_graph):
    a = torch.stack([torch.eye(n), torch.ones(n, n)]).to(target).requires_grad_()
    factor, info = linalg.cholesky_ex(a)
    (gradient,) = torch.autograd.grad(factor[info == 0].sum(), a, create_graph=create_graph)
    assert_same(gradient.cpu(), torch.stack([torch.full((n, n), 0.5), torch.zeros(n, n)]))


def test_an_overflow_within_cholesky_is_a_failure(target):
    a = torch.tensor([[1e-30, 0, 1e30], [0, 1, 0], [1e30, 0, 1]], device=target)
    assert linalg.cholesky_ex(a).info == 3


@each_case
@pytest.mark.parametrize("n", [3, 17])
def test_every_output_against_torch(case, n):
    operands = case.operands(n, (2,), grad=True)
    results = [function(*operands, **case.options) for function in (getattr(linalg, case.name), case.stock)]
    for ours, theirs in zip(*([y] if torch.is_tensor(y) else y for y in results), strict=False):
        if case.name in ("eigh", "svd"):  # the signs of vectors are free
            ours, theirs = ours.square(), theirs.square()
        torch.testing.assert_close(ours, theirs)
        if ours.requires_grad:
            grad = torch.randn_like(ours)
            torch.testing.assert_close(*(torch.autograd.grad(y, operands, grad, True) for y in (ours, theirs)))

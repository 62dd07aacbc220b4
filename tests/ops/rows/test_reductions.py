"""Values, gradients, edges and errors of the reductions."""

import math
from functools import partial
from math import inf, nan, pi

import mpmath as mp
import pytest
import torch
from helpers import assert_same, assert_same_at_any_thread_count, fake_cuda_autocast, samples_of, value_and_gradients
from op_table import FLOAT_TYPES
from reduction_table import CASES, NAMES, OPS, Case
from torch import func

import gradops
from gradops import _build_info, angle_between, logsumexp, norm, normalize

each_name = pytest.mark.parametrize("name", NAMES)
each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
LENGTHS = [2, 3, 5, 16, 17, 128, 129, 300, 4100, 17000]  # around each change of the loop's order


def assert_near(got, expected, dtype, ulps):
    """In ulps of each tensor's largest element."""
    for ours, exact in zip(got, expected, strict=True):
        assert ours.dtype == dtype
        size = exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=ulps * torch.finfo(dtype).eps * size)


def check_against_torch(case, operands, ulps=4):
    grad = torch.randn_like(case(*operands))
    expected = value_and_gradients(case.in_torch, [x.double() for x in operands], grad.double())
    assert_near(value_and_gradients(case, operands, grad), expected, grad.dtype, ulps)
    direct = getattr(gradops, f"{case.name}_backward")(grad, *operands, **case.options)
    assert_near(direct if isinstance(direct, tuple) else [direct], expected[1:], grad.dtype, ulps)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_against_torch_in_float64(target, case, dtype):
    for shape in [(5, 7, 3), (40, 4, 21), (2, 200, 35), (3, 3, 1000), (0, 3, 4)]:
        check_against_torch(case, case.random(shape, dtype, target), 4 if dtype == torch.float32 else 0.51)


def test_at_a_root_the_error_is_that_of_the_terms(target):
    """Short random rows come close to the roots of logsumexp and of normalize's gradient."""
    x, grad = torch.randn(2, 100_000, 2, device=target)
    exact, eps = x.double(), torch.finfo(x.dtype).eps
    error = logsumexp(x, 1) - exact.logsumexp(1)
    assert (error.abs() <= 2 * eps * (exact.amax(1).abs() + (exact.logsumexp(1) - exact.amax(1)))).all()
    case = Case("normalize")
    error = value_and_gradients(case, [x], grad)[1] - value_and_gradients(case.in_torch, [exact], grad.double())[1]
    assert (error.abs().amax(1) <= 4 * eps * grad.norm(dim=1) / exact.norm(dim=1)).all()


@each_name
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_same_bits_in_any_layout_and_position(target, name, dtype):
    case = Case(name, {"dim": 1})
    by_columns = lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)  # noqa: E731
    views = [by_columns, lambda x: torch.stack([x, x], -1)[..., 0], lambda x: by_columns(x)[3:4], lambda x: x[1::2]]
    views += [lambda x: x[:1].expand_as(x), lambda x: torch._neg_view(-x)]
    for length in LENGTHS:
        operands = case.random((37 if length < 4000 else 18, length), dtype, target)
        grad = torch.randn_like(case(*operands))
        before, expected = [x.clone() for x in operands], value_and_gradients(case, operands, grad)
        for view in views:
            assert_same(value_and_gradients(case, [view(x) for x in operands], view(grad)), [view(y) for y in expected])
        assert_same(operands, before)


@each_name
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_row_does_not_depend_on_where_a_batch_of_rows_ends(target, name, dtype):
    case = Case(name, {"dim": 1})
    for length in [2, 3, 8, 11, 32]:
        operands = case.random((531, length), dtype, target)
        grad = torch.randn_like(case(*operands))
        expected = value_and_gradients(case, operands, grad)
        for rows in [slice(0, 128), slice(1, 257), slice(7, 520), slice(500, 531)]:
            assert_same(value_and_gradients(case, [x[rows] for x in operands], grad[rows]), [y[rows] for y in expected])


@each_name
@pytest.mark.parametrize(("shape", "dim"), [((2, 70001), 1), ((70001, 9), 0), ((30001, 3), 1), ((50, 3, 333), 1)])
def test_same_bits_at_any_thread_count(name, shape, dim):
    case = Case(name, {"dim": dim})
    operands = case.random(shape, torch.float32)
    assert_same_at_any_thread_count(case, operands)


@pytest.mark.parametrize("name", ["norm", "normalize", "logsumexp", "angle_between"])
def test_ten_million_terms(target, name):
    """Terms of one sign and size are the worst case of a running sum."""
    case, ramp = Case(name, {"dim": 0}), torch.arange(10**7, device=target) % 7
    operands = [0.1 + ramp / 1000, 0.3 - ramp / 50][: 1 + (name == "angle_between")]
    repeats = torch.bincount(ramp).double()
    u, v = operands[0][:7].double(), operands[-1][:7].double()
    length = (repeats * u * u).sum().sqrt()
    exact = {
        "norm": lambda: length,
        "normalize": lambda: u / length,
        "logsumexp": lambda: (repeats * u.exp()).sum().log(),
        "angle_between": lambda: ((repeats * u * v).sum() / length / (repeats * v * v).sum().sqrt()).acos(),
    }[name]()
    assert_near([case(*operands).flatten()[:7].view_as(exact)], [exact], torch.float32, 4)


@each_type
@pytest.mark.parametrize("length", [3, 200])
def test_any_scale(target, dtype, length):
    info = torch.finfo(dtype)
    u, v = torch.randint(1, 8, (2, length), device=target).to(dtype) * torch.randn(2, length, device=target).sign()
    for scale in [info.tiny * 2.0**k for k in (-20, 0, 40, 70)] + [2.0**-k / info.tiny for k in (8, 30, 62)]:
        assert_near([norm(u * scale)], [norm(u.double()) * scale], dtype, 2 if scale >= info.tiny else 2**20)
        assert_same(value_and_gradients(norm, [u * scale])[1], normalize(u))
        assert_same([normalize(u * scale), angle_between(u * scale, v)], [normalize(u), angle_between(u, v * scale)])
        if scale >= info.tiny * 2**40:
            for function, rest in [(normalize, []), (angle_between, [v])]:
                got, expected = (value_and_gradients(function, [x, *rest])[1].double() for x in (u * scale, u))
                torch.testing.assert_close(got * scale, expected, rtol=0, atol=4 * info.eps)


@each_type
@pytest.mark.parametrize("length", [2, 3, 200])
@pytest.mark.parametrize("sign", [1, -1])
def test_nearly_parallel_vectors(target, dtype, length, sign):
    info, u = torch.finfo(dtype), torch.randn(length, dtype=dtype)
    tiny = torch.zeros_like(u).index_fill(0, torch.tensor(1), info.tiny * 2**10)
    pairs = [(u, sign * (u * 1.7 + torch.randn_like(u) * size)) for size in (1e-3, 10 * info.eps, 0)]
    for u, v in [*pairs, (torch.eye(length, dtype=dtype)[0], sign * torch.eye(length, dtype=dtype)[0] + tiny)]:
        with mp.workdps(700):
            a, b = mp.matrix(u.tolist()), mp.matrix(v.tolist())
            p, q = mp.norm(a), mp.norm(b)
            angle = mp.acos((a.T * b)[0] / p / q)
            slopes = [
                (x / m * mp.cos(angle) - y / n) / mp.sin(angle) / m for x, m, y, n in [(a, p, b, q), (b, q, a, p)]
            ]
        exact = [torch.tensor(x, dtype=torch.float64) for x in [float(angle), *([float(y) for y in s] for s in slopes)]]
        assert_near(
            [y.cpu() for y in value_and_gradients(angle_between, [u.to(target), v.to(target)])], exact, dtype, 8
        )


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (norm, 0),
        (lambda x: normalize(x).sum(), 0),
        (lambda x: angle_between(x, x + 1), 0),
        (lambda x: angle_between(x + 1, x), 0),
        (lambda x: angle_between(x + x.new_tensor([1, 3, 7]), x + x.new_tensor([3, 9, 21])), 0),
        (lambda x: angle_between(x + x.new_tensor([1, 3, 7]), x - x.new_tensor([3, 9, 21])), pi),
    ],
)
def test_every_derivative_is_zero_at_the_kinks(device, function, value):
    x = torch.zeros(3, dtype=torch.float64, device=device)
    assert [y.tolist() for y in value_and_gradients(function, [x])] == [value, [0, 0, 0]]
    for transforms in [[func.jacfwd], [func.jacrev] * 2, [func.jacrev, func.jacfwd], [func.jacrev] * 3]:
        derivative = function
        for transform in transforms:
            derivative = transform(derivative)
        assert not derivative(x).any()


@pytest.mark.parametrize(
    ("function", "row", "value", "gradient"),
    [
        (lambda x: logsumexp(x, 0), [-inf, -inf], -inf, [0.5, 0.5]),
        (lambda x: logsumexp(x, 0), [-inf, 3], 3, [0, 1]),
        (lambda x: logsumexp(x, 0), [inf, 3, inf], inf, [0.5, 0, 0.5]),
        (lambda x: logsumexp(x, 0), [nan, 3], nan, [nan, nan]),
        (lambda x: logsumexp(x, 0), [0, -50], math.exp(-50), [1, math.exp(-50)]),
        (lambda x: logsumexp(x, 0), [3e38, 3e38], 3e38, [0.5, 0.5]),
        (lambda x: logsumexp(x, 0), [2**24, 2**24 - 1], 2**24, [1 / (1 + 1 / math.e), 1 / (1 + math.e)]),
        (lambda x: logsumexp(x, 0), [], -inf, []),
        (lambda x: logsumexp(x, -1, True), 2, 2, 1),
        (norm, [], 0, []),
        (norm, -2, 2, -1),
        (normalize, -2, -1, 0),
        (norm, [inf, 1], inf, [nan, 0]),
        (norm, [inf, nan], nan, [nan, nan]),
        (lambda x: angle_between(x, x), [], 0, []),
        (lambda x: angle_between(x, -x), 2, pi, 0),
        (lambda x: angle_between(x, torch.zeros_like(x)), [nan, 1], nan, [nan, nan]),
    ],
)
def test_edges(target, function, row, value, gradient):
    tensors = [torch.tensor(x, dtype=torch.float32, device=target) for x in (row, value, gradient)]
    torch.testing.assert_close(
        value_and_gradients(function, tensors[:1]), tensors[1:], rtol=3e-7, atol=0, equal_nan=True
    )


def test_curvature_of_a_saturated_logsumexp(device):
    hessian = func.hessian(lambda x: logsumexp(x, 0))(torch.tensor([0.0, -40], device=device))
    torch.testing.assert_close(hessian.cpu(), math.exp(-40) * torch.tensor([[1.0, -1], [-1, 1]]), rtol=1e-6, atol=0)


@each_name
@pytest.mark.parametrize("bad", [nan, inf, -inf, 0])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_bad_row_stays_apart_and_a_mask_removes_it(target, name, bad, create_graph):
    case = Case(name, {"dim": 1})
    operands = case.random((5, 3), device=target)
    expected, others = value_and_gradients(case, operands), [0, 2, 3, 4]
    operands[0][1] = bad
    value = case(*(x.requires_grad_() for x in operands))
    gradients = torch.autograd.grad(value[others].sum(), operands, create_graph=create_graph)
    torch.testing.assert_close([y[others] for y in [value, *gradients]], [y[others] for y in expected])
    assert not any(gradient[1].any() for gradient in gradients)
    assert not torch.autograd.grad(case(*operands).sum() * inf, operands)[0].isfinite().all()


def test_types_layouts_and_broadcasting(target):
    x = torch.randn(2, 5, 3, 4, device=target).contiguous(memory_format=torch.channels_last)
    assert normalize(x, 1).stride() == x.stride()
    assert_same(norm(torch.tensor([3, 4], device=target)).cpu(), torch.tensor(5.0))
    z = torch.complex(x, x + 1)
    assert_same([norm(z), logsumexp(z, 1)], [torch.linalg.vector_norm(z), torch.logsumexp(z, 1)])
    check_against_torch(Case("angle_between"), [x[:, :1], x[0, 1:, :1]])
    assert angle_between(x.half(), x.double()).dtype == torch.float64


@each_name
@pytest.mark.skipif(not _build_info.CUDA, reason="gradops was built without CUDA")
def test_cuda_autocast_gives_float32(name):
    with fake_cuda_autocast():
        operands = [torch.empty(4, dtype=torch.float16, device="cuda")] * OPS[name].operands
        assert Case(name, {"dim": 0})(*operands).dtype == (torch.float16 if name == "logcumsumexp" else torch.float32)


@pytest.mark.parametrize("name", ["norm", "normalize", "logsumexp"])
def test_samples_of_opinfo(device, name):
    pytest.importorskip("expecttest", reason="torch's database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = {"norm": "linalg.vector_norm", "normalize": "nn.functional.normalize"}.get(name, name)
    info, count = next(info for info in op_db if info.name == wanted), 0
    for sample in samples_of(info, device, torch.float64):
        options = (
            dict(zip(["ord"] if name == "norm" else ["dim", "keepdim"], sample.args, strict=False)) | sample.kwargs
        )
        if options.pop("ord", 2) != 2 or options.pop("p", 2) != 2 or "eps" in options:
            continue
        options = {"dim": 1, **options} if name == "normalize" else options
        ours = value_and_gradients(Case(name, options), [sample.input])
        torch.testing.assert_close(
            ours, value_and_gradients(lambda x, s=sample: info.op(x, *s.args, **s.kwargs), [sample.input])
        )
        count += 1
    assert count


M = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: norm(M, 2), "norm: dim is 2, but the input has 2 dimensions"),
        (lambda: logsumexp(M, (1, -1)), "logsumexp: dim names a dimension twice"),
        (lambda: norm(None), "norm: x must be a tensor"),
        (lambda: norm(M.to_sparse()), "norm: x has the layout Sparse"),
        (lambda: normalize(M * 1j), "normalize: x has the type Complex"),
        (lambda: angle_between(M, M.T), "angle_between: v has the shape .* does not broadcast"),
        (lambda: angle_between(M, M[:, :1]), "angle_between: v has the shape .* must have the same length"),
        (lambda: angle_between(M, M[0], 0), "angle_between: v has the shape .* must have the same length"),
        (lambda: angle_between(M, M.to("meta")), "angle_between: v is on the device meta"),
        (lambda: gradops.norm_backward(M, M, 1), r"norm_backward: grad must .* shape \[2\]"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError), match=f"gradops.{message}"):
        call()


@pytest.mark.parametrize("small", [0.03, 1e-4, 1e-10])
def test_a_dominant_element_does_not_cancel(target, small):
    x = torch.tensor([small, -1, 2 * small], device=target)
    a, b, c = x.double().tolist()
    exact = torch.tensor([-a * b, a * a + c * c, -c * b], dtype=torch.float64) / (a * a + b * b + c * c) ** 1.5
    fused = value_and_gradients(lambda x: gradops.normalize(x)[1], [x])[1]
    for got in [fused, torch.func.jacfwd(gradops.normalize)(x)[1], torch.func.hessian(gradops.norm)(x)[1]]:
        torch.testing.assert_close(got.cpu().double(), exact, rtol=6e-7, atol=0)


@pytest.mark.parametrize("shape", [(5, 0), (0, 0), (2, 3, 0), (4, 0, 3)], ids=str)
def test_empty_rows_along_several_dimensions(target, shape):
    x = torch.empty(shape, device=target)
    for ours, stock in [(gradops.norm, partial(torch.linalg.vector_norm, ord=2)), (gradops.logsumexp, torch.logsumexp)]:
        got, expected = (value_and_gradients(partial(f, dim=(-2, -1)), [x]) for f in (ours, stock))
        assert_same(got, expected)

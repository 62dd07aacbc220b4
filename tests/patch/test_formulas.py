"""Stable formulas: what patch() rescues, in every mode, and what it leaves as written."""

import contextlib
import gc
import math
import pickle
import random
import weakref

import mpmath as mp
import pytest
import torch
from helpers import assert_same, value_and_gradients
from torch import func, nn, tensor
from torch.utils.checkpoint import checkpoint

import gradops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
ONE_HOT = tensor([0.0, 1.0])


def orthogonal_factor(x):
    u, _, vh = torch.linalg.svd(x.view(2, 2))
    return u @ vh


def turned_factor(x):
    u, _, v = torch.svd(x.view(1, 1, 2, 2))
    return v @ u.mT


def angle_of(x, y):
    return mp.atan2(y, x)


def length(*xs):
    return mp.sqrt(sum(x * x for x in xs))


sigmoid = lambda x: 1 / (1 + mp.exp(-x))  # noqa: E731
NAMES = {**vars(torch), **globals(), "pi": math.pi, "F": nn.functional, "sigmoid_of": torch.sigmoid}

# The truth as a function of mpmath, a point at which stock torch fails, the cure, and the spellings in x.
FORMULAS = [
    (
        lambda a, b: a - mp.log(mp.exp(a) + mp.exp(b)),
        [100, 200],
        "logsumexp",
        "x.softmax(0).unbind()[0].log() | x.softmax(0).chunk(2)[0].log()"
        " | log((e := x.expand(2, 2).exp()).diag() / e.sum(1))[0]"
        " | log((e := x.exp()).masked_fill(ONE_HOT > 0, 0).sum() / (e * (ONE_HOT >= 0)).sum())"
        " | where(ONE_HOT[0] == 0, p := (x[0] - x[1]).sigmoid(), 1 - p).log()"
        " | log((e := x.exp()) / e.sum().expand(2))[0] | log(x.exp()[0] / x.exp().sum())"
        " | log(stack([x[0].exp(), x[1].exp()])[0] / cat([x[:1].exp(), x[1:].exp()]).sum())",
    ),
    (length, [3e-30, 4e-30], "norm", "(x @ x).sqrt() | sqrt(2 * F.mse_loss(x, 0 * x.detach()))"),
    (
        lambda a: mp.log(1 + mp.exp(a)),
        [120],
        "softplus",
        "log(1 + exp(x)) | (x.exp() + 1).log() | x.exp().log1p() | log(add(exp(x), 1))"
        " | (2 + 2 * x.exp()).log() - math.log(2) | (1 + x.exp()).log2() * math.log(2) | log(1 + x.exp().double())",
    ),
    (
        lambda a: mp.log(sigmoid(a)),
        [-110],
        "log_sigmoid",
        "x.sigmoid().log() | log(nn.Sigmoid()(x)[None][0]) | log(1 / (1 + exp(-x)))",
    ),
    (
        lambda a: mp.log(1 - sigmoid(a)),
        [25],
        "log_sigmoid",
        "log(1 - x.sigmoid()) | log1p(-x.sigmoid()) | (-x.sigmoid() + 1).log()",
    ),
    (lambda a: mp.log(1 - sigmoid(a) + 1e-10), [23], "sigmoid", "log(1 - x.sigmoid() + 1e-10)"),
    (lambda a: a, [40], "sigmoid", "log(x.sigmoid() / (1 - x.sigmoid()))"),
    (lambda a: 1 - sigmoid(a), [25], "sigmoid", "1 - x.sigmoid() | rsub(x.sigmoid(), 1) | -(x.sigmoid() - 1)"),
    (
        sigmoid,
        [-80],
        "sigmoid",
        "1 / (1 + exp(-x)) | (exp(-x) + 1).reciprocal() | (1 + exp(-x)) ** -1 | div(1, 1 + exp(-x))",
    ),
    (lambda a: sigmoid(-a), [60], "sigmoid", "1 - x.exp() / (x.exp() + 1)"),
    (sigmoid, [100], "sigmoid", "x.exp() / (x.exp() + 1)"),
    (lambda a: sigmoid(-a), [-60], "sigmoid", "exp(-x) / (1 + exp(-x))"),
    (lambda a: a * sigmoid(a), [-70], "sigmoid", "x / (1 + exp(-x))"),
    (lambda a: mp.log(mp.cosh(a)), [100], "log_cosh", "x.cosh().log()"),
    (
        lambda a: -2 * mp.log(mp.cosh(a)),
        [12],
        "log_cosh",
        "log(1 - x.tanh() ** 2) | log1p(-x.tanh().square()) | log(1 - (y := nn.Tanh()(x)) * y)",
    ),
    (lambda a: mp.sech(a) ** 2, [12], "tanh_backward", "1 - x.tanh().pow(2)"),
    (mp.erfc, [6], "erfc", "1 - x.erf()"),
    (lambda a: mp.log(mp.erfc(a)), [12], "log_ndtr", "log(1 - x.erf()) | x.erfc().log()"),
    (mp.expm1, [1e-9], "expm1", "x.exp() - 1 | -(1 - x.exp()) | -1 + x.exp()"),
    (lambda a: mp.log(-mp.expm1(a)), [-1e-9], "log1mexp", "log(1 - x.exp()) | log1p(-x.exp())"),
    (lambda a: mp.log(mp.expm1(a)), [120], "log1mexp", "log(x.exp() - 1)"),
    (lambda a: 1 - mp.cos(a), [1e-5], "sin", "1 - x.cos() | (2 - 2 * x.cos()) / 2"),
    (lambda a: mp.log(1 - mp.cos(a)), [1e-5], "sin", "log(1 - x.cos())"),
    (mp.log1p, [1e-9], "log1p", "log(1 + x) | (x + 1).log() | log(1 - (-x))"),
    (mp.sinc, [1e-4], "sinc", "x.sin() / x | sin(x[0]) / x[0]"),
    (mp.sincpi, [1e-4], "sinc", "sin(pi * x) / (pi * x)"),
    (
        lambda a: mp.log(mp.ncdf(a)),
        [-7],
        "log_ndtr",
        "special.ndtr(x).log() | log((1 + erf(x / 2**0.5)) / 2) | distributions.Normal(0.0, 1.0).cdf(x).log()",
    ),
    (
        lambda a: mp.log(1 + mp.exp(a)),
        [30],
        "with_logits",
        "F.binary_cross_entropy(x.sigmoid(), 0 * x.detach())"
        " | nn.BCELoss(reduction='none')(1 - x.sigmoid(), ones_like(x))",
    ),
    (
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        [200, 199],
        "logsumexp",
        "x.exp().sum().log() | log(x[0].exp() + x[1].exp()) | x.exp().cumsum(0).log()[1]"
        " | log(2 * x.exp().view(2, 1, 1).mean((0, 2)))",
    ),
    (
        lambda a, b: b - mp.log(mp.exp(a) + mp.exp(b)),
        [60, -60],
        "log_softmax",
        "x.softmax(0).log()[1] | nn.Softmax(1)(x[None]).gather(1, tensor([[1]])).log()"
        " | log((e := x.exp()) / e.sum())[1] | x.softmax(-1)[tensor([1])].log()"
        " | x.softmax(0).flip(0).reshape(1, 2).T[0].log()",
    ),
    (
        lambda a, b: sigmoid(b - a),
        [200, 199],
        "softmax",
        "(x.exp() / x.exp().sum(0, keepdim=True))[1] | ((e := x[None].exp()) / e.sum(1)[:, None])[0, 1]"
        " | (x.exp() / x.exp().mean())[1] / 2",
    ),
    (
        length,
        [3e-30, 4e-30],
        "norm",
        "(x**2).sum().sqrt() | sqrt(x[0] * x[0] + x[1].pow(2)) | (x * x).sum(-1, True) ** 0.5"
        " | sqrt(2 * x.square().mean())"
        " | x.square().view(2, 1).sum(1).sum().sqrt() | (x[:1].square().sum() + x[1] ** 2).sqrt()",
    ),
    (
        lambda a, b: a / length(a, b),
        [3e-30, 4e-30],
        "norm",
        "(x / x.square().sum().sqrt())[0]",
    ),
    (
        lambda a, b: a * a + b * b,
        [0, 0],
        "square",
        "x.norm() ** 2 | linalg.vector_norm(x, dim=0).square() | sqrt(x[0] ** 2 + x[1] ** 2) ** 2",
    ),
    (
        angle_of,
        [1, 1e-5],
        "angle_between",
        "F.cosine_similarity(x, tensor([1.0, 0]).to(x), 0).acos()"
        " | nn.CosineSimilarity()(x[None], eye(2).to(x)[:1])[0].arccos()",
    ),
    (
        angle_of,
        [-1, 1e-4],
        "angle_between",
        "acos((x * (v := eye(2).to(x)[0])).sum() / (x.norm() * v.norm()))"
        " | acos(x @ (v := eye(2).to(x)[0]) / x.norm() / v.norm())"
        " | acos((x / x.norm() * ((v := eye(2).to(x)[0]) / v.norm())).sum(-1))",
    ),
    (lambda a: mp.ncdf(a), [-6], "erfc", "(1 + erf(x / 2**0.5)) / 2"),
    (
        lambda a: mp.log(mp.ncdf(a + 0.5) - mp.ncdf(a - 0.5)),
        [9],
        "log1mexp",
        "log(special.ndtr(x + 0.5) - special.ndtr(x - 0.5)) | log(special.ndtr(0.5 - x) - special.ndtr(-0.5 - x))"
        " | log((n := distributions.Normal(0.0, 1.0)).cdf(x + 0.5) - n.cdf(x - 0.5))",
    ),
    (
        lambda a: mp.log(sigmoid(a + 0.5) - sigmoid(a - 0.5)),
        [30],
        "log1mexp",
        "log(sigmoid_of(x + 0.5) - sigmoid_of(x - 0.5))",
    ),
    (
        lambda a: mp.expm1(a / 4) / a,
        [-1e-4],
        "series",
        "(exp(x / 4) - 1) / x | expm1(0.25 * x) / x | (exp(x * full_like(x, 0.25)) - 1) / x",
    ),
    (lambda a: mp.expm1(a) - a, [1e-4], "series", "x.exp() - 1 - x | x.exp() - x - 1 | x.expm1() - x"),
    (
        lambda a, b: (mp.exp(a) + 2 * mp.exp(b)) / (mp.exp(a) + mp.exp(b)),
        [200, 199],
        "logsumexp",
        "(x[0].exp() + 2 * x[1].exp()) / x.exp().sum()",
    ),
    (lambda a: 12 * mp.log(a), [2**-20], "slogdet", "(x * eye(12)).det().log() | log(linalg.det(x * eye(12)).abs())"),
    (
        lambda a, b, c, d: mp.sin(mp.atan2(b - c, a + d)),
        [1, 0, 0, 1],
        "polar",
        "orthogonal_factor(x)[0, 1] | turned_factor(x)[0, 0, 1, 0]",
    ),
]
SPELLINGS = [(truth, at, cure, text) for truth, at, cure, texts in FORMULAS for text in texts.split(" | ")]
each_spelling = pytest.mark.parametrize(("truth", "at", "cure", "text"), SPELLINGS, ids=[case[3] for case in SPELLINGS])


def function_of(text):
    return eval(f"lambda x: ({text}).sum().to(x.dtype)", NAMES)


def assert_right(got, truth, x, order, ulps=64):
    with mp.workdps(150):
        point, count = x.tolist(), len(x)
        partial = lambda *ks: float(mp.diff(truth, point, [ks.count(k) for k in range(count)], h=mp.mpf(10) ** -55))  # noqa: E731
        exact = [float(truth(*map(mp.mpf, point))), [partial(i) for i in range(count)]]
        exact += [[[partial(i, j) for i in range(count)] for j in range(count)]] * (order == 2)
    expected, eps = tensor(exact[order], dtype=torch.float64), torch.finfo(x.dtype).eps
    size = expected.abs().max().item()
    floor = eps if order == 2 and size < 1e-15 and x.abs().max() > 1 else 1e-38
    torch.testing.assert_close(got.double().cpu(), expected, rtol=0, atol=ulps * eps * size + floor)


@each_spelling
@pytest.mark.usefixtures("sees_numbers")
def test_value_and_gradient_in_every_mode(truth, at, cure, text):
    function, x = function_of(text), tensor(at, dtype=torch.float32)
    with gradops.patch() as patch:
        value, gradient = value_and_gradients(function, [x])
        with torch.no_grad():
            assert_same(function(x), value)
        others = [func.grad(function)(x), func.jacfwd(function)(x), func.vmap(func.grad(function))(x.repeat(3, 1))[2]]
    assert any(cure in rewrite.cure for rewrite in patch.rewrites)
    assert_right(value, truth, x, 0)
    for got in [gradient, *others]:
        assert_right(got, truth, x, 1)


@each_spelling
@pytest.mark.usefixtures("sees_numbers")
def test_second_derivatives(truth, at, cure, text):
    function, x = function_of(text), tensor(at, dtype=torch.float64)
    with gradops.patch():
        hessians = [torch.autograd.functional.hessian(function, x), func.hessian(function)(x)]
    for hessian in hessians:
        # The curvature of an angle is a difference of terms of the size 1 / angle.
        assert_right(hessian, truth, x, 2, ulps=16 / at[1] if truth is angle_of else 1024)


@each_spelling
def test_compiled(truth, at, cure, text):
    if "nn." in text or "distributions" in text:
        pytest.skip("it builds an object within the graph")
    torch.compiler.reset()
    function, x = torch.compile(function_of(text), fullgraph=True, backend="aot_eager"), tensor(at, dtype=torch.float32)
    with gradops.patch() as patch:
        value, gradient = value_and_gradients(function, [x])
    assert {rewrite.file for rewrite in patch.rewrites if cure in rewrite.cure} in ({"<string>"}, {__file__})
    assert_right(value, truth, x, 0), assert_right(gradient, truth, x, 1)


def test_compiled_by_inductor_for_all_sizes():
    def loss(x):
        return torch.log(1 + x.exp()).sum() + x.exp().mean(1).log().sum() + (x * 1e-30).square().mean(1).sqrt().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    with gradops.patch(), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(3, 5) * 100, torch.randn(4, 7) * 100):
            torch.testing.assert_close(value_and_gradients(compiled, [x]), value_and_gradients(loss, [x]))
    assert compiled(x).isinf()


@pytest.mark.parametrize(
    ("text", "at", "value", "gradient"),
    [
        ("x * x.log()", [0, 1], 0, [0, 1]),
        ("-x * log(x)", [0, 1], 0, [0, -1]),
        ("(p := x.softmax(0)) * p.log()", [0, -math.inf], 0, [0, 0]),
        ("x.softmax(0) * x.log_softmax(0)", [0, -math.inf], 0, [0, 0]),
        ("logsumexp(x.log() + 0 * ONE_HOT, 0)", [0, 1], 0, [1, 1]),
        ("x.log().softmax(0) * ONE_HOT", [0, 2], 1, [-0.5, 0]),
        ("x / x.norm()", [0, 0], 0, [0, 0]),
        ("x.sin() / x", [0], 1, [0]),
        ("x.square().sum().sqrt()", [0, 0], 0, [0, 0]),
        ("x.var().sqrt()", [2, 2, 2], 0, [0, 0, 0]),
        ("x.tanh().square().mean().sqrt()", [0, 0], 0, [0, 0]),
        ("F.cosine_similarity(x, ONE_HOT, 0).acos()", [0, 2], 0, [0, 0]),
    ],
)
def test_removable_singularities(text, at, value, gradient):
    with gradops.patch():
        found = value_and_gradients(function_of(text), [tensor(at, dtype=torch.float32)])
    assert [y.tolist() for y in found] == [value, gradient]


def test_second_derivatives_of_a_length_along_an_axis():
    function, x = function_of("sqrt(x[0] ** 2 + x[1] ** 2 + x[2] ** 2)"), tensor([0.0, 0, 2])
    assert_same(gradops.patch()(func.hessian(function))(x), tensor([0.5, 0.5, 0]).diag())


@pytest.mark.parametrize(
    "text",
    [
        "log(1 - x.exp())",
        "log(exp(-x) - 1)",
        "log(1 + (-x))",
        "log(-x.exp())",
        "x * log(-x)",
        "(x * eye(3) - 9).det().log()",
        "sqrt(-x.square().sum())",
    ],
)
@pytest.mark.usefixtures("sees_numbers")
def test_nan_stays_where_there_is_no_real_value(text):
    with gradops.patch():
        assert function_of(text)(tensor([2.0])).isnan()


@pytest.mark.parametrize(
    "text",
    [
        "sqrt(x.square().sum() + 1e-6)",
        "x.square().sum().clamp(min=1e-6).sqrt()",
        "x.sigmoid().clamp(1e-6, 0.9).log()",
        "x / (x.norm() + 1e-3)",
        "log(1 + x.abs() + 1e-3)",
        "x.exp().detach().log() * x",
        "x.cosh().add_(1).log()",
        "sqrt((x[0] * x[1]).abs() + x[1] ** 2)",
        "sqrt(x[0] * x[1] + x[1] ** 2 * 9)",
        "x.sin() / x.detach()",
        "sin(2 * x) / (3 * x)",
        "(e := x.expand(2, 2).exp()) / e.sum(1) * ONE_HOT",
        "x.exp() / (2 * x).exp().sum()",
        "F.cosine_similarity(x, ONE_HOT, 0).clamp(-1, 1).acos()",
        "div(x.exp(), x.exp().sum(), rounding_mode='floor') + x",
    ],
)
@pytest.mark.parametrize("mode", ["eager", "vmap", "compiled"])
def test_what_is_no_formula_stays_as_written(text, mode):
    torch.compiler.reset()
    function, x = function_of(text), tensor([0.5, -2.0])
    run = {
        "eager": lambda: value_and_gradients(function, [x]),
        "vmap": lambda: func.vmap(func.grad_and_value(function))(x[None]),
        "compiled": lambda: value_and_gradients(torch.compile(function, fullgraph=True, backend="aot_eager"), [x]),
    }[mode]
    expected = gradops.patch(stabilize=False)(run)()
    with gradops.patch() as patch:
        assert_same(run(), expected)
    assert patch.rewrites == [] or mode == "compiled"  # which lists a formula before it has seen any number


def test_a_0_d_tensor_without_a_gradient_counts_as_a_number():
    function, x, one = (lambda x, one: torch.log(one + x.exp()).sum()), tensor([120.0]), tensor(1.0)
    with gradops.patch() as patch:
        assert [function(x, one), func.grad(function)(x, one)] == [120, 1]
        assert func.grad(lambda one: func.grad(function)(0 * x, one)[0])(one) == -0.25
        assert func.vmap(func.grad(function), (None, 0))(0 * x, tensor([1.0, 3])).tolist() == [[0.5], [0.25]]
    assert sum(rewrite.count for rewrite in patch.rewrites) == 2


def test_the_polar_factor_is_the_product_of_the_given_factors():
    """At a singular value of 0 another SVD may give another sign, and Kabsch's step would then be a reflection."""
    points = torch.randn(50, 3, 3)
    u, _, vh = gradops.patch()(torch.linalg.svd)(points - points.mean(1, True))
    with gradops.patch() as patch:
        products = [u @ vh, (vh.permute(0, 2, 1) @ u.mT).mT]
    assert len(patch.rewrites) == 1
    torch.testing.assert_close(products, [u @ vh] * 2)


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (2, 3, 3)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_the_polar_factor_of_any_shape(shape, is_turned):
    @gradops.patch()
    def function(a):
        u, _, vh = torch.linalg.svd(a, full_matrices=False)
        return vh.mT @ u.mT if is_turned else u @ vh

    a = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, [a], check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, [a], fast_mode=True)


def test_two_duals_of_one_tensor_are_no_square():
    x, duals = tensor([2.0]), torch.autograd.forward_ad
    with gradops.patch(), duals.dual_level():
        root = (duals.make_dual(x, tensor([1.0])) * duals.make_dual(x, tensor([3.0]))).sqrt()
        assert duals.unpack_dual(root).tangent == 2


def test_an_audit_takes_a_formula_that_began_before_it():
    with gradops.patch():
        y = torch.zeros(1, requires_grad=True).exp()
    with gradops.audit() as report:
        torch.log(1 + y).backward()
    assert report.findings == []


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_serves_other_sizes():
    with gradops.patch():
        traced = torch.jit.trace(lambda x: x.square().mean().sqrt() + x.exp().mean().log(), torch.ones(4))
    assert traced(torch.ones(16)).item() == pytest.approx(2)


def test_a_mean_does_not_overflow_a_half_type():
    with gradops.patch():
        assert torch.full((2**20,), 200, dtype=torch.float16).square().mean().sqrt() == 200


@pytest.mark.usefixtures("sees_numbers")
def test_an_infinite_logit_keeps_the_loss_of_torch():
    with gradops.patch():
        assert nn.BCELoss()(tensor([-math.inf]).sigmoid(), torch.ones(1)) == 100


@pytest.mark.parametrize(("size", "most"), [(9, 72), (2**14, 6)])
def test_logged_results_hold_few_inputs(size, most):
    with gradops.patch():
        logged = [(weakref.ref((x := torch.ones(size)).untyped_storage()), x.norm()) for _ in range(100)]
    assert 0 < sum(storage() is not None for storage, _ in logged) <= most


def test_the_eps_of_a_cosine_stays():
    function, x = function_of("F.cosine_similarity(x, ONE_HOT, 0, eps=0.1).acos()"), tensor([0.01, 0.02])
    torch.testing.assert_close(gradops.patch()(function)(x), function(x))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_input_lives_as_long_as_its_intermediate(requires_grad):
    with gradops.patch():
        x = torch.ones(5, requires_grad=requires_grad) + 2
        storage, y = weakref.ref(x.untyped_storage()), x.exp()
        kept = y.detach(), y.roll(1)
        del x
        assert storage() is not None
        del y
    assert storage() is None
    assert kept[1].requires_grad == requires_grad


@pytest.mark.parametrize(
    "step", [torch.tanh, lambda h: h + h.exp() * 1e-9, lambda h: h.mul_(h.sigmoid()), lambda h: 0.5 * h]
)
@pytest.mark.parametrize("has_tangent", [False, True])
def test_a_loop_holds_few_of_its_states(step, has_tangent):
    def run(h):
        for _ in range(200):
            storages.append(weakref.ref(gradops._compat.bare(h).untyped_storage()))
            h = step(h)
        gc.collect()
        assert len({id(storage()) for storage in storages} - {id(None)}) <= 8
        return h

    storages = []
    with gradops.patch():
        func.jvp(run, (torch.rand(2**14),), (torch.rand(2**14),)) if has_tangent else run(torch.rand(2**14))


ENTRYWISE = [
    "log(1 + x.exp())",
    "x.exp().log()",
    "x.softmax(1).log()",
    "1 - x.sigmoid()",
    "x.exp() / x.exp().sum(1, True)",
    "x.exp().sum(1).log()",
    "x.sigmoid()[:, 1].log()",
    "x.square().sum((0, 2)).sqrt()",
    "log(1 + x)",
]


@pytest.mark.parametrize("text", ENTRYWISE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_wild", [False, True])
def test_types_strides_memory_and_overwriting_are_those_of_torch(device, sees_numbers, text, dtype, is_wild):
    def outcome(scope):
        saved, x = {}, leaf.clone().permute(2, 0, 1)
        with scope, torch.autograd.graph.saved_tensors_hooks(lambda y: saved.setdefault(y.data_ptr(), y), lambda y: y):
            y = eval(text, NAMES, {"x": x})
        return (y.dtype, y.stride(), y._is_view()), sum(y.nbytes for y in saved.values())

    def gradient(overwrites):
        with gradops.patch():
            y = eval(text, NAMES, {"x": (x := leaf.clone())})
        x.zero_() if overwrites and "square" not in text else None
        grad = (torch.arange(y.numel()) % 7 + 1).view(y.shape).to(y) / 8  # unequal, or a softmax would have no gradient
        return torch.autograd.grad(y.mul_(1) if overwrites and "sqrt" not in text else y, leaf, grad)[0]

    leaf = torch.rand(3, 4, 5, dtype=dtype, device=device) + 0.5
    if is_wild:
        leaf[0, 1, 0], leaf[1, 1, 1], leaf[:, 2] = 100, -0.0001, 1e-30
    leaf.requires_grad_()
    ours, theirs = outcome(gradops.patch()), outcome(contextlib.nullcontext())
    assert ours[0] == theirs[0]
    assert (
        ours[1] <= theirs[1] or is_wild or device != "cpu" or not sees_numbers
    )  # a rescue saves the stable form's tensors too
    assert_same(gradient(overwrites=True), gradient(overwrites=False))


@pytest.mark.parametrize("text", ["log(1 + x.exp())", "1 - x.sigmoid()", "log(1 - x.tanh() ** 2)", "(x.exp() - 1) / x"])
@pytest.mark.parametrize("count", [1, 5000])
def test_a_rescue_changes_only_the_entries_that_need_it(text, count):
    """A large tensor with few such entries has them gathered."""
    function, x = eval(f"lambda x: {text}", NAMES), torch.rand(20000) + 0.5
    x[:count], x[count] = 100, 1e-6
    got = value_and_gradients(gradops.patch()(function), [x])
    assert_same(
        [y[count + 1 :] for y in got],
        [y[count + 1 :] for y in value_and_gradients(gradops.patch(stabilize=False)(function), [x])],
    )
    alone = value_and_gradients(gradops.patch()(function), [x[count - 1 : count + 1]])
    assert_same([y[count - 1 : count + 1] for y in got], alone)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.usefixtures("sees_numbers")
def test_checkpoints(use_reentrant):
    def function(x):
        inner = checkpoint(lambda x: torch.log(1 + x.exp()), x, use_reentrant=use_reentrant)
        return inner + checkpoint(torch.log, (x / 100).sigmoid(), use_reentrant=use_reentrant)

    x = tensor([120.0], requires_grad=True)
    with gradops.patch(), torch.autograd.graph.save_on_cpu():
        loss = function(x)
    loss.backward()
    assert x.grad.item() == pytest.approx(1 + float(sigmoid(-1.2)) / 100)


STEPS = (
    "a.exp() | a.sigmoid() | a.tanh() | a.softmax(-1) | a.cosh() | a.erf() | a.sin() | a.cos() | a * a | a ** 2"
    " | a.sqrt() | a.rsqrt()"
    " | a.log() | a.log1p() | 1 / a | 1 - a | 1 + a | a - 1 | -a | 0.5 * a | a + 0.25 | a + b | a * b | a / b"
    " | a.mT | a[:, [2, 0, 0]]"
    " | a.sum(0).expand(3, 3) | a / a.sum(1, True) | a / a.sum(1) | b / a.mean(0)"
    " | a / a.norm(dim=1, keepdim=True) | a.norm(dim=0) ** 2 * b"
    " | a.square().sum(1).sqrt() + b | a.log() * a | a.sin() / a | a.cumsum(1) | a.reshape(9).flip(0).view(3, 3)"
    " | a.det() * b | a.unbind(1)[1] * b | a.split([1, 2])[0] + b | a / a.sum(1).expand(3, 3)"
    " | a / a.sum(1, True).expand(3, 3) | a.where(b > 0.6, b) | a.masked_fill(b > 0.6, 0.5) | a.diag() * b"
)


@pytest.mark.usefixtures("sees_numbers")
def test_random_formulas_keep_their_meaning():
    rewritten = 0
    for seed in range(1500):
        choose, x = random.Random(seed).choice, torch.rand(3, 3, dtype=torch.float64) + 0.1
        program = [(choose(STEPS.split(" | ")), choose(range(k + 1))) for k in range(6)]

        is_tame = []

        def run(x, program=program, is_tame=is_tame):
            values = [x]
            for text, other in program:
                values.append(eval(text, {"a": values[-1], "b": values[other]}))
            is_tame.extend(bool(y.abs().max() < 1e3 and y.abs().min() > 1e-3) for y in values)
            return values[-1] * x

        expected = value_and_gradients(run, [x])
        if not all(is_tame):
            continue
        with gradops.patch() as patch:
            torch.testing.assert_close(value_and_gradients(run, [x]), expected, rtol=1e-7, atol=1e-7, msg=str(program))
        rewritten += bool(patch.rewrites)
    assert rewritten > 50


def test_the_list_of_rewrites_and_pickling():
    model = gradops.patch()(nn.Sigmoid())
    patch = pickle.loads(pickle.dumps(model))._scope
    with patch:
        for _ in range(3):
            value = function_of("x.sigmoid().log()")(tensor([-200.0]))
    assert value == -200
    assert patch.rewrites == [("log(sigmoid(x))", "log_sigmoid", "<string>", 1, 3)]
    assert gradops.patch(stabilize=False).rewrites == []

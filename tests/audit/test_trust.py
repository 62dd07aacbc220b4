"""audit() is never silent on a NaN, is quiet where the whole gradient is right, and gives advice that works."""

import contextlib
import importlib
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_jit, value_and_gradients
from torch import func, tensor

import gradops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
each_scope = pytest.mark.parametrize(
    "scope", [contextlib.nullcontext, lambda: gradops.patch(stabilize=False)], ids=["stock", "patched"]
)


def findings_of(function, at, scope=contextlib.nullcontext):
    with scope(), gradops.audit() as report:
        value_and_gradients(function, [tensor(at, dtype=torch.float32)])
    return report.findings


def root(x):
    return x.sqrt()


def polar_factor(a):
    u, _, vh = torch.linalg.svd(a)
    return u @ vh


@each_scope
@pytest.mark.parametrize(
    ("function", "at", "cure"),
    [
        (lambda x: torch.log(1 + x.exp()), [120], "softplus"),
        (lambda x: F.logsigmoid(x - torch.log1p(-x.exp())), [-(2**-27)], "log1mexp"),
        (lambda x: torch.distributions.Normal(0.0, 1.0).cdf(x).log(), [-7], "log_ndtr"),
        (lambda x: torch.distributions.Normal(0.0, 1.0).cdf(x).log(), [-5], "log_ndtr"),
        (lambda x: torch.log(1 - x.tanh() ** 2), [12], "log_cosh"),
        (lambda x: torch.sqrt(x[0] * x[0] + x[1] * x[1]), [0, 0], "hypot"),
        (lambda x: -x.softmax(0).log()[1], [60, -60], "log_softmax"),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), tensor([0.0])), [20], "with_logits"),
        (lambda x: F.cosine_similarity(x, tensor([1.0, 0]), 0).acos(), [1, 1e-5], "angle_between"),
        (lambda x: x.sin() / x, [1e-3], "sinc"),
        (lambda x: polar_factor(x)[0, 1], [[1, 0], [0, 1]], "polar"),
    ],
)
def test_a_formula_is_named_and_its_cure_leaves_no_finding(scope, function, at, cure):
    findings = findings_of(function, at, scope)
    assert findings
    assert all(cure in finding.remedy and "gradops.patch()" in finding.remedy for finding in findings)
    assert findings_of(function, at, gradops.patch) == []


@pytest.mark.parametrize("function", [lambda x: torch.log(1 - x.exp()), lambda x: torch.log(1 + (-x))])
def test_no_formula_is_advised_where_it_is_no_cure(function):
    (finding,) = findings_of(function, [2])
    assert (finding.problem, "patch" in finding.remedy) == ("NaN value", False)


@each_scope
def test_repeated_eigenvalues(scope):
    (finding,) = findings_of(lambda a: torch.linalg.eigh(a).eigenvectors.square()[0, 0], [[1, 0], [0, 1]], scope)
    assert "sym_sqrtm" in finding.remedy


@each_scope
def test_an_exact_slope_is_not_advised_where_it_would_do_harm(scope):
    (finding,) = findings_of(lambda x: torch.log(1 - x.sigmoid() + 1e-9 * x.detach()), [20], scope)
    assert finding.problem == "gradient saturated to 0"
    assert "its slope is exact" not in finding.remedy


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_only_a_narrow_type_is_to_be_widened(dtype):
    with gradops.audit() as report:
        tensor(torch.finfo(dtype).max, dtype=dtype, requires_grad=True).square()
    assert ("widen" in report.findings[0].remedy) == (dtype == torch.float32)


@pytest.mark.parametrize(
    ("run", "blamed"),
    [
        pytest.param(lambda x: (0 * torch.jit.trace(root, x)(2 * x)).sum().backward(), "sqrt", marks=needs_jit),
        pytest.param(lambda x: torch.jit.script(root)(x).backward(torch.ones(2)), "sqrt", marks=needs_jit),
        (lambda x: func.vmap(func.grad(root))(x.detach()), "sqrt"),
        (lambda x: func.grad(lambda x: func.vmap(root)(x).sum())(x.detach()), "sqrt"),
        (lambda x: func.vmap(root)(x).sum().backward(), "sqrt"),
        (lambda x: func.jacrev(root)(x.detach()), "sqrt"),
        (lambda x: func.grad(lambda x: func.grad(lambda x: (x**1.5).sum())(x).sum())(x.detach()), "pow"),
        (lambda x: x.cfloat().sqrt().real.sum().backward(), "sqrt"),
        (lambda x: torch.autograd.functional.jacobian(root, x, vectorize=True), "backward"),
        (lambda x: func.jacfwd(root)(x.detach()), "jvp"),
        (lambda x: (2 * x).backward(tensor([1, math.nan])), "backward"),
        (lambda x: (x.register_hook(lambda grad: grad / 0), x.sum().backward()), "backward"),
    ],
)
def test_never_silent_on_a_bad_gradient(run, blamed):
    with gradops.audit() as report:
        run(torch.zeros(2, requires_grad=True))
    assert [(finding.op, finding.file) for finding in report.findings] == [(blamed, __file__)]
    assert ("lost sight" in report.findings[0].remedy) == (blamed in ("backward", "jvp"))


@each_scope
@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda x: torch.log(1 - x.sigmoid()), [16.6, 12]),
        (lambda x: torch.log(1 - x.sigmoid().clamp(min=1e-9)), [16.6]),
        (lambda x: x.tanh().atanh(), [8]),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), tensor([0.0])), [14]),
        (lambda x: x.masked_fill(tensor([[False], [True]]), -math.inf).softmax(-1)[0, 0], [[0, 0], [0, 0]]),
        (lambda x: (x / x.norm()).square().sum() + (x.exp() / x.exp().sum()).sum(), [0.3, 1.7, 2.1]),
        (lambda x: x.norm() ** 2, [0, 0]),
        (lambda x: x.sign() * x.round() + x.detach() + (x > 0) + torch.zeros_like(x) + torch.bernoulli(x), [0.5]),
    ],
)
def test_quiet_where_the_whole_gradient_is_right(scope, function, at):
    assert findings_of(function, at, scope) == []


def test_the_patch_is_not_advised_for_an_overflow_that_it_would_hide():
    findings = findings_of(lambda x: torch.stack([x.exp(), (x - 1).exp()]).sum(0).log(), [100])
    assert [(finding.problem, finding.count) for finding in findings] == [("infinite value", 2)]


def test_a_dropped_gradient():
    (finding,) = findings_of(lambda x: torch.special.airy_ai(x) + x, [2])
    assert (finding.op, finding.problem) == ("airy_ai", "gradient dropped")


@pytest.mark.parametrize("length", [gradops.norm, lambda x: gradops.hypot(*x)])
def test_a_kink_counts_once_it_is_differentiated_again(length):
    x = torch.zeros(2, requires_grad=True)
    with gradops.audit() as report:
        (slope,) = torch.autograd.grad(length(x) ** 2, x, create_graph=True)
        assert report.findings == []
        torch.autograd.grad(slope[0], x)
    assert [finding.problem for finding in report.findings] == ["a kink decides a second derivative"]


def test_a_finding_in_a_library_shows_the_line_that_called_it(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "some_library.py").write_text("def root(x):\n    return x.sqrt()\n")
    monkeypatch.syspath_prepend(folder)
    library = importlib.import_module("some_library")
    function = lambda x: library.root(x)  # noqa: E731
    with gradops.audit() as report:
        value_and_gradients(function, [torch.zeros(1)])
    assert report.findings[0].called_from == (__file__, function.__code__.co_firstlineno)
    assert f":{function.__code__.co_firstlineno} > some_library.py:2" in str(report)


def test_a_compiled_region_says_how_to_see_inside():
    torch.compiler.reset()
    assert "TORCH_COMPILE_DISABLE=1" in findings_of(torch.compile(root, backend="aot_eager"), [0])[0].remedy


def test_a_report_pickles_and_shows_as_a_table():
    with gradops.audit() as report:
        value_and_gradients(eval(compile("lambda x: x.sqrt()", "<b>.py", "eval")), [torch.zeros(1)])
    assert pickle.loads(pickle.dumps(report)).findings == report.findings
    assert "&lt;b&gt;.py:1</td>" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("function", "point", "cure"),
    [
        (lambda x: torch.special.bessel_j0(x) + x, 2.0, "gradops.bessel_j0"),
        (torch.angle, 3e-23 + 4e-23j, "gradops.angle"),
        (lambda x: torch.i0(x).log(), 200.0, "gradops.log_iv"),
    ],
)
def test_the_remedies_of_the_special_functions(function, point, cure):
    x = torch.tensor([point], requires_grad=True)
    if cure == "gradops.bessel_j0" and torch.special.bessel_j0(x).requires_grad:
        pytest.skip("this torch has the derivative")
    with gradops.audit() as report:
        function(x).sum().backward()
    assert cure in report.findings[0].remedy


def test_a_saturated_slope_is_no_mask():
    assert [x.problem for x in findings_of(lambda w: w.log().exp(), [0])] == ["zero times an infinite slope"]


@pytest.mark.parametrize(
    "function", [torch.sqrt, torch.log, torch.rsqrt, lambda x: (x + 1).acos(), lambda x: (x - 1).sqrt()]
)
def test_no_remedy_changes_a_value_or_a_slope(function):
    (finding,) = findings_of(function, [0])
    assert "knows no cure" in finding.remedy and "gradeps" not in finding.remedy and "clip" not in finding.remedy


def test_a_missing_derivative_is_blamed_on_its_forward_line():
    a = torch.ones(2, requires_grad=True)
    with gradops.audit() as report:
        y, line = torch.igamma(a, a.detach()), inspect.currentframe().f_lineno
        with pytest.raises(NotImplementedError, match=f"test_trust.py:{line}"):
            y.sum().backward()
    assert [(x.line, x.problem) for x in report.findings] == [(line, "gradient dropped")]

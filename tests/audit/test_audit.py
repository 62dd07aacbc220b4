"""audit(): what it finds, whom it blames, and what it leaves alone."""

import contextlib
import gc
import inspect
import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, value_and_gradients
from torch import nn, tensor, where
from torch.utils import checkpoint

import gradops

inf, nan = math.inf, math.nan
GAPS = tensor([1, nan])


def audited(function, at, dtype=torch.float32, device="cpu", **options):
    with gradops.audit(**options) as report:
        function(tensor(at, dtype=dtype, device=device, requires_grad=True)).sum().backward()
    return report


def summary(report):
    return [(finding.op, finding.problem) for finding in report.findings]


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return first + next(k for k, line in enumerate(lines) if text in line)


def gradient_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


# A function, its input, and the one finding: the op, the problem, the sample, and words of the remedy.
FAULTS = [
    (lambda x: x.sqrt(), [4, 0], "sqrt", "infinite gradient", [0], "knows no cure"),
    (lambda x: (x * x).sum().sqrt().tanh(), [0, 0], "sqrt", "infinite gradient", [0], "gradops.norm"),
    (lambda x: x**0.5, [4, 0], "pow", "infinite gradient", [0, 0.5], "knows no cure"),
    (lambda x: x.clone().sqrt_(), [4, 0], "sqrt", "infinite gradient", [0], "knows no cure"),
    (lambda x: x.clone()[1:].sqrt_(), [4, 0], "sqrt", "infinite gradient", [0], "knows no cure"),
    (lambda x: torch.arccos(x), [0, 1], "acos", "infinite gradient", [1], "knows no cure"),
    (lambda x: gradient_of(x**1.5, x), [0], "pow", "infinite gradient", [0], "knows no cure"),
    (lambda x: torch.hypot(x, 2 * x), [1, 0], "hypot", "NaN gradient", [0, 0], "gradops.patch()"),
    (lambda x: torch.logaddexp(x, x), [-inf], "logaddexp", "NaN gradient", [-inf, -inf], "gradops.patch()"),
    (lambda x: torch.linalg.svd(x.diag())[0], [1, 1], "svd", "NaN gradient", [1], "gradops.linalg.polar"),
    (lambda x: where(x > 0, x.sqrt(), 0), [4, -9], "sqrt", "NaN from a zero gradient", [-9], "gradops.patch()"),
    (lambda x: where(x > 0, x.log() ** 2, 0), [4, -9], "log", "NaN from a zero gradient", [-9], "gradops.patch()"),
    (lambda x: 1 / (1 + x.exp()), [100], "exp", "zero times an infinite slope", [100], "gradops.sigmoid"),
    (lambda x: ((x - GAPS) ** 2)[0], [0, 0], "pow", "NaN from a zero gradient", [nan, 2], "gradops.patch()"),
    (lambda x: (x * GAPS).nansum(), [2], "mul", "NaN from a zero gradient", [2, nan], "gradops.patch()"),
    (lambda x: (2 * x.sqrt()).cos(), [1, 0], "sqrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: gradops.sqrt(x)[None].cos(), [1, 0], "sqrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: gradops.cbrt(x)[None] ** 3, [1, 0], "cbrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: gradops.inplace.sqrt_(x + 0), [1, 0], "sqrt", "infinite gradient", [0], "knows no cure"),
    (lambda x: x.logsumexp(0).exp(), [-inf, -inf], "logsumexp", "NaN gradient", [-inf], "gradops.patch()"),
    (lambda x: x.norm(), [2**100, 0], "norm", "infinite value", [2**100], "gradops.norm"),
    (lambda x: x.norm(), [2**-100, 0], "norm", "gradient saturated to 0", [2**-100], "gradops.norm"),
    (lambda x: x.log(), [2, -1], "log", "NaN value", [-1], "0 or negative"),
    (lambda x: (x.log() * x).tanh() @ x, [2, -1], "log", "NaN value", [-1], "0 or negative"),
    (lambda x: x * tensor([-1.0]).sqrt(), [2], "sqrt", "NaN value", [-1], "negative"),
    (lambda x: 3 / x, [1, 0], "div", "infinite value", [3, 0], "knows no cure"),
    (lambda x: (y := x.exp()) / y.sum(), [1, 100], "exp", "infinite value", [100], "gradops.softmax"),
    (lambda x: x.masked_fill(x > 0, -inf).softmax(0) * x, [1, 2], "softmax", "NaN value", [-inf], "gradops.patch()"),
    (lambda x: (x - GAPS).exp() ** 2, [0, 0], "sub", "NaN or infinite input", [0, nan], "check the data"),
    (lambda x: nn.Tanh()(x), [1, 10], "tanh", "gradient saturated to 0", [10], "gradops.tanh"),
    (lambda x: x.clone().sigmoid_(), [20], "sigmoid", "gradient saturated to 0", [20], "gradops.sigmoid"),
    (lambda x: torch.atan2(x, x[0]), [2**-100], "atan2", "gradient saturated to 0", [2**-100] * 2, "gradops.atan2"),
    (lambda x: x.tanh(), [48], "tanh", "gradient saturated to 0", [48], "gradops.tanh"),
    (lambda x: x.view(2, 2).det(), [1, 2, 2, 4], "det", "gradient saturated to 0", [1], "gradops.linalg.det"),
    (lambda x: (1 + x.exp()).log(), [1, 100], "exp", "infinite value", [100], "softplus"),
    (lambda x: x.exp().sum().log(), [1, 100], "exp", "infinite value", [100], "logsumexp"),
    (lambda x: (x * x).sum().sqrt(), [1, 2**70], "mul", "infinite value", [2**70] * 2, "gradops.norm"),
    (lambda x: x * x.square().mean().rsqrt(), [1, 2**70], "square", "infinite value", [2**70], "gradops.norm"),
    (lambda x: x.sqrt()[None].double().cos(), [1, 0], "sqrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: gradops.sqrt(x).sum().cos(), [0], "sqrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: x.sqrt() * x.sin(), [1, 0], "sqrt", "zero times an infinite slope", [0], "the limit"),
    (lambda x: x.tanh(), [1, 7], "tanh", "gradient lost its digits", [7], "gradops.tanh"),
]


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[2]}-line-{case[0].__code__.co_firstlineno}")
def test_one_fault_gives_one_finding(case):
    function, at, op, problem, sample, advice = case
    report = audited(function, at)
    assert summary(report) == [(op, problem)]
    (finding,) = report.findings
    assert (finding.file, finding.line, finding.count) == (__file__, function.__code__.co_firstlineno, 1)
    assert finding.sample == pytest.approx(sample, nan_ok=True, abs=0)
    assert advice in finding.remedy
    if finding.remedy.startswith("this is "):
        with gradops.patch():
            assert summary(audited(function, at)) == []
    elif advice == "gradops.patch()" or problem.startswith("gradient"):
        assert f"call {advice} at this line" in finding.remedy or not problem.startswith("gradient")
        with gradops.patch(exact_tails=problem.startswith("gradient")):
            assert summary(audited(function, at)) == []


def test_a_slope_from_the_output_saturates_under_the_patch_too():
    with gradops.patch():
        assert summary(audited(torch.tanh, [10])) == [("tanh", "gradient saturated to 0")]


def test_on_each_device(device):
    def masked_root(x):
        return where(x > 0, x.sqrt(), 0)

    assert summary(audited(lambda x: (x * 2).tanh(), [0.1, 0.2], device=device)) == []
    assert summary(audited(masked_root, [4, -9], device=device)) == [("sqrt", "NaN from a zero gradient")]
    assert summary(audited(torch.tanh, [1, 10], device=device)) == [("tanh", "gradient saturated to 0")]
    on_host = tensor(0.0, requires_grad=True)
    assert summary(audited(lambda x: x / on_host, [1, 2], device=device)) == [("div", "infinite value")]


@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda x: where(x > 0, x.log(), 0), [4, -9]),
        (lambda x: where(x > 0, gradops.sqrt(x), 0), [4, 0, -9]),
        (lambda x: where(x < 9, gradops.log(1 + gradops.exp(x)), x), [1, 100]),
        (lambda x: gradops.sqrt(x)[1:].cos(), [0, 0.5]),
        (lambda x: x.view(2, 2).det(), [1, 0, 3, 4]),
        (lambda x: x.relu().sqrt(), [4, -9]),
        (lambda x: F.lp_pool1d(x[None], 2, 2), [0, 0]),
        (lambda x: x.masked_fill(x > 1, -inf).softmax(0) * x, [1, 2]),
        (lambda x: (x + tensor([1.0, 0.0]).log()).log_softmax(0)[0], [1, 2]),
        (lambda x: x.tanh()[0], [1, 20]),
        (lambda x: x.tanh(), [1000]),
        (lambda x: torch.empty_like(x).copy_(x).abs().copysign(-x).clamp(-1, 0), [0, 1]),
        (lambda x: torch.distributions.Gamma(x, 1).rsample().log(), [1, 2]),
        (lambda x: torch.func.hessian(lambda x: x.exp().sum())(x), [1, 2]),
        (lambda x: torch.autograd.functional.jacobian(torch.exp, x, True, vectorize=True), [1, 2]),
        (lambda x: x.to_sparse().neg().to_dense().cfloat().exp().abs(), [1, 2]),
        (
            lambda x: torch.vmap(torch.func.grad(lambda y: y * x[0].exp() * torch.rand(())), randomness="different")(x),
            [1, 2],
        ),
        (lambda x: torch.func.functionalize(lambda y: y.clone().exp_() * x.exp())(x), [1, 2]),
        (lambda x: x[:0].sqrt(), [0]),
    ],
)
def test_harmless_code_has_no_findings(function, at):
    report = audited(function, at)
    assert report.findings == []
    assert str(report).startswith("gradops.audit: no findings") and "gradops.verify" in str(report)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_healthy_model_has_no_findings_and_trains_to_the_same_bits(autocast):
    def train(scope):
        torch.manual_seed(0)
        layers = [nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.SiLU()]
        front, encoder = nn.Sequential(*layers), nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
        weights = [*front.parameters(), *encoder.parameters()]
        optimizer = torch.optim.Adam(weights)
        with scope:
            for _ in range(5):
                with torch.autocast("cpu", enabled=autocast):
                    y = encoder(front(torch.randn(6, 4, 10)), nn.Transformer.generate_square_subsequent_mask(6))
                    loss = F.cross_entropy(y, torch.randint(8, (6, 8))) + F.normalize(y).sigmoid().log().mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(weights, 1)
                optimizer.step()
        return weights

    audit = gradops.audit()
    assert_same(train(audit), train(contextlib.nullcontext()))
    assert audit.report.findings == []


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_ruined_weights_add_no_findings(optimizer):
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))
    optimizer = optimizer(model.parameters(), lr=0.1)
    with gradops.audit() as report:
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.zeros(3, 2)).square().sum(1).sqrt().exp().mean().backward()
            optimizer.step()
    assert model[0].weight.isnan().all()
    assert summary(report) == [("sqrt", "infinite gradient")]


def two_faults(x):
    root = x.sqrt()
    return torch.hypot(root - 1, root - 1)


def test_faults_in_series_are_told_apart_and_tabulated():
    report = audited(two_faults, [0, 1])
    lines = [line_with("hypot", two_faults), line_with("sqrt", two_faults)]
    assert [(finding.op, finding.line) for finding in report.findings] == list(
        zip(["hypot", "sqrt"], lines, strict=True)
    )
    head, *rows = str(report).splitlines()
    assert head.split() == ["where", "op", "problem", "count", "sample", "remedy"]
    assert re.match(rf"\S*test_audit.py:{lines[1]} +sqrt +infinite gradient +1 +0 +the slope of sqrt", rows[1])


def test_a_long_run_is_grouped_and_keeps_nothing():
    def living_objects():
        for _ in range(50):
            x = tensor([0.0, 1.0, -1.0], requires_grad=True)
            two_faults(x[:2]).sum().backward()
            where(x > 0, x.log(), 0).sum().backward()
        return len(gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        with gradops.audit() as report:
            warm, later = living_objects(), living_objects()
    finally:
        gc.enable()
    assert later - warm < 50
    assert [finding.count for finding in report.findings] == [100, 100, 100]


def test_a_loss_that_is_kept_does_not_keep_the_activations():
    with gradops.audit():
        hidden = torch.rand(3, requires_grad=True) * 2
        loss, storage = (hidden + 1).sum(), weakref.ref(hidden.untyped_storage())
        del hidden
        loss.backward()
    assert storage() is None


def test_backward_may_follow_the_block_and_run_again():
    x = tensor([0.0], requires_grad=True)
    with gradops.audit() as report:
        y = x.sqrt()
    x.sqrt().backward()
    assert report.findings == []
    y.backward(retain_graph=True)
    y.backward()
    assert [(finding.op, finding.count) for finding in report.findings] == [("sqrt", 1)]


def test_a_bad_value_needs_no_backward():
    with gradops.audit() as report:
        tensor([-1.0], requires_grad=True).log().exp()
    assert summary(report) == [("log", "NaN value")]


def test_the_sample_is_the_input_as_it_was():
    def overwrite(x):
        hidden = x * 1
        y = hidden.tanh()
        hidden.zero_()
        return y

    assert audited(overwrite, [10]).findings[0].sample == (10,)


def test_min_share():
    assert summary(audited(torch.tanh, [0] * 99 + [10])) == []
    assert summary(audited(torch.tanh, [0] * 99 + [10], min_share=0)) == [("tanh", "gradient saturated to 0")]
    with pytest.raises(ValueError, match=r"gradops.audit: min_share must be a number from 0 to 1, but got 5"):
        gradops.audit(min_share=5)


@pytest.mark.parametrize(
    ("dtype", "x"), [(torch.float64, 20), (torch.bfloat16, 4), (torch.float16, 5), (torch.float16, 6)]
)
def test_saturation_depends_on_the_type(dtype, x):
    assert summary(audited(torch.tanh, [x], dtype)) == [("tanh", "gradient saturated to 0")]
    assert summary(audited(torch.tanh, [x / 4], dtype)) == []


def selective_checkpoint():
    policy = checkpoint.CheckpointPolicy.MUST_SAVE
    return checkpoint.create_selective_checkpoint_contexts(lambda *args, **kwargs: policy)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selective_checkpoint}],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("backward_is_inside", [False, True])
def test_checkpoint(options, backward_is_inside):
    audit = gradops.audit()
    with audit:
        y = checkpoint.checkpoint(two_faults, tensor([0.0, 4.0], requires_grad=True), **options).sum()
    with audit if backward_is_inside else contextlib.nullcontext():
        y.backward()
    assert [(f.op, f.line, f.count) for f in audit.report.findings] == [("sqrt", line_with("sqrt", two_faults), 1)]


def test_a_custom_function_is_blamed_at_its_backward():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, grad):
            return grad / (2 * ctx.saved_tensors[0].sqrt())

    (finding,) = audited(lambda x: Root.apply(x * 2).sin(), [0]).findings
    assert (finding.op, finding.line) == ("Root", Root.backward.__code__.co_firstlineno)
    with gradops.audit() as report:
        Root.apply(tensor(0.0, requires_grad=True)).backward()
    assert summary(report) == [("Root", "infinite gradient")]


def test_a_call_that_only_one_library_can_differentiate():
    a, x = tensor(2.0, requires_grad=True), tensor(3.0, requires_grad=True)
    with gradops.audit() as report:
        (slope,) = torch.autograd.grad(torch.igamma(a, x) + F.softplus(x, threshold=1), x)
    assert slope.item() == pytest.approx(3 * math.exp(-3) + 1)
    assert report.findings == []


@pytest.mark.parametrize(
    "differentiate",
    [
        torch.func.grad,
        lambda f: lambda x: torch.func.vjp(f, x)[1](tensor(1.0)),
        lambda f: torch.func.grad(torch.func.grad(f)),
    ],
    ids=["grad", "vjp", "twice"],
)
def test_torch_func(differentiate):
    with gradops.audit() as report:
        differentiate(lambda x: (x + 10).tanh() + torch.hypot(x, x))(tensor(0.0))
    assert {("hypot", "NaN gradient"), ("tanh", "gradient saturated to 0")} == set(summary(report))


def test_nesting_threads_and_exceptions():
    def fault():
        value_and_gradients(torch.sqrt, [tensor(0.0)])

    with ThreadPoolExecutor(1) as pool, gradops.audit() as outer:
        with pytest.raises(ZeroDivisionError), gradops.audit() as inner:
            fault()
            pool.submit(fault).result()
            raise ZeroDivisionError
        fault()
    fault()
    assert [report.findings[0].count for report in (outer, inner)] == [2, 1]

    audit = gradops.audit().install()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: fault(), range(40)))
    audit.undo()
    fault()
    audit(fault)()
    assert audit.report.findings[0].count == 41


def test_either_order_with_patch():
    with gradops.audit() as report, gradops.patch(only="tanh", exact_tails=True):
        value_and_gradients(lambda x: x.tanh() + x.sigmoid(), [tensor(20.0)])
    assert summary(report) == [("sigmoid", "gradient saturated to 0")]


def test_compiled_code_runs_and_is_blamed_as_a_whole():
    torch.compiler.reset()
    report = audited(torch.compile(lambda x: x.sqrt() * 2, fullgraph=True, backend="aot_eager"), [0])
    assert summary(report) == [("CompiledFunction", "infinite gradient")]

"""The audit's first look, in C++, lets a call pass only where a closer one would find nothing."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

import gradops
from gradops import _C
from gradops._audit import hooks
from gradops._audit.digits import lost_entries
from gradops._audit.traits import SAFE_RANGE

FUNCTIONS = {
    "log_sigmoid": F.logsigmoid,
    "norm": lambda *xs: torch.stack(xs).norm(dim=0),
    "logsumexp": lambda *xs: torch.stack(xs).logsumexp(0),
    "pow": lambda x: x**1.7,
}
BINARY = ["hypot", "atan2", "norm", "div", "logaddexp", "logsumexp"]


@pytest.mark.parametrize("name", SAFE_RANGE)
def test_torch_keeps_its_digits_within_a_safe_range(name):
    torch.manual_seed(0)
    least, most = SAFE_RANGE[name]
    sizes = torch.cat(
        [
            torch.linspace(least, most, 2000)[1:],
            torch.tensor(max(least, 2.0**-110) / most).double().pow(torch.rand(2000)).mul(most).float(),
        ]
    )
    function = FUNCTIONS.get(name) or getattr(torch, name, None) or getattr(F, name)
    operands = [sizes[torch.randperm(len(sizes))] * torch.randn(len(sizes)).sign() for _ in range(1 + (name in BINARY))]

    def gradients(dtype):
        leaves = [x.to(dtype).requires_grad_() for x in operands]
        return torch.autograd.grad(function(*leaves).sum(), leaves)

    for got, truth in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        lost, counts = lost_entries(got, truth.float())
        assert counts.sum() > 1000
        assert (lost & got.isfinite()).sum() <= (2 if name in ("gelu", "silu") else 0)  # whose slopes have a root


def test_python_judges_no_node_of_a_healthy_step(monkeypatch):
    judged, judge = [], hooks._judge
    monkeypatch.setattr(hooks, "_judge", lambda record, *rest: judged.append(record.call.op) or judge(record, *rest))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    with gradops.audit() as report:
        model(torch.rand(5, 4)).exp().add(1).log().mean().backward()
        assert not judged and not report.findings
        model(torch.rand(5, 4) * 1e3).sum().backward()
    assert "tanh" in judged and [finding.op for finding in report.findings] == ["tanh"]


def test_a_sample_is_what_an_overwritten_operand_was():
    x = torch.tensor([2.0, -3.0], requires_grad=True)
    with gradops.audit() as report:
        (x + 0).sqrt_().sum().backward()
    assert [(finding.op, finding.sample) for finding in report.findings] == [("sqrt", (-3.0,))]


def test_a_finished_step_keeps_no_operand():
    with gradops.audit():
        operand = torch.rand(3)
        memory = weakref.ref(operand.untyped_storage())
        loss = (torch.ones(3, requires_grad=True) + operand).sum()
        del operand
        assert memory() is not None
        loss.backward()
    gc.collect()
    assert memory() is None and loss.grad_fn is not None


UNARY = "sqrt exp log tanh sigmoid cos acos abs relu square reciprocal expm1 log1p"
STEPS = [
    *(f"a.{name}()" for name in UNARY.split()),
    *("a * b", "a + b", "a - b", "a / b", "1 - a", "a + 1", "a * 30", "a ** 1.5", "a.clamp(min=0.5)", "a.flip(0)"),
    *("a.where(b > 0.5, 0)", "a / a.norm()", "a.softmax(0)", "a.clone().mul_(b)", "a.sum() * b", "(a + 0).exp_()"),
]


def findings_of(seed):
    rng = random.Random(seed)
    x = torch.tensor([rng.choice([0.0, 1.0, 0.3, 0.7, -2.0, 12.0, 100.0, 1e-20]) for _ in range(3)], requires_grad=True)
    values = [x]
    with gradops.audit() as report:
        for line in range(rng.randint(2, 6)):
            step = compile(rng.choice(STEPS), f"step {line}", "eval")
            values.append(eval(step, {"a": values[-1], "b": rng.choice(values)}))
        (gradient,) = torch.autograd.grad(values[-1].sum(), x, create_graph=seed % 4 == 0)
        if gradient.requires_grad:
            gradient.sum().backward()
    return sorted((x.file, x.op, x.problem, x.remedy, str(x.sample)) for x in report.findings)


def test_a_closer_look_at_every_call_finds_the_same(monkeypatch):
    seeds = range(3000)
    at_a_glance = [findings_of(seed) for seed in seeds]
    monkeypatch.setattr(_C, "glance_at_arguments", lambda *arguments: None)
    assert sum(map(bool, at_a_glance)) > len(seeds) / 4
    for seed in seeds:
        assert findings_of(seed) == at_a_glance[seed], seed


def test_a_graph_of_a_gradient_is_freed():
    with gradops.audit():
        x = torch.full((3,), 2.0, requires_grad=True)
        memory = weakref.ref(x.untyped_storage())
        torch.autograd.grad((1 / x).square().sum(), x, create_graph=True)
        del x
        _C.release_records()
    gc.collect()
    assert memory() is None


def test_arguments_that_cannot_be_read():
    endless, freed = [], torch.ones(100_000)
    endless.append(endless)
    freed.untyped_storage().resize_(0)
    with gradops.audit() as report:
        assert freed.view(-1, 2).shape == (50_000, 2)
        with pytest.raises(RecursionError):
            torch.tensor(endless)
    assert not report.findings


def test_inference_mode_drops_no_gradient():
    weight = torch.tensor([1.0, 50.0], requires_grad=True)
    with gradops.audit() as report, torch.inference_mode(), torch.enable_grad():
        weight.exp(), weight.sin()
    assert not report.findings


def test_a_nan_that_outlasts_a_rescue_has_one_origin():
    x = torch.tensor([0.5, -1.0], requires_grad=True)
    with gradops.patch(), gradops.audit() as report:
        (x.log() * x).sum().backward()
    assert [finding.op for finding in report.findings] == ["log"]


def test_an_infinite_gradient_is_no_loss_of_digits():
    x = torch.tensor([1e-20, 2.0**31], requires_grad=True)  # the second is outside the safe range
    with gradops.audit() as report:
        ((1 / x) * 1e-10).sum().backward()
    assert [finding.problem for finding in report.findings] == ["infinite gradient"]

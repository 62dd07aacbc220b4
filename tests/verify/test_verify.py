"""verify finds each kind of wrong gradient at the line that ends in an arrow, and is quiet on right ones."""

import contextlib
import itertools
import linecache
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradops


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod  # <-
    def backward(context, incoming):
        return incoming * 2.9 * context.saved_tensors[0] ** 2


class StaleSine(torch.autograd.Function):
    """Its first derivative is right."""

    @staticmethod
    def forward(context, x):
        context.slope = x.cos()
        return x.sin()

    @staticmethod  # <-
    def backward(context, incoming):
        return incoming * context.slope


class Spike(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (x > 0).to(x.dtype))
    backward = staticmethod(lambda context, incoming: incoming)  # <-


def slope_of(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


def through_layer_norm(x):
    h = F.layer_norm(x, x.shape[-1:])  # <-
    return slope_of(slope_of(h.tanh()[..., 0], x)[..., 0], x)


def detached_scale(x):
    scale = x.detach().square().mean()  # <-
    return x / scale.sqrt()


def under_no_grad(x):
    with torch.no_grad():
        gate = x.sigmoid()  # <-
    return x * gate


def forgets_create_graph(x):
    (slope,) = grad(x.sin().sum(), x, retain_graph=True)  # <-
    return x * slope


def straight_through(x):
    return x + (x.round() - x).detach()  # <-


def hooked(x):
    y = x * 2  # <-
    y.register_hook(lambda incoming: incoming / 2)
    return y


def guarded(x):
    y = 2 * x
    return torch.where(y == 0, 1.0, torch.expm1(y) / torch.where(y == 0, 1.0, y))  # <-


def overwrites_a_view(x):
    y = x.exp().clone()
    y[..., 1:] *= Cube.apply(x[..., 1:])
    return y


FAULTS = [
    (Cube.apply, "wrong backward", "Cube"),
    (overwrites_a_view, "wrong backward", "Cube"),
    (lambda x: checkpoint(Cube.apply, x.sin(), use_reentrant=False), "wrong backward", "Cube"),
    (lambda x: slope_of(StaleSine.apply(x) * x, x), "wrong backward", "StaleSine"),
    (lambda x: x * x.sum().item(), "wrong backward", "mul"),  # <-
    (detached_scale, "gradient cut off", "detach"),
    (lambda x: x * x.data, "gradient cut off", "detach"),  # <-
    (under_no_grad, "gradient cut off", "sigmoid"),
    (forgets_create_graph, "gradient cut off", "grad"),
    (straight_through, "gradient changed on purpose", "detach"),
    (Spike.apply, "gradient changed on purpose", "Spike"),
    (hooked, "gradient changed on purpose", "hook"),
]


def assert_blames(report, problem, op=None):
    (finding,) = report.findings
    assert (finding.problem, finding.op) == (problem, op or finding.op), report
    assert linecache.getline(finding.file, finding.line).rstrip().endswith("# <-"), report
    assert finding.found != pytest.approx(finding.expected, rel=1e-4, abs=0)
    return finding


def network_around(middle, device="cpu"):
    first = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 6)).to(device)
    last, x = nn.Linear(6, 3).to(device), torch.randn(32, 5, device=device)
    return (lambda: last(middle(first(x))).logsumexp(-1).mean()), [*first.parameters(), *last.parameters()]


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize(("middle", "problem", "blamed"), FAULTS)
def test_a_fault_within_a_network(device, middle, problem, blamed, is_patched):
    with gradops.patch(only=None if is_patched else ()):
        assert_blames(gradops.verify(*network_around(middle, device)), problem, blamed)


def test_the_figures_of_a_wrong_backward():
    x = torch.tensor(2.0, requires_grad=True)
    finding = assert_blames(gradops.verify(lambda: Cube.apply(x), x), "wrong backward")
    assert (abs(finding.found), abs(finding.expected)) == pytest.approx((11.6, 12))


def test_a_wrong_derivative_of_torch_and_its_cure():
    check = network_around(through_layer_norm)
    assert "gradops.patch()" in assert_blames(gradops.verify(*check), "wrong backward", "layer_norm").remedy
    with gradops.patch():
        assert not gradops.verify(*check).findings


def test_the_patch_is_not_advised_where_it_does_not_help():
    assert "patch" not in str(gradops.verify(*network_around(Cube.apply)))


@pytest.mark.parametrize(
    ("f", "at", "problem"),
    [
        (guarded, 0.0, "a guard hides a slope"),
        (lambda x: x.relu() - (-x).relu(), 0.0, "kinks that cancel"),  # <-
        (lambda x: torch.log1p(torch.exp(-x.abs())) + x.relu(), 0.0, "kinks that cancel"),  # <-
        (lambda x: torch.lgamma(x + 3) - torch.lgamma(x), 1e6, "gradient lost its digits"),  # <-
        (lambda x: 1e8 * x.tanh(), 9.5, "gradient lost its digits"),  # <-
        (lambda x: (1 - x.cos()).log(), 1e-3, "gradient lost its digits"),  # <-
    ],
)
def test_a_fault_at_one_point(f, at, problem):
    x = torch.full([3], at, requires_grad=True)

    def loss():
        y = x * 1
        y = f(y)
        return y.sum() * 3

    assert_blames(gradops.verify(loss, [x]), problem)


def by_hand_logsumexp(x):
    top = x.detach().amax(-1, keepdim=True)
    return (x - top).exp().sum(-1, keepdim=True).log() + top + x


def in_place(x):
    y = torch.zeros(32, 6, dtype=torch.float32, device=x.device)
    y[:, :3] = x[:, 3:].float().sin()
    y[:, 3:] += x[:, :3]
    return y.mul_(x.detach().sign()).relu_()


HEALTHY = [
    by_hand_logsumexp,
    in_place,
    lambda x: x.relu().relu().sort(-1).values + x.amax(0) + (0 * x).abs(),
    lambda x: x[x[:, 0] > 0] @ torch.eye(6, device=x.device),
    lambda x: x * torch.bernoulli(x.detach().sigmoid()) + torch.randn_like(x) * random.random(),
    lambda x: torch.distributions.Gamma(x.exp(), 1).rsample() + torch.distributions.Dirichlet(x.exp()).rsample(),
    lambda x: torch.fft.fft(x).abs(),
    lambda x: slope_of(x.tanh() * x.sum(), x),
    lambda x: torch.vmap(torch.func.grad(lambda row: row.softmax(0)[0]))(x),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.1)[0, 0],
    lambda x: gradops.scan(lambda h, x: (h := (h + x).tanh(), h), 0, x)[1],
    gradops.fuse(lambda x: x.sin() * x.exp()),
    torch.compile(lambda x: x.sin() * 2, backend="aot_eager"),
]


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("middle", HEALTHY)
def test_a_healthy_network(device, middle, is_patched):
    with gradops.patch(only=None if is_patched else ()):
        report = gradops.verify(*network_around(middle, device))
    assert not report.findings, report
    assert "no findings" in str(pickle.loads(pickle.dumps(report))) and "float64" in str(report)


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_model_is_left_as_it_was(seed):
    torch.manual_seed(seed)
    words, memory = nn.Embedding(9, 8, sparse=seed % 2 == 1), nn.LSTM(8, 16, batch_first=True)
    layers = nn.Sequential(
        nn.Conv1d(20, 6, 3),
        nn.BatchNorm1d(6),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.utils.parametrizations.spectral_norm(nn.Linear(7, 8)).eval(),
    )
    model, tokens = (
        nn.ModuleList([words, memory, layers, nn.TransformerEncoderLayer(8, 2, 16)]),
        torch.randint(9, (4, 20)),
    )
    generator, calls = torch.Generator(), itertools.count()

    def loss():
        next(calls)
        features = model[3](layers(memory(words(tokens))[0])).mean(1)
        return F.cross_entropy(features + torch.rand(8, generator=generator), torch.arange(4))

    loss().backward()

    def state():
        return [model.state_dict(), [x.grad for x in model.parameters()], torch.get_rng_state(), generator.get_state()]

    before, places = pickle.loads(pickle.dumps(state())), [x.data_ptr() for x in model.parameters()]
    assert not gradops.verify(loss, model.parameters()).findings
    assert_close(state(), before, rtol=0, atol=0)
    assert [x.data_ptr() for x in model.parameters()] == places and next(calls) == 6
    assert torch.get_default_dtype() == torch.float32


def test_ignore():
    check = network_around(lambda x: Cube.apply(x) + detached_scale(x))
    cube, cut = sorted(gradops.verify(*check).findings, key=lambda x: x.op)
    for ignore in (Cube, "Cube", ["wrong backward"], f"test_verify.py:{cube.line}"):
        assert [x.line for x in gradops.verify(*check, ignore=ignore).findings] == [cut.line]


CALLS = itertools.count()


def only_in_float32(x):
    assert x.dtype == torch.float32, "float32 only"
    return x


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x + next(CALLS), "two runs gave"),
        (lambda x: x + x.floor(), "jumps"),
        (lambda x: x + (x - 1).relu().pow(2) + (1 - x).detach().sqrt(), "not finite"),
        (only_in_float32, "float32 only"),
    ],
)
def test_what_it_cannot_decide_is_a_finding(f, reason):
    x = torch.ones(5, requires_grad=True)
    (finding,) = gradops.verify(lambda: f(x).sum(), x, ignore="could not decide").findings
    assert finding.problem == "could not decide" and reason in finding.remedy
    assert x.dtype == torch.float32 and (x == 1).all()


def test_a_nan_goes_to_the_audit():
    x = torch.zeros(2, requires_grad=True)
    (finding,) = gradops.verify(lambda: x.square().sum().sqrt(), x).findings
    assert (finding.op, finding.problem) == ("sqrt", "infinite gradient")


def test_a_straight_bond_angle_gets_a_cure_that_was_tried():
    u, v = torch.tensor([-1.0, 1e-4], requires_grad=True), torch.tensor([1.0, 0.0])
    (finding,) = gradops.verify(lambda: (u @ v / (u.norm() * v.norm())).acos(), u).findings
    assert finding.op == "acos" and "under which this check passes" in finding.remedy


X = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X.sum(), [X]), "must be a function"),
        ((X.sum, nn.Linear(1, 1)), "must be tensors"),
        ((X.sum, [1.0]), "dense tensors"),
        ((X.sum, []), "none of the tensors"),
        ((X.sum, X * 2), "computed from others"),
        ((X.sin, X), "one float"),
        ((lambda: X.detach().sum(), X), "no history"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"gradops.verify: .*{message}"):
        gradops.verify(*arguments)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.is_ready, self.seen = nn.Linear(4, 4), False, [0]
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("empty", torch.ones(0))

    def forward(self, x):
        if not self.is_ready:
            self.scale.resize_(4).copy_(1 / x.std(0))
            self.empty.resize_(2).zero_()
            self.is_ready = True
        self.seen.append(1)
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.layer.bias.data = self.layer.bias.data + 1
        self.zero_grad()
        return self.layer((x - self.mean) * self.scale).tanh().sum()


@pytest.mark.parametrize("fails_at", [None, 0, 1, 2, 3, 4])
def test_state_that_is_replaced_or_resized_comes_back(fails_at):
    model, x, calls = Stateful(), torch.randn(8, 4), itertools.count()
    model.layer(x).sum().backward()
    before = pickle.loads(pickle.dumps([model.state_dict(), [y.grad for y in model.parameters()]]))

    def loss():
        value = model(x)
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        return value

    with pytest.raises(KeyboardInterrupt) if fails_at is not None else contextlib.nullcontext():
        assert not gradops.verify(loss, model.parameters()).findings
    assert_close([model.state_dict(), [y.grad for y in model.parameters()]], before, rtol=0, atol=0)
    assert (model.is_ready, model.seen) == (False, [0])


def test_a_carried_state_keeps_its_type():
    cell, state = nn.GRUCell(2, 3), {"h": None}

    def loss():
        h = cell(torch.ones(2), state["h"])
        state["h"] = h.detach()
        return h.sum()

    assert "two runs" in str(gradops.verify(loss, cell.parameters())) and state["h"].dtype == torch.float32


def test_a_lazy_module_is_refused_unharmed():
    model, x = nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(4, 1)), torch.randn(5, 4)
    with pytest.raises(ValueError, match="lazy"):
        gradops.verify(lambda: model(x).sum(), model[1].parameters())
    assert model(x).isfinite().all()


def negated_by_a_hook(y):
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("loss_of", "problem"),
    [
        (lambda first, last, x: last(first(x).detach()).mean(), "gradient cut off"),
        (
            lambda first, last, x: last(torch.distributions.Normal(first(x), 1).sample()).square().mean(),
            "gradient cut off",
        ),
        (lambda first, last, x: last(x).mean(), "could not decide"),
        (
            lambda first, last, x: last(torch.FloatTensor(first(x).tolist())).square().mean(),
            "wrong backward|could not decide",
        ),
        (lambda first, last, x: last(Cube.apply(first(x))).square().mean() + 1e7, "wrong backward"),
        (lambda first, last, x: negated_by_a_hook(last(first(x)).mean()), "gradient changed on purpose"),
    ],
)
def test_it_is_never_silent_on_what_it_has_not_checked(loss_of, problem, seed):
    torch.manual_seed(seed)
    first, last, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(16, 4)
    findings = gradops.verify(lambda: loss_of(first, last, x), first.parameters()).findings
    assert findings and findings[0].problem in problem.split("|")


def test_an_optimum_autocast_and_forward_mode_are_healthy():
    w, layer, x = torch.ones(3, requires_grad=True), nn.Linear(4, 4), torch.randn(8, 4)
    assert not gradops.verify(lambda: (w - 1).square().sum(), w).findings
    assert not gradops.verify(
        lambda: torch.func.jacfwd(lambda x: layer(x).tanh())(x).square().sum(), layer.parameters()
    ).findings
    with torch.autocast("cpu"):
        assert not gradops.verify(lambda: layer(x).float().square().mean(), layer.parameters()).findings


def test_layers_that_change_their_gradients_by_design():
    model = nn.Sequential(
        nn.Embedding(5, 30, padding_idx=0), nn.utils.parametrizations.spectral_norm(nn.Linear(30, 30))
    )
    report = gradops.verify(lambda: model(torch.arange(5)).tanh().sum(), model.parameters())
    assert {x.problem for x in report.findings} == {"gradient changed on purpose"}

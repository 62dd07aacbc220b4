"""Functions, methods and modules in every mode, the backend for torch.compile, and explain."""

import concurrent.futures
import copy
import inspect
import io
import pickle

import pytest
import torch
from fusing import assert_fuses_alike, derivatives, leaves, nodes_of
from helpers import assert_same, needs_jit
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import gradops


def plain_snake(x, a):
    return x + (a * x).sin() ** 2 / (a + 1e-3)


@gradops.fuse
def snake(x, a):
    """Its own words."""
    return plain_snake(x, a)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(4, 6), nn.Parameter(torch.ones(3))

    def forward(self, x):
        a, b = self.inner(x).chunk(2, -1)
        return self.scaled(a * b.sigmoid()) + (a.cos() if self.training else 0)

    @gradops.fuse
    def scaled(self, h):
        return h * self.gain * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1)


def test_every_mode(device):
    inputs = leaves((3, 4), (4,), device=device)
    assert gradcheck(snake, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(snake, inputs, check_fwd_over_rev=True)
    assert_fuses_alike(plain_snake, inputs, order=4)
    torch.testing.assert_close(torch.vmap(snake, (0, None))(*inputs), plain_snake(*inputs))
    with torch.inference_mode():
        assert snake(*inputs).is_inference()
        torch.testing.assert_close(snake(inputs[0] * 2, inputs[1]), plain_snake(inputs[0] * 2, inputs[1]))
    assert (
        snake(torch.ones(0, 4), torch.ones(4)).shape
        == snake(torch.ones(0, 4, device="meta"), torch.ones(4, device="meta")).shape
    )


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints(device, is_reentrant, is_inside):
    def function(x, a):
        return checkpoint(snake if not is_inside else plain_snake, x * 2 + 1, a, use_reentrant=is_reentrant).sin() * x

    gradients = []
    for f in [gradops.fuse(function), lambda x, a: plain_snake(x * 2 + 1, a).sin() * x]:
        torch.manual_seed(0)
        f(*(inputs := leaves((3, 4), (4,), device=device))).sum().backward()
        gradients.append([x.grad for x in inputs])
    torch.testing.assert_close(*gradients)


def test_autocast_chooses_the_same_types(device):
    module, x = Gate().to(device), torch.randn(5, 4, device=device)

    def function(x):
        y = module(x)
        return y, (y * 2).exp().sum(), nn.functional.softplus(y.bfloat16() + 1)

    with torch.autocast(device, dtype=torch.bfloat16):
        torch.testing.assert_close(gradops.fuse(function)(x), function(x), rtol=0.05, atol=0.02)


def test_threads_share_a_function():
    inputs = [leaves((k + 1, 4), (4,)) for k in range(32)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got, given in zip(pool.map(lambda x: derivatives(snake, x), inputs), inputs, strict=True):
            assert_same(got, derivatives(snake, given))


def test_streams_and_graphs(gpu):
    x, a = (x.detach().float() for x in leaves((4096, 1024), (1024,), device=gpu))
    side = torch.cuda.Stream()

    def function(x, a):
        y = plain_snake(x, a)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = plain_snake(y, a)
        torch.cuda.current_stream().wait_stream(side)
        return z + y

    torch.testing.assert_close(gradops.fuse(function)(x, a), function(x, a))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = snake(x, a)
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close(y, plain_snake(x, a))


def test_other_ops_run_as_under_the_patch():
    def norm(x):
        return nn.functional.normalize(x, dim=0), x.logsumexp(0)

    (x,) = leaves((3,))
    assert nodes_of(*gradops.fuse(norm)(x)) == nodes_of(*gradops.patch()(norm)(x)) != nodes_of(*norm(x))
    with gradops.patch(skip="logsumexp"):
        assert nodes_of(gradops.fuse(norm)(x)[1]) == ["LogsumexpBackward0"]


def test_a_function_keeps_its_name_and_pickles():
    assert (snake.__name__, snake.__doc__) == ("snake", "Its own words.")
    assert pickle.loads(pickle.dumps(snake)) is snake
    assert b"_fuse" not in pickle.dumps([gradops.fuse(plain_snake), gradops.fuse(nn.Tanh())])
    inputs = leaves((3,), (3,))
    assert_same(pickle.loads(pickle.dumps(gradops.fuse(plain_snake)))(*inputs), snake(*inputs))


def test_a_module_shares_all_that_it_has():
    module, x = Gate(), torch.randn(5, 4)
    fused = gradops.fuse(module)
    assert isinstance(fused, Gate) and list(fused.state_dict()) == list(module.state_dict())
    assert len(nodes_of(fused(x))) < len(nodes_of(module(x)))
    for change in [module.eval, fused.train, lambda: setattr(module, "gain", nn.Parameter(x[0, :3])), fused.double]:
        change()
        torch.testing.assert_close(fused(x.to(module.gain.dtype)), module(x.to(module.gain.dtype)))
    assert len(gradops.fuse(nn.Sequential(nn.ReLU(), nn.Tanh()))[1:]) == 1


def test_a_module_keeps_its_own_names_and_may_change_its_class():
    class Own(nn.Tanh):
        _forward = _rules = explain = "its own"

    fused = gradops.fuse(Own())
    assert {fused._forward, fused._rules, fused.explain} == {"its own"} and type(fused).__name__ == "Own"
    x, lazy = torch.ones(2, 3, requires_grad=True), nn.LazyLinear(3)
    reversed_lazy = gradops.fuse(lazy, slope=lambda x: -1)
    with torch.no_grad():
        reversed_lazy(x)
    lazy.requires_grad_(False)
    for _ in range(2):
        assert torch.autograd.grad(reversed_lazy(x).sum(), x)[0].eq(-1).all() and type(lazy) is nn.Linear
    for changed in [0, 1]:
        both = [plain := nn.Linear(3, 3), gradops.fuse(plain)]
        nn.utils.parametrizations.weight_norm(both[changed])
        assert_same(both[1](x), copy.deepcopy(both[1])(x))


def test_a_fused_method_is_like_any_other():
    class Twice(nn.Module):
        @gradops.fuse
        @gradops.fuse
        def forward(self, x):
            return 2 * x.sin()

    module, x = Twice(), torch.ones(2)
    assert module.forward == module.forward != Twice().forward
    assert (module.forward.__name__, list(inspect.signature(module.forward).parameters)) == ("forward", ["x"])
    assert_same(torch.export.export(module, (x,)).module()(x), module(x))
    with pytest.raises(TypeError, match="put @classmethod above"):
        gradops.fuse(classmethod(plain_snake))


@needs_jit
def test_torchscript_gets_the_plain_code():
    with pytest.raises(TypeError, match="Fuse a function that calls the module"):
        gradops.fuse(torch.jit.script(nn.Tanh()))
    cell, x = nn.GRUCell(3, 3), torch.ones(2, 3)
    assert_same(torch.jit.script(gradops.fuse(cell))(x), cell(x))
    assert_same(torch.jit.script(gradops.fuse(plain_snake))(x, x), plain_snake(x, x))
    with pytest.raises(NotImplementedError, match="slope="):
        torch.jit.script(gradops.fuse(cell, slope=torch.cos))


def test_a_module_copies_pickles_and_exports():
    fused, x = gradops.fuse(Gate()), torch.randn(5, 4)
    for twin in [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]:
        assert twin.gain is not fused.gain and nodes_of(twin(x)) == nodes_of(fused(x))
        assert_same(twin(x), fused(x))
    for is_strict in [False, True]:
        torch.export.save(torch.export.export(fused, (x,), strict=is_strict), stored := io.BytesIO())
        torch.testing.assert_close(torch.export.load(stored).module()(x), fused(x))


@pytest.mark.parametrize("backend", ["inductor", "gradops"])
def test_within_compiled_code(device, backend):
    module, x = gradops.fuse(Gate().to(device)), torch.randn(5, 4, device=device, requires_grad=True)
    softplus = gradops.fuse(lambda x: torch.log(1 + x.exp()))

    def function(x):
        return snake(module(x), module.gain) + softplus(x[:, :3] + 200)

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(*(derivatives(f, [x], order=1) for f in (compiled, function)), rtol=1e-3, atol=1e-3)


def test_compiled_code_within():
    compiled = torch.compile(plain_snake)
    assert_fuses_alike(lambda x, a: compiled(x * 2 + 1, a) * x, leaves((3, 4), (4,)), order=1)


def test_compiled_autograd():
    def function(x, a):
        (h := x * a + 1).register_hook(lambda grad: grad * 2)
        return plain_snake(h, a)

    x, a = leaves((3, 4), (4,))
    loss = gradops.fuse(function)(x, a).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close((x.grad, a.grad), torch.autograd.grad(function(x, a).sum(), (x, a)))


def test_the_backend_differentiates_to_any_order_and_keeps_writes():
    def function(x, a):
        y = plain_snake(x, a)
        y[1:].mul_(3)
        return plain_snake(y, a)

    inputs = leaves((3, 4), (4,))
    compiled = torch.compile(function, backend="gradops", fullgraph=True)
    assert nodes_of(compiled(*inputs)).count("GradopsGraphBackward") == 2
    torch.testing.assert_close(*(derivatives(f, inputs, order=3) for f in (compiled, function)))


def test_explain_gives_the_runs_their_gradients_and_what_ended_them(capsys):
    def function(x, w):
        y = (x * w + 1).tanh() @ w
        return y.exp()

    gradops.fuse(function).explain(*leaves((3, 4), (4,)))
    assert capsys.readouterr().out.splitlines() == [
        "fused run 1",
        "  x0: float64[3, 4], x1: float64[4]",
        "  y0 = tanh(x0 * x1 + 1)",
        "  backward:",
        "    t0 = y0.grad * tanh'(value=tanh(x0 * x1 + 1))",
        "    x0.grad = t0 * x1",
        "    x1.grad = t0 * x0",
        f"ended by matmul at {__file__}:{function.__code__.co_firstlineno + 1}",
        "exp runs on its own",
    ]
    Gate().scaled.explain(torch.ones(2, 3))
    assert "rsqrt(" in capsys.readouterr().out
    gradops.fuse(lambda x: x.sqrt().cos()).explain(torch.zeros(1, requires_grad=True))
    assert "an entry is singular" in capsys.readouterr().out

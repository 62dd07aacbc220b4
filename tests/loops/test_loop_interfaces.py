"""scan and find_root among torch's other features, and on bad input."""

import concurrent.futures
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_jit
from looping import leaves, with_derivatives
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradops

spike = gradops.fuse(lambda v: (v > 0).to(v.dtype), slope=lambda v: 1 / (1 + v.abs()) ** 2)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.leak = nn.Parameter(torch.rand(3, dtype=torch.float64)), 0.3

    def forward(self, x):
        def step(state, i):
            v = self.decay.sigmoid() * state[0] + i / x.shape[1]
            return (v - self.leak * spike(v - 0.2), state[1] + v), (v.exp(), None)

        (_, total), (every, _) = gradops.scan(step, (0.0, torch.zeros_like(x[:, 0])), x, dim=1)
        return total, gradops.find_root(lambda y, a: y + self.decay * y.tanh() - a, -9.0, 9, every)


def assert_alike(wrap, device="cpu", lengths=(5,), order=1):
    model = Both().to(device)
    wrapped = wrap(model)
    for length in lengths:
        (x,) = leaves((2, length, 3), device=device)
        assert_close(*(with_derivatives(f(x), [x, model.decay], order) for f in (wrapped, model)))


@pytest.mark.parametrize("backend", ["eager", "gradops", "aot_eager", "inductor"])
def test_compile(device, backend):
    torch.compiler.reset()
    assert_alike(lambda model: torch.compile(model, backend=backend, fullgraph=True, dynamic=True), device, (5, 7))


def test_a_compiled_scan_takes_any_length_in_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: gradops.scan(lambda h, x: (h + x, h + x), 0, x)[1], backend="aot_eager", dynamic=True
    )
    for length, stance in [(5, "default"), (9, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x := torch.rand(length, 3, requires_grad=True)), x.cumsum(0))


def test_a_graph_break_in_the_step():
    torch.compiler.reset()

    def step(h, x):
        torch._dynamo.graph_break()
        return h + x, None

    assert torch.compile(lambda x: gradops.scan(step, 0, 2 * x)[0], backend="aot_eager")(torch.ones(3)) == 6


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, (x,) = Both(), leaves((2, 5, 3))
    program = torch.export.export(model, (x.detach(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    ours = [str(node.target) for node in program.graph.nodes if "gradops" in str(node.target)]
    assert ours == ["gradops._scan.default", "gradops._root.default"]
    torch.export.save(program, stored := io.BytesIO())
    (x,) = leaves((4, 5, 3))
    assert_close(*(with_derivatives(f(x), [x]) for f in (torch.export.load(stored).module(), model)))


def within(context):
    def wrap(model):
        def run(x):
            with context():
                return model(x)

        return run

    return wrap


def in_a_thread(model):
    return lambda x: concurrent.futures.ThreadPoolExecutor(1).submit(model, x).result()


@pytest.mark.parametrize(
    "wrap",
    [
        gradops.fuse,
        in_a_thread,
        pytest.param(lambda model: torch.jit.trace(model, leaves((2, 5, 3))), marks=needs_jit),
        within(gradops.patch),
        within(gradops.audit),
        within(lambda: torch.autocast("cpu")),
        within(lambda: FlopCounterMode(display=False)),
        within(lambda: torch.device("cpu")),
        within(torch.autograd.graph.save_on_cpu),
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    ],
)
def test_other_features(wrap):
    assert_alike(wrap, order=2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, (x,) = Both(), leaves((2, 5, 3))
    assert_close(within(mode)(model)(x), model(x))


def test_compiled_autograd():
    torch.compiler.reset()
    model, (x,) = Both(), leaves((2, 5, 3))
    wanted = torch.autograd.grad(model(x)[1].square().sum(), x)[0]
    loss = model(x)[1].square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close(x.grad, wanted)


def test_a_cuda_graph(gpu):
    model, (x,) = Both().to(gpu), leaves((2, 5, 3), device=gpu)
    wanted = [y.detach() for y in model(x)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        got = model(x)
    graph.replay()
    assert_close(got, wanted)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, grad: -grad)


class Doubled(Reverse):
    forward = staticmethod(lambda context, x: 2 * x)


COUNT = torch.zeros(())


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda h: h.cumsum(0), "calls cumsum, which is not among"),
        (lambda h: h - h.mean(), "calls mean"),
        (lambda h: h @ torch.eye(3), "calls matmul"),
        (lambda h: F.layer_norm(h, [3]), "calls layer_norm"),
        (lambda h: h[0], "calls select"),
        (lambda h: torch.cat([h, h]), "calls cat"),
        (lambda h: h.add_(1), "calls add_, which writes"),
        (lambda h: h + COUNT.add_(1), "calls add_, which writes"),
        (lambda h: h + torch.randn(3), "calls randn, which draws"),
        (lambda h: h + torch.rand_like(h), "calls rand_like, which draws"),
        (lambda h: F.dropout(h), "calls dropout, which draws"),
        (lambda h: h.long(), "cannot run with these types"),
        (lambda h: h * 1j, "cannot run with these types"),
        (lambda h: h * torch.ones(3, dtype=torch.cfloat), "cannot run with these types"),
        (lambda h: h + torch.ones(4), "broadcast"),
        (lambda h: h.requires_grad and h.register_hook(torch.neg) and h, "registers a hook"),
        (lambda h: torch.autograd.grad(h * h, h, h)[0], "backward pass"),
        (lambda h: torch.distributions.Normal(h, 1, validate_args=True).mean, "validate_args"),
        (Reverse.apply, "autograd.Function"),
        (Doubled.apply, "autograd.Function"),
        (torch.no_grad()(torch.sin), "no_grad"),
        (gradops.fuse(torch.sin, backward=lambda grad, x: grad), "backward="),
        (lambda h: gradops.find_root(lambda x: x - h, 0, 1), "cannot be nested"),
        (lambda h: gradops.find_root(lambda x, a: x - a, 0, 1, h), "_root|nested"),
        (lambda h: "text", "must be a tensor|must return one tensor"),
    ],
)
def test_what_a_loop_cannot_run_is_named(f, message):
    x = torch.ones(4, 3, requires_grad=True)
    calls = [
        lambda: gradops.scan(lambda h, x: (f(h), x), x[0], x),
        lambda: gradops.find_root(lambda h, _: f(h), 0, 1, x[0]),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, TypeError), match=f"gradops.(scan|find_root).*({message})"):
            call()
    assert COUNT == 0 and (x + 1).sum() == 24


def add(h, *slices):
    return h + sum(slices), h


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradops.scan(3, 0, X), "step must be a function"),
        (lambda: gradops.scan(lambda h, x: (h if x > 0 else x, x), 0, X[0]), "needs the entries"),
        (lambda: gradops.scan(lambda h, t: (h, t > 0), 0, torch.tensor([2**60])), "an integer is beyond"),
        (lambda: gradops.scan(add, 0), "one or more inputs"),
        (lambda: gradops.scan(add, 0, [X]), "must be a tensor"),
        (lambda: gradops.scan(add, "0", X), "the state, unless it is a number, must be a tensor"),
        (lambda: gradops.scan(add, 0, X, dim=2), "dim is 2"),
        (lambda: gradops.scan(add, 0, X, dim=0.5), "dim must be an integer"),
        (lambda: gradops.scan(add, 0, X[0, 0]), "has 0 dimensions"),
        (lambda: gradops.scan(add, 0, X, X[:3]), "one length"),
        (lambda: gradops.scan(add, 0, X, X[:, :2]), "broadcast"),
        (lambda: gradops.scan(add, 0, X, X.to("meta")), "device"),
        (lambda: gradops.scan(add, 0, X.to_sparse()), "dense"),
        (lambda: gradops.scan(lambda h, x: h + x, 0, X), "two things"),
        (lambda: gradops.scan(lambda h, x: ((h, x), x), 0, X), "a state like"),
        (lambda: gradops.scan(lambda h, x: (h, x), torch.ones(2), X), "broadcast"),
        (lambda: gradops.scan(lambda h, x: (h, h), torch.ones(()), X, dim=1), "a stacked output has 1"),
        (lambda: gradops.find_root(None, 0, 1), "f must be a function"),
        (lambda: gradops.find_root(torch.sin, "0", 1), "low must be"),
        (lambda: gradops.find_root(lambda x: x > 0, 0, 1), "must return floats"),
        (lambda: gradops.find_root(torch.sub, X, X[:3], X), "broadcast"),
        (lambda: torch.ops.gradops._scan([X], [], "v1 t; return $0:float32", "s", 0, False), "roles"),
        (lambda: torch.ops.gradops._scan([X], [], "v1 t; return $0:float32", "x", -1, False), "no dimension"),
        (lambda: torch.ops.gradops._root([X, X], [], "v1 tt; sin 0 $1; return $2:float32"), "two bounds"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError), match=f"gradops.(scan|find_root).*{message}"):
        call()


def test_freed_storage():
    (freed := X.clone()).untyped_storage().resize_(0)
    for call in (lambda: gradops.scan(add, 0, freed), lambda: gradops.find_root(lambda x: x - freed, 0, 9)):
        with pytest.raises(RuntimeError, match=r"gradops\..* It was freed"):
            call()


def test_a_placeholder_that_escapes_is_loud():
    kept = []
    gradops.scan(lambda h, x: (kept.append(x) or h, None), 0, X)
    with pytest.raises(RuntimeError, match="no entries"):
        kept[0] + 1
    with pytest.raises(RuntimeError, match="earlier call"):
        gradops.scan(lambda h, x: (h + kept[0], None), 0, X)

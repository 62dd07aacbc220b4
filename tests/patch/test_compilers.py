"""patch() under torch.compile, torch.export and TorchScript."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, needs_jit, ran_on_gradops, value_and_gradients
from patching import SLOPE_OF_TANH_AT_10, STOCK, block, leaf
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import gradops


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def test_compiled_code_follows_the_patch_in_force():
    function = compiled(lambda x: x.tanh())
    slopes = []
    for scope in [
        STOCK,
        gradops.patch(exact_tails=True),
        gradops.patch(skip="tanh"),
        gradops.patch(only="tanh", exact_tails=True),
        STOCK,
    ]:
        with scope:
            slopes.append(value_and_gradients(function, [leaf(10)])[1].item())
    assert slopes == pytest.approx([0, SLOPE_OF_TANH_AT_10, 0, SLOPE_OF_TANH_AT_10, 0], rel=1e-6, abs=0)


def spellings(x):
    """A negative entry gets a NaN gradient unless every root is routed."""
    masked = [x**0.5, x.clone().sqrt_(), 2 / x.sqrt(), 2 ** torch.sqrt(input=x), F.mish(x.sqrt().clone(), True)]
    pooled = (
        F.lp_pool1d(x[None], 1.5, 1)[0] + F.normalize(x, p=1, dim=0) + F.normalize(x, 2, 0) * x.norm() + x.logsumexp(0)
    )
    recomputed = checkpoint(lambda x: F.tanhshrink(x.sqrt()), x, use_reentrant=False)
    return torch.where(x > 0, 1 - sum(masked) + pooled + recomputed, 0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile_gives_the_eager_result(backend):
    with gradops.patch():
        got, expected = (value_and_gradients(f, [leaf(10, -9)]) for f in (compiled(spellings, backend), spellings))
    torch.testing.assert_close(got, expected)
    assert got[1].isfinite().all()


def with_block(x):
    with gradops.patch(only="tanh", exact_tails=True):
        return x.tanh()


@pytest.mark.parametrize("function", [with_block, gradops.patch(exact_tails=True)(block)], ids=["block", "decorator"])
def test_a_patch_within_compiled_code(function):
    slope = value_and_gradients(compiled(function), [leaf(10)])[1]
    assert slope.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-5)


def test_a_graph_break_within_a_block():
    def function(x):
        with gradops.patch(exact_tails=True):
            y = x * 1
            torch._dynamo.graph_break()
            return y.tanh()

    torch.compiler.reset()
    slope = value_and_gradients(torch.compile(function, backend="aot_eager"), [leaf(10)])[1]
    assert slope.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


def test_a_custom_function_in_compiled_code():
    class Shrink(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.tanhshrink(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].tanh() ** 2

    with gradops.patch():
        got = value_and_gradients(compiled(lambda x: Shrink.apply(x)), [leaf(0.5)])
    torch.testing.assert_close(got, value_and_gradients(F.tanhshrink, [leaf(0.5)]))


@pytest.mark.filterwarnings("ignore")
@needs_jit
def test_a_trace_is_the_same_with_and_without_gradients():
    with gradops.patch(exact_tails=True):
        traced = torch.jit.trace(lambda x: x.tanh(), leaf(1), check_trace=True)
    assert value_and_gradients(traced, [leaf(10)])[1].item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    with gradops.patch(exact_tails=True):
        program = torch.export.export(nn.Sequential(nn.Tanh()), (torch.ones(1),), strict=strict)
    assert value_and_gradients(program.module(), [leaf(10)])[1].item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


def gradops_calls(graph):
    return [str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("gradops")]


class Spellings(nn.Module):
    def forward(self, x):
        roots = torch.special.expit(x).arcsin() + x.clone().sqrt_() + F.logsigmoid(x) + 2 / x + x * x.shape[0]
        return roots + torch.linalg.norm(x) + torch.linalg.inv(x[:, :, :3]).det().sum() + F.normalize(x)


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_every_spelling(strict):
    x, larger = torch.rand(4, 3, 5, dtype=torch.float64), torch.rand(6, 3, 5, dtype=torch.float64)
    with gradops.patch():
        program = torch.export.export(Spellings(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
        expected = value_and_gradients(Spellings(), [larger])
    assert gradops_calls(program.graph) == [
        *["_sigmoid_from_output", "asin", "_sqrt_from_output", "log_sigmoid", "_reciprocal_from_output", "_along"],
        *["_matrices_inv", "_matrices_lu", "_matrices_det", "_along"],
    ]
    torch.testing.assert_close(value_and_gradients(program.module(), [larger]), expected)
    assert gradops_calls(torch.export.export(Spellings(), (x,), strict=strict).graph) == []


def test_a_buffer_and_symbolic_numbers():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = nn.Buffer(torch.full((3,), 2.0))

        def forward(self, x, number):
            return (x * self.factor / x.shape[0]).clamp(max=x.shape[0]) ** number + F.leaky_relu(x, number / 9)

    torch.compiler.reset()
    module = torch.compile(Scale(), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, number in [(4, 2.5), (5, 1.5)]:
        x = torch.rand(rows, 3)
        with gradops.patch():
            got = value_and_gradients(lambda x, number=number: module(x, number), [x])
        torch.testing.assert_close(got, value_and_gradients(lambda x, number=number: Scale()(x, number), [x]))


@pytest.mark.parametrize("expression", [lambda x: F.softplus(x, beta=0), lambda x: x.polygamma(201)])
def test_an_option_that_gradops_refuses_compiles_as_in_torch(expression):
    with gradops.patch():
        got = compiled(expression)(leaf(80))
    assert_same(got, expression(leaf(80)))


CACHED = """
import contextlib, sys, torch
function = torch.compile(lambda x: torch.where(x > 0, x.sqrt(), 3 * x), fullgraph=True)
def slope(scope):
    x = torch.tensor(-4.0, requires_grad=True)
    with scope:
        return torch.autograd.grad(function(x), x)[0].item()
before = slope(contextlib.nullcontext())
import gradops
print(before, slope(gradops.patch()), slope(gradops.patch(skip="sqrt")), slope(contextlib.nullcontext()))
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_the_caches_in_memory_and_on_disk_follow_the_patch(tmp_path):
    runs = [assert_runs(CACHED, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).splitlines() for _ in range(2)]
    assert runs == [["nan 3.0 nan nan", "0"], ["nan 3.0 nan nan", "3"]]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_first_patch_may_be_within_compiled_code(backend):
    script = """
import sys, torch, gradops
@torch.compile(fullgraph=True, backend=sys.argv[1])
def function(x):
    with gradops.patch():
        root = x[0].sqrt()
    return 0 * (root + x[1].sqrt())
x = torch.zeros(2, requires_grad=True)
print(*torch.autograd.grad(function(x), x)[0].tolist())
"""
    assert assert_runs(script, backend).split() == ["0.0", "nan"]


@pytest.mark.filterwarnings("ignore")
@needs_jit
def test_torchscript_reads_a_function_that_the_patch_has_replaced():
    def unit(x):
        return F.normalize(F.softsign(x), dim=0)

    with gradops.patch():
        torch.testing.assert_close(torch.jit.script(unit)(leaf(3, 1)), torch.tensor([3, 2]) / 13**0.5)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_matrices_of_any_size(strict):
    class Algebra(nn.Module):
        def forward(self, a):
            return torch.linalg.inv(a) * a.det() + torch.linalg.cholesky(a)

    size, large = torch.export.Dim("size", min=2, max=64), torch.eye(20) + 0.01
    with gradops.patch():
        program = torch.export.export(Algebra(), (torch.eye(3),), dynamic_shapes=[{0: size, 1: size}], strict=strict)
    torch.testing.assert_close(program.module()(large), Algebra()(large))


@pytest.mark.filterwarnings("ignore")
@needs_jit
@pytest.mark.parametrize("function", [lambda x: x.norm(), lambda x: x.logsumexp(0), lambda x: F.normalize(x, dim=1)])
def test_a_trace_takes_tensors_of_any_rank(function):
    with gradops.patch():
        traced = torch.jit.trace(function, torch.rand(2, 2))
    x = torch.rand(2, 3, 4, requires_grad=True)
    assert ran_on_gradops(traced(x))
    torch.testing.assert_close(traced(x), function(x))


def test_fx_records_a_replaced_function_as_torch_would():
    with gradops.patch():
        traced = torch.fx.symbolic_trace(lambda x, p: F.normalize(x, p))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [F.normalize]


def test_a_compiler_keeps_the_cross_product_that_it_can_fuse():
    def graph_under(scope):
        with scope:
            return str(torch.export.export(Cross(), (leaf(1, 2, 3),)).graph)

    class Cross(nn.Module):
        def forward(self, x):
            return torch.linalg.cross(x, x.flip(0))

    assert "gradops" not in graph_under(gradops.patch())
    assert "gradops" in graph_under(gradops.patch(only="cross"))


@pytest.mark.filterwarnings("ignore")
@needs_jit
def test_torchscript_takes_the_registered_ops():
    def activation(x):
        return torch.ops.gradops.pow(torch.ops.gradops.softplus(x, 2.0), 3)

    x = leaf(-30, 1)
    assert_same(value_and_gradients(torch.jit.script(activation), [x]), value_and_gradients(activation, [x]))


def saved_bytes(step):
    storages = {}

    def keep(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        step()
    return sum(storages.values())


SAVING = {
    "attention": (lambda q: torch.matmul(q, q.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(q), (2, 4, 128, 16)),
    "a loss in float32": (lambda x: F.cross_entropy(x.float(), torch.arange(64, device=x.device) % 10), (64, 512)),
    "one of few classes": (lambda x: F.cross_entropy(x.float(), torch.arange(640, device=x.device) % 10), (640, 10)),
    "distances": (lambda x: (x[:, None] - x).norm(dim=-1).sum(), (100, 3)),
}


@pytest.mark.parametrize("name", SAVING)
def test_compiled_code_saves_no_more(device, name):
    function, shape = compiled(SAVING[name][0], "inductor"), SAVING[name][1]
    x = torch.randn(shape, device=device).to(torch.float32 if name == "attention" else torch.bfloat16).requires_grad_()
    assert saved_bytes(gradops.patch()(lambda: function(x))) <= 1.1 * saved_bytes(lambda: function(x))


@pytest.mark.parametrize(
    ("function", "longest"),
    [(F.softmax, 16), (F.log_softmax, 16), (torch.logsumexp, 16), (F.normalize, 4), (torch.norm, 4)],
)
def test_a_compiler_gets_torchs_op_for_long_rows(function, longest):
    def is_routed(length, **options):
        graphs = []
        backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
        with gradops.patch(**options):
            compiled(lambda x: function(x, dim=-1), backend)(torch.randn(5, length))
        return "gradops._rows" in graphs[0].code

    assert [is_routed(longest), is_routed(longest + 1), is_routed(17, exact_tails=True)] == [True, False, True]


@pytest.mark.parametrize("function", [F.normalize, lambda x, dim: F.cosine_similarity(x, x.flip(0), dim)])
def test_a_compiler_gets_no_step_of_ours_within_a_long_norm(function):
    graphs, x = [], torch.randn(5, 40, requires_grad=True)
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    expected = value_and_gradients(lambda x: function(x, dim=-1), [x])
    with gradops.patch():
        got = value_and_gradients(compiled(lambda x: function(x, dim=-1), backend), [x])
    torch.testing.assert_close(got, expected)
    assert len(graphs) == 2 and not any("gradops" in graph.code for graph in graphs)

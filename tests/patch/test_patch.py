"""patch(): conventions, scopes, threads, checkpointing and the compilers. test_patch_judges.py sweeps the spellings."""

import contextlib
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, fake_cuda_autocast, ran_on_gradops, value_and_gradients
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import gradops

SLOPE_OF_TANH_AT_10 = 1 / math.cosh(10) ** 2
SQRT = torch.sqrt
STOCK = contextlib.nullcontext()


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def routed():
    """Which of three ops go to gradops just now."""
    return [name for name in ["sqrt", "tanh", "remainder"] if ran_on_gradops(CALLS[name](leaf(1.0)))]


CALLS = {"sqrt": torch.sqrt, "tanh": torch.tanh, "remainder": lambda x: x % 2}
ALL = list(CALLS)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture(autouse=True)
def _leaves_no_trace():
    before = threading.Thread.start, distributions.Beta.rsample, torch.overrides._get_current_function_mode_stack()
    yield
    assert before == (
        threading.Thread.start,
        distributions.Beta.rsample,
        torch.overrides._get_current_function_mode_stack(),
    )


def function_of(expression):
    np = pytest.importorskip("numpy") if "np." in expression else None
    return eval(f"lambda x: {expression}", {"torch": torch, "nn": nn, "F": F, "np": np, "Picky": Picky, "sqrt": SQRT})


@pytest.mark.parametrize(
    "root",
    [
        "sqrt(x)",  # imported before the patch began
        "x.sqrt()",
        "x ** 0.5",
        "x ** np.float32(0.5)",
        "x.pow(exponent=0.5)",
        "torch.sqrt(input=x)",
        "torch.sqrt(x=x)",
        "torch.sqrt(x, out=None)",
        "x.clone().sqrt_()",
        "x.clone().__ipow__(0.5)",
        "x.clone()[:].sqrt_()",
        "1 / x.rsqrt()",
        "torch.div(x1=x, x2=x.sqrt(), rounding_mode=None)",
        "torch.vmap(lambda row: row.clone().sqrt_())(x)",
    ],
)
def test_an_unselected_root_has_a_clean_gradient(root):
    with gradops.patch():
        _, gradient = value_and_gradients(function_of(f"torch.where(x > 0, {root}, 3 * x)"), [leaf(-9, 0, 16)])
    assert gradient.tolist() == pytest.approx([3, 3, 0.125])


@pytest.mark.parametrize("tanh", ["nn.Tanh()(x)", "F.tanh(x)", "x.clone().tanh_()", "torch.tanh_(x + 0)"])
@pytest.mark.parametrize("mode", ["reverse", "forward", "func.grad", "func.jvp"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saturated_slope_in_every_mode(tanh, mode):
    function, x, one = function_of(tanh), torch.tensor(10.0), torch.tensor(1.0)
    forward_ad = torch.autograd.forward_ad
    with gradops.patch(exact_tails=True):
        if mode == "forward":
            with forward_ad.dual_level():
                slope = forward_ad.unpack_dual(function(forward_ad.make_dual(x, one))).tangent
        elif mode == "reverse":
            slope = value_and_gradients(function, [x])[1]
        else:
            slope = torch.func.grad(function)(x) if mode == "func.grad" else torch.func.jvp(function, (x,), (one,))[1]
    assert slope.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        "F.softplus(x * 30, beta=2)",
        "F.softplus(x, 1, 40)",
        "nn.Mish(inplace=True)(x.clone())",
        "nn.SiLU(inplace=True)(x.clone())",
        "torch.special.logit(x, eps=0.3)",
        "x.clone().logit_(0.3)",
        "torch.xlogy(self=2, other=x)",
        "F.normalize(x * 1e-12, dim=0)",
        "F.normalize(x, dim=(0, 1))",
        "x.float().norm(dtype=torch.float64)",
        "torch.linalg.vector_norm(x, axis=[], keepdims=True)",
        "torch.special.logsumexp(x, (0, 1))",
        "nn.PReLU(3).double()(x)",
        "nn.LPPool1d(2, 2)(x)",
        "nn.Tanhshrink()(x)",
        "F.gumbel_softmax(x)",
        "F.smooth_l1_loss(x, x[0].detach(), beta=0.2)",
        "F.smooth_l1_loss(x, x.detach().flip(0), size_average=False)",
        "F.normalize(x, p=3)",
        "F.normalize(x, eps=2.0)",
        "torch.pow(self=2, exponent=x)",
        "torch.clamp(x, max=x.flip(0) + 0.01)",
        "x * torch.arange(3)",
        "x / (x > 0)",
        "x.float() * x[0, 0]",
        "x.clone().mul_(x.float())",
        "torch.cross(x[:2], x[1:])",
        "torch.linalg.solve(A=x, B=x[0])",
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_routed_calls_agree_with_torch(expression):
    def outcome(scope):
        torch.manual_seed(0)
        x = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
        with scope:
            y = function_of(expression)(x)
        return ran_on_gradops(y), [y, *torch.autograd.grad(y, x, torch.rand_like(y))]

    was_routed, got = outcome(gradops.patch())
    assert was_routed
    torch.testing.assert_close(got, outcome(STOCK)[1])


class Plain(torch.Tensor):
    pass


class Picky(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert getattr(func, "namespace", "") != "gradops"
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.sqrt(x.detach(), out=torch.empty(3, 3))",
        "torch.div(x, 0.3, rounding_mode='floor')",
        "(x * 9).long() ** 2",
        "F.relu((x * 9).int())",
        "(x * 9).long() << 2",
        "x.cfloat().sqrt()",
        "x.__rpow__(1j)",
        "x.to_sparse().sqrt().to_dense()",
        "torch.nested.as_nested_tensor([x, x[1:]]).tanh().unbind()[1]",
        "x.to_sparse_csr().sqrt().to_dense()",
        "x.as_subclass(Picky).tanh()",
        "F.softplus(x, threshold=0.5)",
        "F.softplus(x, beta=0)",
        "x.logit(0.7)",
        "x.norm(1)",
        "torch.linalg.norm(x, 2)",
        "torch.norm(x, 'nuc')",
        "torch.polygamma(201, x + 80)",
        "F.relu(x - 0.5, inplace=True)",
        "x.clone().div_(3)",
        "torch.cross(x, x.T)",
        "torch.linalg.solve(x, x.T, left=False)",
        "x + x - (-x).tril()",
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_calls_that_are_left_to_torch(expression):
    function, x = function_of(expression), torch.rand(3, 3, requires_grad=True)
    with gradops.patch(skip="mul"):
        got = function(x)
    assert not ran_on_gradops(got)
    assert_same(got, function(x))


@pytest.mark.parametrize(
    "expression",
    [
        "x.sqrt_()",
        "x[0].clone().mul_(x)",
        "x[:1].clone().expand(3, 3).exp_()",
        "x.long().mul_(x)",
        "x ** 'two'",
        "x * x[0, :2]",
        "x.clamp()",
        "F.prelu(x, x[0, :2])",
        "F.gelu(x, approximate='fast')",
        "F.smooth_l1_loss(x, x, beta=-1.0)",
        "x[None].trace()",
        "x.norm(dtype=torch.float16)",
        "x.norm(dim=(0, 0))",
        "torch.linalg.norm(x[0], 'fro')",
        "torch.linalg.inv(x * 0)",
        "torch.linalg.cholesky(-x)",
        "torch.linalg.solve(x, x.double())",
    ],
)
def test_bad_calls_raise_as_in_torch(expression):
    x, errors = torch.rand(3, 3, requires_grad=True), []
    for scope in [STOCK, gradops.patch()]:
        with scope, pytest.raises((RuntimeError, TypeError)) as error:
            function_of(expression)(x)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "name",
    [
        "mul",
        "div",
        "remainder",
        "pow",
        "hypot",
        "atan2",
        "logaddexp",
        "copysign",
        "ldexp",
        "igamma",
        "xlogy",
        "clamp_min",
        "smooth_l1_loss",
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_mixed_types_promote_as_in_torch(name):
    function = getattr(torch, name, None) or getattr(F, name)
    types = [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    operands = [2, 0.5, *(torch.ones(shape, dtype=dtype) for shape in [(), (2,)] for dtype in types)]
    for x, y in itertools.product(operands, repeat=2):
        try:
            expected = function(x, y)
        except (RuntimeError, TypeError, AttributeError):
            continue
        with gradops.patch():
            torch.testing.assert_close(function(x, y), expected, msg=lambda text: f"{x!r}, {y!r}: {text}")  # noqa: B023


def test_the_reductions_at_their_edges():
    with gradops.patch():
        assert value_and_gradients(lambda x: F.normalize(x, dim=0), [leaf(0)])[1].item() == pytest.approx(1e12)
        in_half = value_and_gradients(lambda x: F.normalize(x, dim=0), [leaf(0, 0, dtype=torch.float16)])
        assert_same(in_half, [torch.zeros(2, dtype=torch.float16)] * 2)
        assert_same(value_and_gradients(lambda x: F.normalize(x, dim=0, eps=0.5), [leaf(0)])[1], torch.tensor([2.0]))
        assert_same(F.normalize(leaf(0, 6e4, 0, dtype=torch.float16), dim=0).tolist(), [0.0, 1.0, 0.0])
        assert torch.linalg.norm(leaf(3e30, 4e30)).item() == pytest.approx(5e30)
        masked = value_and_gradients(lambda x: x.logsumexp(1)[1], [leaf([-math.inf] * 2, [0, 0])])[1]
    assert masked.tolist() == [[0, 0], [0.5, 0.5]]


def test_a_plain_subclass_is_routed_and_keeps_its_class():
    with gradops.patch():
        y = leaf(10).as_subclass(Plain).tanh()
    assert type(y) is Plain and ran_on_gradops(y)


def test_in_place_ops_write_through_views_and_keep_the_layout():
    x = torch.full((2, 3, 4, 5), 10.0, requires_grad=True)
    base = x.clone(memory_format=torch.channels_last)
    with gradops.patch(exact_tails=True):
        view = base[0]
        assert view.tanh_() is view
        assert base.sigmoid().stride() == base.stride() != x.stride()
    base.sum().backward()
    assert_same(base.detach()[:, 0, 0, 0], torch.tensor([1.0, 10.0]))
    assert x.grad[:, 0, 0, 0].tolist() == pytest.approx([SLOPE_OF_TANH_AT_10, 1], rel=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        "2 / x",
        "2**x",
        "x**2",
        "x.square()",
        "x.clone().exp_()",
        "F.smooth_l1_loss(x, x)",
        "F.softsign(x)",
        "x.norm()",
        "torch.norm(x, dim=1)",
        "torch.linalg.norm(x)",
        "torch.linalg.matrix_norm(x)",
        "x.norm(dtype=x.dtype)",
        "F.normalize(x)",
        "x.logsumexp(1)",
        "x.logit(0.1)",
    ],
)
def test_types_under_cuda_autocast_without_a_gpu(expression, monkeypatch):
    monkeypatch.setattr(gradops._routes, "_DEVICES", ("cuda",))
    with fake_cuda_autocast():
        function, x = function_of(expression), torch.empty(2, 4, dtype=torch.float16, device="cuda")
        with gradops.patch():
            got = function(x)
        assert got.dtype == function(x).dtype


def test_only_and_skip():
    for options, expected in [
        ({}, ALL),
        ({"only": "sqrt"}, ["sqrt"]),
        ({"only": ["tanh", "mod"]}, ["tanh", "remainder"]),
        ({"only": ["power", "expit", "inverse"]}, []),
        ({"only": ()}, []),
        ({"skip": {"remainder"}}, ["sqrt", "tanh"]),
        ({"only": iter(["sqrt", "tanh"]), "skip": "tanh"}, ["sqrt"]),
    ]:
        with gradops.patch(**options):
            assert routed() == expected


def test_bad_options():
    with pytest.raises(ValueError, match=r"gradops.patch: only names 'sqr'.*did you mean 'sqrt'"):
        gradops.patch(only=["sqr"])
    with pytest.raises(ValueError, match=r"gradops.patch: skip names 'conv2d'.*it routes abs, acos"):
        gradops.patch(skip="conv2d")
    with pytest.raises(TypeError, match=r"gradops.patch: only takes names"):
        gradops.patch(only=[torch.sqrt])
    with pytest.raises(TypeError, match=r"gradops.patch: skip must be a name or several"):
        gradops.patch(skip=3)
    with pytest.raises(TypeError, match=r"gradops.patch: can decorate only"):
        gradops.patch()(nn.Tanh)


def test_the_innermost_block_decides_and_an_exception_restores():
    outer = gradops.patch(skip="sqrt")
    with outer:
        with pytest.raises(ZeroDivisionError), gradops.patch(only="sqrt"):
            assert routed() == ["sqrt"]
            with outer:
                assert routed() == ["tanh", "remainder"]
            raise ZeroDivisionError
        assert routed() == ["tanh", "remainder"]
    assert routed() == []


def test_decorator():
    @gradops.patch(only="tanh")
    def recurse(depth):
        """Its docstring."""
        return recurse(depth - 1) + routed() if depth else []

    @gradops.patch()
    def generate():
        yield routed()

    assert (recurse(2), recurse.__doc__) == (["tanh", "tanh"], "Its docstring.")
    assert [(inside, routed()) for inside in generate()] == [(ALL, [])]


def test_other_modes_may_begin_and_end_around_it():
    patch = gradops.patch()
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode():
        patch.install()
        assert torch.ones(1).is_meta and routed() == ALL
    torch.set_default_device("cpu")
    with gradops.patch(only="sqrt"):
        torch.set_default_device(None)
    assert routed() == ALL
    patch.undo()
    assert routed() == []


def test_threads_keep_their_own_blocks():
    shared, barrier = gradops.patch(), threading.Barrier(4, timeout=60)

    def work(scope):
        seen = set()
        for _ in range(20):
            with scope:
                barrier.wait()
                seen.add((*routed(), ran_on_gradops(distributions.Beta(leaf(1), 1).rsample())))
                barrier.wait()
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(work, [shared, shared, gradops.patch(only="sqrt"), STOCK]))
    assert seen == [{(*ALL, True)}, {(*ALL, True)}, {("sqrt", False)}, {(False,)}]


def test_a_compilation_in_another_thread_changes_nothing(monkeypatch):
    with gradops.patch():
        monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True, raising=False)  # shared, before torch 2.16
    assert not ran_on_gradops(distributions.Beta(leaf(1), 1).rsample())
    assert not hasattr(distributions.Beta.rsample, "__wrapped__")


def test_a_block_cannot_end_in_another_thread():
    with gradops.patch() as patch, pytest.raises(RuntimeError, match="must end in the thread in which it began"):
        in_thread(lambda: patch.__exit__(None, None, None))


def test_the_whole_process_and_its_undo():
    first = gradops.patch().install()
    with ThreadPoolExecutor(1) as pool:
        assert routed() == pool.submit(routed).result() == ALL
        with gradops.patch(only="tanh"):
            second = gradops.patch(only="sqrt").install()
            assert (routed(), pool.submit(routed).result()) == (["tanh"], ["sqrt"])
        assert routed() == ["sqrt"]
        pool.submit(second.undo).result()
        assert routed() == ALL
        first.undo()
        first.undo()
        assert routed() == pool.submit(routed).result() == in_thread(routed) == []


@pytest.mark.parametrize("name", ["Gamma", "Chi2", "Beta", "Dirichlet", "StudentT"])
def test_rsample(name):
    def draw_and_derivatives(family):
        torch.manual_seed(0)
        a = leaf(0.7, 2.5, dtype=torch.float64)
        draw = getattr(family, name)(*([a, 2.0] if name in ("Gamma", "Beta") else [a])).rsample((3,))
        (slope,) = torch.autograd.grad(draw[:, 0].sum(), a, create_graph=True)
        return draw, slope, *torch.autograd.grad(slope.sum(), a)

    with gradops.patch():
        got = draw_and_derivatives(distributions)
    torch.testing.assert_close(got, draw_and_derivatives(gradops.distributions), rtol=1e-13, atol=0)


def test_a_draw_with_no_distribution():
    a = leaf(0.7, 2.5)
    with gradops.patch():
        draw = torch._standard_gamma(a)
    assert_same(torch.autograd.grad(draw.sum(), a)[0], gradops.gamma_implicit_grad(a, draw).detach())


def block(x):
    return (2 * x.tanh()).exp().log() / 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_is_patched", [False, True])
@pytest.mark.parametrize("forward_is_patched", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_recomputes_as_it_computed(reentrant, forward_is_patched, backward_is_patched):
    x = leaf(10)
    with gradops.patch(exact_tails=True) if forward_is_patched else STOCK:
        y = checkpoint(lambda x: checkpoint(block, x * 1, use_reentrant=reentrant), x, use_reentrant=reentrant)
    with gradops.patch(exact_tails=True) if backward_is_patched else STOCK:
        y.backward()
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10 * forward_is_patched, rel=1e-5, abs=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_with_its_backward_in_another_thread(reentrant):
    x = leaf(10)
    with gradops.patch(only="tanh"):
        y = checkpoint(block, x, use_reentrant=reentrant)
    in_thread(y.backward)
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-5)


def test_checkpointing_that_a_model_implements_itself():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return block(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return value_and_gradients(block, ctx.saved_tensors, grad)[1]

    x = leaf(10)
    with gradops.patch(exact_tails=True):
        Recompute.apply(x).backward()
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-5)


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
        gradops.patch(only="tanh"),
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
    with gradops.patch(only="tanh"):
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
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_trace_is_the_same_with_and_without_gradients():
    with gradops.patch(exact_tails=True):
        traced = torch.jit.trace(lambda x: x.tanh(), leaf(1), check_trace=True)
    assert value_and_gradients(traced, [leaf(10)])[1].item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    with gradops.patch(exact_tails=True):
        program = torch.export.export(nn.Sequential(nn.Tanh()), (torch.ones(1),), strict=strict)
    assert value_and_gradients(program.module(), [leaf(10)])[1].item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-6)


def test_a_small_transformer_converges_as_in_stock_torch():
    """It learns to count on from any token. Until rounding errors have grown, the two runs are the same."""

    def losses(scope):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation=F.mish, batch_first=True)
        model = nn.Sequential(nn.Embedding(16, 32), nn.TransformerEncoder(layer, 2, None, False), nn.Linear(32, 16))
        optimizer, history = torch.optim.AdamW(model.parameters(), 3e-3), []
        with scope:
            for _ in range(60):
                tokens = torch.randint(16, (8, 8))
                loss = F.cross_entropy(model(tokens).mT, (tokens + 1) % 16)
                assert ran_on_gradops(loss) == (scope is not STOCK)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                history.append(loss.item())
        return history

    patched = losses(gradops.patch())
    assert patched[-1] < 0.05 * patched[0]
    assert patched == pytest.approx(losses(STOCK), rel=1e-3)


def test_a_nan_is_still_a_failure_of_cholesky():
    a = torch.eye(3).repeat(2, 1, 1)
    a[1, 1, 1] = torch.nan
    with gradops.patch():
        assert torch.linalg.cholesky_ex(a).info.tolist() == [0, 2]
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
            torch.linalg.cholesky(a)


def test_a_constant_operand_of_hypot_may_be_overwritten():
    x, constant = torch.tensor(3.0, requires_grad=True), torch.tensor(4.0)
    with gradops.patch():
        y = torch.hypot(x, constant)
    constant.zero_()
    assert torch.autograd.grad(y, x)[0].item() == pytest.approx(0.6)


@pytest.mark.parametrize("error", [torch.AcceleratorError, torch.OutOfMemoryError])
def test_a_failure_of_the_device_is_not_hidden(error):
    class Failing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "gradops":
                raise error("the device failed")
            return function(*args, **(kwargs or {}))

    x = leaf(1.0)
    with gradops.patch(), Failing(), pytest.raises(error, match="the device failed"):
        torch.tanh(x)

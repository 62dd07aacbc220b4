"""patch(): which calls it routes, and with which conventions. test_judges.py sweeps the spellings."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, fake_cuda_autocast, ran_on_gradops, value_and_gradients
from patching import SLOPE_OF_TANH_AT_10, STOCK, leaf
from torch import distributions, nn
from torch.testing._internal.two_tensor import TwoTensor

import gradops
from gradops import _build_info

SQRT, NORMALIZE = torch.sqrt, F.normalize


def function_of(expression):
    np = pytest.importorskip("numpy") if "np." in expression else None
    names = {"torch": torch, "nn": nn, "F": F, "np": np, "Picky": Picky, "TwoTensor": TwoTensor, "sqrt": SQRT}
    return eval(f"lambda x: {expression}", names | {"normalize": NORMALIZE})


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
        "torch.special.logit(x, eps=-1)",
        "x.clone().logit_()",
        "torch.xlogy(self=2, other=x)",
        "F.normalize(x * 1e-12, dim=0)",
        "F.normalize(x, dim=(0, 1))",
        "x.norm(dtype=torch.float64)",
        "torch.linalg.vector_norm(x, axis=[], keepdims=True)",
        "torch.special.logsumexp(x, (0, 1))",
        "nn.PReLU(3).double()(x)",
        "nn.LPPool1d(2, 2)(x)",
        "nn.Tanhshrink()(x)",
        "F.gumbel_softmax(x, x[0, 0])",
        "F.cosine_similarity(x, x.T)",  # written in C++
        "nn.GRUCell(3, 3).double()(x)",
        "torch.ops.aten.tanh(x)",
        "torch.cross(x, x.T)",
        "x.as_subclass(Picky).tanh()",
        "F.smooth_l1_loss(x, x[0].detach(), beta=0.2, reduction='none')",
        "F.smooth_l1_loss(x, x.detach().flip(0), reduce=False)",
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
        "TwoTensor(x, x + 1).tanh().a",
        "torch.func.grad(lambda x: x.tanh().sum())(TwoTensor(x, x + 1)).a",
        "F.softplus(x, threshold=0.5)",
        "F.softplus(x, beta=0)",
        "x.logit(0.7)",
        "x.norm(1)",
        "torch.polygamma(201, x + 80)",
        "F.relu(x - 0.5, inplace=True)",
        "x.clone().div_(3)",
        "x.logit(0.3)",
        "x.norm(dtype=torch.float64)",
        "F.smooth_l1_loss(x, x.T)",
        "F.relu(x - 0.5) + 3",
        "x ** 1",
        "torch.linalg.inv(torch.block_diag(*[x + torch.eye(3)] * 6))",
        "torch.linalg.solve(x, x.expand(2, 3, 3))",
        "torch.linalg.solve(x, x.T, left=False)",
        "x + x - (-x).tril()",
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_calls_that_are_left_to_torch(expression):
    function, x = function_of(expression), torch.rand(3, 3, requires_grad=True)
    with gradops.patch():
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
        in_half = value_and_gradients(lambda x: NORMALIZE(x, dim=0), [leaf(0, 0, dtype=torch.float16)])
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
@pytest.mark.filterwarnings("ignore:gradops.patch")
def test_types_under_cuda_autocast_without_a_gpu(expression):
    with fake_cuda_autocast():
        function, x = function_of(expression), torch.empty(2, 4, dtype=torch.float16, device="cuda")
        with gradops.patch():
            got = function(x)
        assert got.dtype == function(x).dtype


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


@pytest.mark.skipif(_build_info.CUDA, reason="gradops was built with CUDA")
def test_a_build_without_cuda_warns_once():
    script = """
import warnings, torch, gradops
with warnings.catch_warnings(record=True) as caught, torch._subclasses.FakeTensorMode(), gradops.patch():
    warnings.simplefilter("always")
    x = torch.empty(3, device="cuda")
    x.norm(), x.logsumexp(0)
print(*(warning.message for warning in caught), sep="\\n")
"""
    (message,) = assert_runs(script).splitlines()
    assert "built without CUDA, so the ops on CUDA tensors stay with torch" in message


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "expression", ["F.gelu(x)", "x.clone().sigmoid_()", "x.norm(dim=1)", "x.det()", "F.normalize(x)"]
)
def test_values_do_not_depend_on_grad_mode(scope, expression):
    function, x = function_of(expression), torch.randn(9, 9, requires_grad=True)
    with gradops.patch():
        expected = function(x)
        with scope():
            assert_same(function(x), expected.detach())


def test_a_weight_that_was_clipped_in_a_half_type_is_at_its_bound():
    clipped = torch.tensor([0.0, 1.0], dtype=torch.bfloat16).clamp(0.102, 0.3)
    assert_same(
        *(
            wrap(value_and_gradients)(lambda x: x.clamp(0.102, 0.3), [clipped])
            for wrap in [gradops.patch(), lambda f: f]
        )
    )


@pytest.mark.parametrize("wrap", [gradops.patch(), gradops.fuse])
def test_the_slope_of_clamp_at_a_bound_is_that_of_this_torch(wrap):
    operands = [torch.tensor([-torch.inf, -2, -1, 0, 1, 2, torch.inf]), -torch.ones(7)]
    for clamp in [
        lambda x, y: x.clamp(-1, 1) + y,
        lambda x, y: x.clamp(min=-1) + y,
        lambda x, y: x.clone().clamp_max_(1) + y,
        lambda x, y: x.clamp(min=y) + x.clamp_max(-y),
        lambda x, y: x.clamp(y, -y) + y,
    ]:
        assert_same(value_and_gradients(wrap(clamp), operands), value_and_gradients(clamp, operands))


def test_a_sparse_gradient_stays_sparse():
    weight = torch.rand(4, 2, requires_grad=True)
    with gradops.patch():
        F.embedding(torch.tensor([1, 1]), weight * torch.full((4, 2), 3.0), sparse=True).sum().backward()
    assert weight.grad.is_sparse and weight.grad.to_dense()[:, 0].tolist() == [0, 6, 0, 0]


def test_a_hidden_output_of_torch_serves_only_its_own_backward():
    """The inner level leaves this call to torch, and the outer one would take it."""
    a, b = torch.randn(5, 3, 3, dtype=torch.float64), torch.randn(5, 2, 3, 1, dtype=torch.float64)
    function = torch.vmap(torch.func.grad(lambda a, b: torch.linalg.solve(a, b).square().sum()))
    expected = function(a, b)
    with gradops.patch():
        torch.testing.assert_close(function(a, b), expected)


def test_a_factor_that_failed_is_finite_and_can_be_masked():
    def masked(a):
        factor, info = torch.linalg.cholesky_ex(a)
        return factor * (info == 0)[:, None, None]

    a = torch.stack([torch.eye(3) + 1, torch.eye(3) - 0.6])
    expected = value_and_gradients(masked, [a])
    with gradops.patch():
        torch.testing.assert_close(value_and_gradients(masked, [a]), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.leaky_relu(x, torch.inf),
        lambda x: F.softplus(x, beta=0.0),
        lambda x: F.softplus(x, beta=torch.inf),
        lambda x: torch.polygamma(201, x + 60),
        lambda x: F.smooth_l1_loss(x, x.flip(0), reduction="none", beta=torch.inf),
        lambda x: F.cross_entropy(x, torch.arange(3), label_smoothing=-0.5),
        lambda x: torch.binary_cross_entropy_with_logits(x, x[0].detach()[None].expand(3, 3), reduction=3),
        lambda x: F.cross_entropy(x[0, :1].expand(2**24 + 1), torch.tensor(2**24)),
    ],
)
def test_what_only_torch_accepts_is_left_to_torch(function):
    x = torch.rand(3, 3)
    assert_same(value_and_gradients(gradops.patch()(function), [x]), value_and_gradients(function, [x]))


def test_odd_shapes_and_devices_that_torch_accepts():
    logits, empty = torch.ones(3, device="meta", requires_grad=True), torch.ones(2, 2, 0, 8, requires_grad=True)
    u, v = torch.randn(3), torch.randn(2, 3)
    slope_of_cosine = torch.func.grad(lambda u: F.cosine_similarity(u, v, dim=1).sum())
    torch.testing.assert_close(gradops.patch()(slope_of_cosine)(u), slope_of_cosine(u))
    with gradops.patch(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert F.binary_cross_entropy_with_logits(logits, logits.detach(), pos_weight=torch.tensor(2.0)).is_meta
        if torch.__version__ >= "2.13":  # torch 2.11 has no flash kernel for this
            assert F.scaled_dot_product_attention(empty, empty, empty).shape == empty.shape
        assert not hasattr(torch.ops.aten, "cholesky") or torch.ops.aten.cholesky(torch.ones(0, 3)).shape == (0, 3)


def test_an_error_that_torch_does_not_share_is_not_hidden():
    x = torch.ones(3, requires_grad=True)
    x.untyped_storage().resize_(11)  # torch does not check, and its allocation is padded
    with gradops.patch(), pytest.raises(RuntimeError, match=r"gradops\.sin: x needs 12 bytes"):
        x.sin()


def test_a_python_number_is_routed_under_a_transform():
    def masked(x):
        return torch.where(x > 0, x / 0, x).sum()

    assert gradops.patch()(torch.func.grad(masked))(-torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("combine", [torch.add, torch.sub])
@pytest.mark.parametrize(
    ("left", "right", "is_routed"),
    [
        ((3000, 3), (3,), True),
        ((60, 1, 3), (60, 3), True),
        ((3000, 1), (3000, 4), True),
        ((30, 3), (3,), False),
        ((3000, 3), (3000, 3), False),
        ((300, 8, 4), (8, 4), False),
    ],
)
def test_a_sum_is_routed_only_if_it_broadcasts_in_short_runs(combine, left, right, is_routed):
    operands = [torch.randn(left), torch.randn(right)]
    expected = value_and_gradients(combine, operands)
    with gradops.patch():
        got = value_and_gradients(combine, operands)
        assert ran_on_gradops(combine(operands[0].requires_grad_(), operands[1])) == is_routed
    with gradops.patch(skip=combine.__name__):
        assert not ran_on_gradops(combine(*operands))
    assert_same(got[0], expected[0])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("gram", [lambda x: x @ x.mT, lambda x: x.mT @ x])
def test_both_gradients_of_a_gram_matrix_have_one_layout(gram):
    x, seen = torch.randn(5000, 2, 3), []
    expected = value_and_gradients(gram, [x])
    with gradops.patch():
        torch.testing.assert_close(value_and_gradients(gram, [x]), expected)
        turned = x.requires_grad_().mT
        turned.register_hook(lambda grad: seen.append(grad.mT.is_contiguous()))
        (x @ turned).sum().backward(), (turned @ x).sum().backward()
    assert seen == [True, True]

"""Each op that fuses gives what torch gives, as a part of one autograd node."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusing import assert_fuses_alike, blindly, derivatives, leaves, nodes_of

import gradops

UNARY = (
    "abs acos asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor frac i0 lgamma "
)
UNARY += (
    "log log10 log1p log2 logit neg negative reciprocal relu round rsqrt sgn sigmoid sign sin sinc sinh sqrt square "
)
UNARY += "tan tanh trunc clone arctan absolute fix"
ACTIVATIONS = "celu elu gelu hardshrink hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus "
ACTIVATIONS += "softshrink softsign tanhshrink"
BINARY = (
    "add atan2 copysign div divide hypot logaddexp max maximum min minimum mul multiply pow remainder rsub sub xlogy"
)
CALLS = {name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()}
CALLS |= {name: lambda x, y, name=name: getattr(F, name)(16 * x - 8) for name in ACTIVATIONS.split()}
CALLS |= {name: getattr(torch, name) for name in BINARY.split()}
for compare in [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]:
    CALLS[compare.__name__] = lambda x, y, f=compare: f(x, y) * x + f(x, 0.5)
CALLS |= {f"x ** {p}": lambda x, y, p=p: x**p for p in [2, 3, 4, 5, 6, 7, 8, 0.5, -0.5, -1, -2, 1.7]}
CALLS |= {
    "numbers": lambda x, y: 3 / x - (1 - y) / 7 + 2.5**x + x / 4 + torch.add(x, y, alpha=0.3),
    "logic": lambda x, y: x * ((x > 0.3) & ~(y > 0.6) | (x < y) ^ (y < 0.4)),
    "finite": lambda x, y: x * (z := y / (x > 0.5)).isfinite() + z.isinf() + (z - z).isnan(),
    "where": lambda x, y: torch.where(x > y, x, y) + torch.where(x > 0.5, 0.3, y) * torch.where(y > 0.5, x, 2),
    "masked_fill": lambda x, y: x.masked_fill(y > 0.5, -2),
    "clamp": lambda x, y: x.clamp(0.3, 0.6) + x.clamp(min=y) + x.clamp_max(0.4) + x.clip(y / 2, y),
    "lerp": lambda x, y: x.lerp(y, 0.3) + x.lerp(y, 0.9) + torch.lerp(x, y, x),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.3) + torch.addcdiv(y, x, y, value=2),
    "casts": lambda x, y: (x > y).to(x.dtype) * x.type_as(y) + x.bool() * y,
    "detach": lambda x, y: x * (x * y).detach(),
    "parameters": lambda x, y: F.softplus(x - y, 3.3) + F.leaky_relu(x - y, 0.3) + F.gelu(x, approximate="tanh"),
    "threshold": lambda x, y: F.threshold(x, 0.5, 3.0) + F.elu(x - y, 0.7) + F.dropout(x, training=False),
    "ours": lambda x, y: gradops.log1mexp(-x) + gradops.tanh(y) * gradops.clip(x, 0.3, 0.7) + gradops.maximum(x, y),
    "sum": lambda x, y: (x * y).sum(),
    "scaled mean": lambda x, y: 0.3 * -(x * y).mean() / 7,
    "sum along": lambda x, y: (x * y).sum(-1),
    "mean along": lambda x, y: (x * y).mean(0, keepdim=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_derivatives_are_those_of_torch(device, name):
    x, y = leaves((5, 7), (7,), device=device)

    def function(x, y):
        return CALLS[name](x * 0.75, y * 0.75)

    assert_fuses_alike(function, [x, y])
    assert nodes_of(gradops.fuse(function)(x, y)) == ["GradopsGraphBackward"] or (name, device) == ("ours", "cuda")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrow_types_round_once(device, name, dtype):
    x, y = (torch.randint(12, 60, shape, device=device) / 64 for shape in [(5, 7), (7,)])
    results = []
    for function, own in [(gradops.fuse(lambda x, y: CALLS[name](x, y) + 0), dtype), (CALLS[name], torch.float64)]:
        value = function(a := x.to(own).requires_grad_(), y.to(own))
        results.append([value.double(), torch.autograd.grad(value.sum(), a)[0].double()])
    assert gradops.fuse(CALLS[name])(x.to(dtype), y.to(dtype)).dtype == dtype
    eps = max(torch.finfo(dtype).eps, 4e-6)
    torch.testing.assert_close(*results, rtol=eps, atol=eps)


def test_every_op_of_ours_fuses(op):
    operands = [x.requires_grad_() for x in op.operands((3, 4))]

    def function(*operands):
        return op(*[x + 0 for x in operands]) * 2

    assert_fuses_alike(function, [x.double() for x in operands], order=1)


def test_the_slopes_at_the_kinks_are_those_of_torch():
    x = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6], requires_grad=True)
    kinks = [F.hardtanh, F.relu6, F.hardsigmoid, F.elu, F.leaky_relu, F.hardshrink, F.softshrink, F.relu, torch.abs]
    for kink in [*kinks, lambda x: x.clamp(-1, 1), lambda x: x.maximum(-x)]:
        assert_fuses_alike(lambda x, kink=kink: kink(x + 0) * 2, [x], order=1)


@pytest.mark.parametrize("first", [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("second", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(), (4,)])
def test_mixed_types_promote_as_in_torch(device, first, second, shape):
    def function(x, y):
        z = x * y + 0.5
        return z, (z.double() / 3).float() * 2, z.half().float() + 1, x * 2, x * 0.5 > 0.25, (y * 0.5) * x

    x = torch.tensor([0, 1, 3, 5], device=device).to(first)
    y = torch.full(shape, 0.75, dtype=second, device=device, requires_grad=True)
    assert_fuses_alike(function, [x, y], order=0)


def test_a_comparison_sees_a_half_as_it_would_be_stored():
    def function(x):
        y, z = x * 1000, x * 1.0001
        return torch.where(y.isfinite(), y, 0), z > x, (-z).floor(), (x * 1e-10).bool()

    assert_fuses_alike(function, [torch.tensor([1, 100], dtype=torch.float16)], rtol=0, atol=0)


def test_a_comparison_sees_the_number_in_the_type_of_the_tensor():
    for dtype in [torch.float16, torch.bfloat16, torch.float32]:
        assert gradops.fuse(lambda x: (x == 0.1) & (x <= 0.1) & (x.double() != 0.1))(torch.tensor(0.1, dtype=dtype))


@pytest.mark.parametrize("sums", [False, True])
def test_results_have_the_strides_of_torch(sums):
    def function(x, y):
        z = (x * y).sin() + 1
        return (z.sum((2, 3)), z.mean()) if sums else (z, y * 2 + x, z.masked_fill(x > 0, 0), z.double() + 1, 2**z)

    x = torch.randn(2, 3, 4, 5)
    for x in [x, x.contiguous(memory_format=torch.channels_last), x.mT, x[:, :1], x[..., ::2], x[:1].expand_as(x)]:  # noqa: B020
        for y in [torch.randn(x.shape), torch.randn(x.shape[1], 1, 1), torch.tensor(2.0)]:
            torch.testing.assert_close(gradops.fuse(function)(x, y), function(x, y), check_stride=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x * 2 + torch.ones(5),
        lambda x: 1 - (x > 0),
        lambda x: (x * 2).half().masked_fill(x > 0, -1e9),
        lambda x: (x * 2).sum(3),
        lambda x: (x * 2).sum((0, 0)),
        lambda x: torch.where(x * 2, x, x),
        lambda x: (x * 2).clamp(),
        lambda x: (x * 2) & x,
        lambda x: (x * 2).lerp(x.double(), 0.5),
        lambda x: F.softshrink(x * 2, -1),
    ],
)
def test_errors_are_those_of_torch(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones(3))
    with pytest.raises(expected.type) as got:
        gradops.fuse(call)(torch.ones(3))
    assert str(got.value) == str(expected.value)


def slope_of(function, x, device="cpu"):
    x = torch.tensor(x, device=device, requires_grad=True)
    y = gradops.fuse(function)(x)
    return y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()


def with_a_view(x):
    return (x + 0).exp().view(-1).cumsum(0).log()


def with_a_variable(x):
    p = (x + 0).sigmoid()
    return torch.log(1 - p).flip(0)


FORMULAS = [
    (lambda x: torch.log(1 + x.exp()), [120.0], [120.0], [1.0]),
    (lambda x: torch.log(1 - x.sigmoid()), [120.0], [-120.0], [-1.0]),
    (lambda x: x / (1 + torch.exp(-x)), [-200.0], [0.0], [0.0]),
    (lambda x: x.exp() - 1, [1e-10], [1e-10], [1.0]),
    (lambda x: torch.log((1 + torch.erf(x / math.sqrt(2))) / 2), [-20.0], [-203.917155], [20.049753]),
    (lambda x: (x + 0).exp().sum().log(), [200.0, 200.0], 200.693147, [0.5, 0.5]),
    (lambda x: (x + 0).exp().sum().log(), [-200.0, -200.0], -199.306853, [0.5, 0.5]),
    (lambda x: (x * x).sum().sqrt(), [0.0, 0.0], 0.0, [0.0, 0.0]),
    (lambda x: (x * x + (2 * x) ** 2).sqrt(), [1e30], [5**0.5 * 1e30], [5**0.5]),
    (lambda x: torch.sin(x) / x, [0.0], [1.0], [0.0]),
    (lambda x: x.softmax(0).log() * 2, [0.0, -200.0], [0.0, -400.0], [-2.0, 2.0]),
    (with_a_view, [-200.0], [-200.0], [1.0]),
    (with_a_variable, [120.0], [-120.0], [-1.0]),
]


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize(("function", "x", "value", "gradient"), FORMULAS)
def test_formulas_are_stable(device, is_blind, function, x, value, gradient):
    with blindly(is_blind):
        got = slope_of(function, x, device)
        with torch.no_grad():
            without_grad = gradops.fuse(function)(torch.tensor(x, device=device)).tolist()
    assert got[0] == without_grad == pytest.approx(value, rel=1e-5, abs=1e-30)
    assert got[1] == pytest.approx(gradient, rel=1e-4, abs=1e-30)


LIMITS = [
    (lambda x: x.sqrt().cos(), -0.5),
    (lambda x: x.log().exp() * 2, 2),
    (lambda x: torch.atan(2 / x), -0.5),
    (lambda x: (1 + (r := (3 * x).sqrt())) * torch.exp(-r), -1.5),
]


@pytest.mark.parametrize(("function", "limit"), LIMITS)
def test_a_singular_point_gets_its_limit_or_nan(device, function, limit):
    assert slope_of(function, [0.0])[1] == pytest.approx([limit], rel=1e-5)
    with blindly(device == "cpu"):
        at_zero, ordinary = slope_of(function, [0.0, 0.5], device)[1]
    assert math.isnan(at_zero) or at_zero == pytest.approx(limit, rel=1e-5)
    assert ordinary == pytest.approx(slope_of(function, [0.5])[1][0], rel=1e-5)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_slope_that_vanishes_outside_is_no_mask(device, has_hook):
    def root(x):
        r = (x * 3).sqrt()
        if has_hook:
            r.register_hook(lambda grad: None)
        return r * 2

    x = torch.zeros(2, device=device, requires_grad=True)
    at_zero, masked = torch.autograd.grad(gradops.fuse(root)(x).cos()[0], x)[0].tolist()
    assert (math.isnan(at_zero) or at_zero == pytest.approx(-6)) and masked == 0


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 0, x.log(), 0),
        lambda x: torch.where(x > 0, x.sqrt(), 0).cos(),
        lambda x: (x - 1).relu().sqrt().cos(),
        lambda x: x.sqrt().clamp(min=0.1),
        lambda x: x.sqrt() * (x > 0),
        lambda x: (x + 0) ** 1.7,
    ],
)
def test_a_masked_entry_gets_zero(device, is_blind, function):
    with blindly(is_blind):
        assert slope_of(function, [0.0], device)[1] == [0]


def test_a_masked_singular_entry_does_not_split_the_run():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    assert len(nodes_of(gradops.fuse(lambda x: torch.where(x > 0, x.log() / x, 0))(x))) == 1


@pytest.mark.parametrize("sigmoid", [torch.sigmoid, gradops.sigmoid])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_code_outside_may_divide_by_the_rounded_output(sigmoid, dtype):
    x = torch.linspace(1, 12, 45, dtype=dtype, requires_grad=True)
    (got,) = torch.autograd.grad(
        F.binary_cross_entropy(gradops.fuse(lambda x: sigmoid(x + 0))(x), 0 * x.detach(), reduction="sum"), x
    )
    assert got.max() < 1.02


def test_our_own_ops_keep_their_exact_slopes():
    assert slope_of(lambda x: gradops.tanh(x) * 2, [10.0])[1] == pytest.approx([2 / math.cosh(10) ** 2], rel=1e-5)


def test_a_half_type_does_not_overflow_within_a_run(device):
    x = torch.tensor([300.0], dtype=torch.float16, device=device, requires_grad=True)
    assert [y.item() for y in derivatives(gradops.fuse(lambda x: (x * x + 1).sqrt()), [x], order=0)] == [300]

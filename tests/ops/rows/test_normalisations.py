"""The five normalisation layers. test_rows_and_matrices.py has their modes of autograd."""

import itertools
from functools import partial
from math import inf, nan

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_at_any_thread_count, samples_of, value_and_gradients
from reduction_table import LAYER_CASES, stock_norm

import gradops

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

each_case = pytest.mark.parametrize("case", LAYER_CASES, ids=str)
NAMES = [case.name for case in LAYER_CASES]
# Each of these normalises all of a vector.
OF_A_VECTOR = {
    "layer_norm": lambda x: gradops.layer_norm(x, x.shape),
    "rms_norm": lambda x: gradops.rms_norm(x, x.shape, eps=1e-5),
    "group_norm": lambda x: gradops.group_norm(x[None], 1)[0],
    "instance_norm": lambda x: gradops.instance_norm(x[None, None])[0, 0],
    "batch_norm": lambda x: gradops.batch_norm(x[:, None], None, None, training=True)[:, 0],
}


def assert_near(got, expected, ulps):
    """In ulps of each tensor's largest element."""
    for ours, exact in zip(got, expected, strict=True):
        slack = ulps * torch.finfo(ours.dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=slack)


def with_penalty(function, operands, grad):
    """The value, the gradients, and the gradients of a penalty on that of the input."""
    operands = [x.detach().requires_grad_() for x in operands]
    value = function(*operands)
    slopes = torch.autograd.grad(value, operands, grad, create_graph=True)
    second = torch.autograd.grad(slopes[0], operands[:2], grad.flip(-1))
    return [y.detach() for y in [value, *slopes, *second]]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mean", [0, 1e4])
def test_three_orders_against_mpmath(target, name, dtype, mean):
    x, weights, direction = torch.randn(3, 7, dtype=dtype)
    x += mean

    def along(k, s, t):
        row = [
            mp.mpf(a) + t * b + s * (i == k)
            for i, (a, b) in enumerate(zip(x.tolist(), direction.tolist(), strict=True))
        ]
        centre = 0 if name == "rms_norm" else mp.fsum(row) / 7
        deviation = mp.sqrt(mp.fsum((a - centre) ** 2 for a in row) / 7 + 1e-5)
        return mp.fsum(w * (a - centre) / deviation for w, a in zip(weights.tolist(), row, strict=True))

    leaf = x.to(target).requires_grad_()
    total = OF_A_VECTOR[name](leaf) @ weights.to(target)
    for order in range(3):
        (gradient,) = torch.autograd.grad(total, leaf, create_graph=True)
        with mp.workdps(60):
            exact = [float(mp.diff(partial(along, k), (0, 0), (1, order))) for k in range(7)]
        assert_near([gradient.detach().cpu()], [torch.tensor(exact, dtype=torch.float64)], 4 << order)
        total = gradient @ direction.to(target)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mean", [0, 1e4])
def test_against_plain_ops_in_float64(target, case, dtype, mean):
    for n, batch in [(1, 3), (20, 5), (700, 2)]:
        operands = case.operands(n, (batch,), dtype, target)
        operands[0] += mean if dtype == torch.float32 else mean / 1000
        grad = torch.randn_like(operands[0])
        expected = with_penalty(case.in_torch, [x.double() for x in operands], grad.double())
        assert_near(with_penalty(case, operands, grad), expected, 16 if dtype == torch.float32 else 2)
        assert_near(value_and_gradients(case, operands, grad), expected[:-2], 16 if dtype == torch.float32 else 2)


@hypothesis.settings(max_examples=60, deadline=None, derandomize=True, database=None)
@hypothesis.given(data=st.data())
def test_any_shape_and_strides(data):
    shape = data.draw(st.lists(st.sampled_from([2, 4, 6, 38]), min_size=3, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    x = torch.randn([shape[d] for d in order], dtype=torch.float64).permute([order.index(d) for d in range(len(shape))])
    count, groups = data.draw(st.integers(1, len(shape))), data.draw(st.sampled_from([1, 2, shape[1]]))
    for name, width, arguments in [
        ("layer_norm", shape[-count:], lambda x, w: (x, shape[-count:], w)),
        ("rms_norm", shape[-count:], lambda x, w: (x, shape[-count:], w)),
        ("group_norm", shape[1], lambda x, w: (x, groups, w, w.flip(0))),
        ("instance_norm", shape[1], lambda x, w: (x, None, None, w)),
        ("batch_norm", shape[1], lambda x, w: (x, None, None, w, w.flip(0), True)),
    ]:
        weight, grad = torch.randn(width, dtype=torch.float64), torch.randn(shape, dtype=torch.float64)
        got, expected = (
            value_and_gradients(lambda *xs, f=f, of=arguments: f(*of(*xs)), [given, weight], grad)
            for f, given in [(getattr(gradops, name), x), (getattr(F, name), x.contiguous())]
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", NAMES)
def test_samples_of_opinfo(device, name):
    pytest.importorskip("expecttest", reason="torch's database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    def outcome(module, sample):
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
        grad = torch.linspace(-1, 2, sample.input.numel(), dtype=torch.float64, device=device).view(sample.input.shape)
        results = value_and_gradients(lambda x: getattr(module, name)(x, *args, **kwargs), [sample.input], grad)
        return results, [x for x in [*args, *kwargs.values()] if torch.is_tensor(x)]  # with the running statistics

    info = next(info for info in op_db if info.name == f"nn.functional.{name}")
    samples = [sample for sample in samples_of(info, device, torch.float64) if sample.kwargs.get("eps", 0) >= 0]
    samples = [sample for sample in samples if sample.input.shape != (0,)]  # which has no channels
    assert samples
    for sample in samples:
        torch.testing.assert_close(outcome(gradops, sample), outcome(F, sample), equal_nan=True)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_running_statistics_channels_last_and_mixed_precision(device, name, is_training, dtype):
    x = (3 + 2 * torch.randn(4, 6, 5, 5, device=device)).to(dtype, memory_format=torch.channels_last)
    parameters, running, grad = torch.randn(2, 6, device=device), torch.rand(2, 6, device=device), torch.randn_like(x)

    def outcome(module, x, type):
        statistics = [y.to(type, copy=True) for y in running]
        function = lambda x, *rest: getattr(module, name)(x, *statistics, *rest, is_training, 0.3)  # noqa: E731
        return [*value_and_gradients(function, [x, *parameters.to(type)], grad.to(x.dtype)), *statistics]

    got = outcome(gradops, x, torch.float32)
    assert [y.dtype for y in got] == [dtype] * 2 + [torch.float32] * 4
    assert got[0].stride() == x.stride()
    assert_near(got, outcome(F, x.double().contiguous(), torch.float64), 8)
    direct = getattr(gradops, f"{name}_backward")(grad, x, *(before := running.clone()), *parameters, is_training)
    assert_near(direct, [y.double() for y in got[1:4]], 8)
    assert_same(before, running)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_neither_overflow_nor_underflow(target, name, scale):
    x, grad = torch.randn(2, 9, device=target)
    exact = partial(stock_norm, weight=1, bias=0, dims=0, centres=name != "rms_norm")
    expected = value_and_gradients(exact, [(x * scale).double()], grad.double())
    assert_near(value_and_gradients(OF_A_VECTOR[name], [x * scale], grad), expected, 8)


@pytest.mark.parametrize(("bad", "create_graph"), itertools.product([nan, inf], [False, True]))
def test_a_mask_removes_a_bad_row(target, bad, create_graph):
    x, weight = torch.randn(3, 5, device=target), torch.randn(5, device=target)
    function = lambda x, weight: gradops.layer_norm(x, (5,), weight)[:2].sin()  # noqa: E731
    expected = value_and_gradients(function, [x, weight])[1:]
    x[2, 1] = bad
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    torch.testing.assert_close(
        torch.autograd.grad(function(*leaves).sum(), leaves, create_graph=create_graph), expected
    )


@each_case
def test_same_bits_at_any_thread_count(case):
    assert_same_at_any_thread_count(case, case.operands(3000, (8,), torch.float32))


X = torch.ones(2, 4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradops.layer_norm(X, (4,)), "layer_norm: normalized_shape must be the end of the input's shape"),
        (lambda: gradops.layer_norm(X, (3,), X[0]), r"layer_norm: weight must have the shape \[3\]"),
        (lambda: gradops.layer_norm(X.long(), (3,)), "layer_norm: input must have a floating-point type"),
        (lambda: gradops.rms_norm(X, (3,), eps=-1), "rms_norm: eps must not be negative"),
        (lambda: gradops.group_norm(X, 3), "group_norm: num_groups must divide the 4 channels"),
        (lambda: gradops.group_norm(X, 0), "group_norm: num_groups must divide"),
        (lambda: gradops.group_norm(X[0, 0], 1), "group_norm: input must be a batch with channels"),
        (lambda: gradops.batch_norm(X, None, None), "batch_norm: needs running_mean and running_var"),
        (lambda: gradops.instance_norm(X[..., :1]), "instance_norm: needs more than one value for each channel"),
        (lambda: gradops.layer_norm_backward(X[0], X, (3,)), "layer_norm_backward: grad must"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=f"gradops.{message}"):
        call()

"""The losses take torch's options, and softmax and its kin hold at their edges."""

import itertools
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, samples_of, value_and_gradients
from torch.autograd import gradcheck, gradgradcheck

import gradops
from gradops import binary_cross_entropy_with_logits, cross_entropy

REDUCTIONS = ["none", "mean", "sum"]


def check_like_torch(ours, stock, x):
    grad = torch.rand_like(stock(x))
    torch.testing.assert_close(
        value_and_gradients(ours, [x], grad), value_and_gradients(stock, [x], grad), equal_nan=True
    )


@pytest.mark.parametrize("shape", [(5,), (37, 5), (3, 700), (2, 5, 3, 4), (0, 5)], ids=str)
@pytest.mark.parametrize("soft", [False, True])
def test_every_option_of_cross_entropy(target, shape, soft):
    x, dim = torch.randn(shape, dtype=torch.float64, device=target), min(len(shape) - 1, 1)
    labels = torch.rand_like(x) if soft else torch.rand_like(x).argmax(dim) % 5
    weights = [None, torch.randn(shape[dim], dtype=torch.float64, device=target)]
    for weight, ignored, reduction, smoothing in itertools.product(
        weights, [-100, 2][: 2 - soft], REDUCTIONS, [0, 0.2]
    ):
        options = {"weight": weight, "ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        ours, stock = (lambda x, f=f, o=options: f(x, labels, **o) for f in (cross_entropy, F.cross_entropy))
        if stock(x).isfinite().all():
            check_like_torch(ours, stock, x)
            grad = torch.rand_like(stock(x))
            direct = gradops.cross_entropy_backward(grad, x, labels, **options)
            torch.testing.assert_close(direct[0] if soft else direct, value_and_gradients(stock, [x], grad)[1])
        else:
            assert ours(x).isnan().all()


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_labels_in_every_mode(device, smoothing):
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.rand(3, dtype=torch.float64, device=device, requires_grad=True)
    labels = torch.tensor([[0, 2], [1, -100], [2, 2], [0, 1]], device=device)
    loss = lambda x, weight: cross_entropy(x, labels, weight, label_smoothing=smoothing)  # noqa: E731
    assert gradcheck(loss, [x, weight], check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(loss, [x, weight], check_fwd_over_rev=True)
    each = torch.func.vmap(torch.func.grad(lambda x, label: cross_entropy(x, label, weight, reduction="sum")))(
        x[..., 0], labels[:, 1]
    )
    torch.testing.assert_close(
        each, torch.func.grad(F.cross_entropy)(x[..., 0], labels[:, 1], weight.detach(), reduction="sum")
    )
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradients(compiled, [x, weight]), value_and_gradients(loss, [x, weight]))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_option_of_the_loss_on_logits(target, reduction):
    x, shares, weight, of_yes = torch.rand(4, 6, 5, dtype=torch.float64, device=target)
    for weights in itertools.product([None, weight, -weight[:, :1]], [None, of_yes[0]]):
        options = {"weight": weights[0], "pos_weight": weights[1], "reduction": reduction}
        ours, stock = (
            lambda x, y, f=f, o=options: f(x, y, **o)
            for f in (binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits)
        )
        grad = torch.rand_like(stock(x, shares))
        expected = value_and_gradients(stock, [x, shares], grad)
        torch.testing.assert_close(value_and_gradients(ours, [x, shares], grad), expected)
        torch.testing.assert_close(
            list(gradops.binary_cross_entropy_with_logits_backward(grad, x, shares, **options)), expected[1:]
        )


def test_the_older_options():
    x, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    assert_same(cross_entropy(x, labels, size_average=False), cross_entropy(x, labels, reduction="sum"))
    assert_same(cross_entropy(x, labels, reduce=False), cross_entropy(x, labels, reduction="none"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_mean_of_many_halves(target, dtype):
    x, labels = (3 * torch.randn(40000, 4, device=target)).to(dtype), torch.randint(4, (40000,), device=target)
    torch.testing.assert_close(cross_entropy(x, labels), F.cross_entropy(x.double(), labels).to(dtype))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("junk", [nan, inf, -inf])
def test_an_ignored_row_may_hold_anything(target, junk, smoothing, create_graph):
    x, labels = torch.randn(3, 4, device=target), torch.tensor([1, -100, 3], device=target)
    expected = value_and_gradients(lambda x: F.cross_entropy(x, labels, label_smoothing=smoothing), [x])
    x[1] = junk
    loss = cross_entropy(x.requires_grad_(), labels, label_smoothing=smoothing)
    torch.testing.assert_close([loss, *torch.autograd.grad(loss, x, create_graph=create_graph)], expected)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_makes_only_the_gradient(smoothing):
    x, labels = torch.randn(64, 4096, requires_grad=True), torch.randint(4096, (64,))
    with torch.profiler.profile(profile_memory=True) as profile:
        cross_entropy(x, labels, torch.rand(4096), label_smoothing=smoothing).backward()
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [size for size in sizes if size >= x.nbytes / 8] == [x.nbytes]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("function", "row", "value", "gradient"),
    [
        (gradops.softmax, [-inf, -inf], [0, 0], [0, 0]),
        (gradops.softmax, [inf, 0, inf], [0.5, 0, 0.5], [-0.5, 0, 0.5]),
        (gradops.softmax, [0, -inf], [1, 0], [0, 0]),
        (gradops.softmax, [-inf, nan], [nan, nan], [nan, nan]),
        (gradops.softmax, [3e38, -3e38], [1, 0], [0, 0]),
        (gradops.log_softmax, [-inf, -inf], [-inf, -inf], [0, 0]),
        (gradops.log_softmax, [inf, 0, inf], [-log(2), -inf, -log(2)], [-2, 2, 0]),
        (gradops.log_softmax, [0, -inf], [0, -inf], [-2, 2]),
        (lambda x: gradops.logcumsumexp(x, 0), [-inf, -inf, 0, -inf], [-inf, -inf, 0, 0], [2, 1, 7, 0]),
        (lambda x: gradops.logcumsumexp(x, 0), [0, inf, inf], [0, inf, inf], [1, 3.5, 1.5]),
        (lambda x: gradops.logcumsumexp(x, 0), [-3e38, 3e38], [-3e38, 3e38], [1, 2]),
        (lambda x: binary_cross_entropy_with_logits(x, (x > 0).float(), reduction="none"), [-inf, inf], [0, 0], [0, 0]),
        (lambda x: cross_entropy(x, x.new_tensor([0.5, 0, 0.5]))[None], [0, -inf, 0], [log(2)], [0, 0, 0]),
        (lambda x: gradops.cosine_similarity(x[:2], x[2:])[None], [0, 0, 3, 4], [0], [0, 0, 0, 0]),
        (lambda x: gradops.cosine_similarity(x[:2], x[2:])[None], [3e38, 3e38, 1e-44, 1e-44], [1], [0, 0, 0, 0]),
    ],
)
def test_edges(target, function, row, value, gradient, create_graph):
    """The gradient that comes in is 1, 2, 3 and so on."""
    x = torch.tensor(row, dtype=torch.float32, device=target, requires_grad=True)
    y = function(x)
    got = torch.autograd.grad(y, x, torch.arange(1.0, len(y) + 1, device=target), create_graph=create_graph)
    torch.testing.assert_close([y, *got], [x.new_tensor(value), x.new_tensor(gradient)], equal_nan=True)


@pytest.mark.parametrize("step", [0, 1e-5])
def test_a_long_running_sum_does_not_drift(target, step):
    x = torch.arange(300_000, device=target) * step + 0.1
    got = value_and_gradients(lambda x: gradops.logcumsumexp(x, 0), [x])
    expected = value_and_gradients(lambda x: x.exp().cumsum(0).log(), [x.double()])
    torch.testing.assert_close([y.double() for y in got], expected, rtol=16 * torch.finfo().eps, atol=0)


X, LABELS = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy(X, torch.tensor([0, 3])), "target 3 is out of bounds for 3 classes"),
        (lambda: cross_entropy(X, torch.tensor([-1, 0]), X[0], label_smoothing=0.1), "target -1 is out of bounds"),
        (lambda: cross_entropy(X, LABELS[:1]), r"target must have the shape \[2\]"),
        (lambda: cross_entropy(X, X[0]), "target must be class indices, or probabilities"),
        (lambda: cross_entropy(X, LABELS, X[0, :2]), "weight must have one number for each of 3 classes"),
        (lambda: cross_entropy(X, LABELS, reduction="average"), "reduction must be"),
        (lambda: cross_entropy(X, LABELS, label_smoothing=2), "label_smoothing must be from 0 to 1"),
        (lambda: cross_entropy(X, X, ignore_index=1), "ignore_index needs class indices"),
        (lambda: cross_entropy(X[0, 0], LABELS[0]), "input must be at least a vector"),
        (lambda: gradops.cross_entropy_backward(X, X, LABELS), "grad must have the output's shape"),
        (lambda: binary_cross_entropy_with_logits(X, X[0]), "target must be of the input's shape"),
        (lambda: binary_cross_entropy_with_logits(X, X, pos_weight=X.T), "pos_weight has the shape"),
        (lambda: gradops.cdist(X, X.T), "y must be a matrix of the shape"),
        (lambda: gradops.cdist(X[0], X), "x must be a matrix"),
        (lambda: gradops.softmax(X, 2), "dim is 2"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=rf"gradops\.\w+: .*{message}"):
        call()


def test_the_kernel_reads_nothing_for_a_bad_label(target):
    """On a GPU no check comes before it."""
    x, labels = torch.ones(3, 4, device=target), torch.tensor([2**40, -7, 1], device=target)
    gradient = gradops.cross_entropy_backward(torch.ones(3, device=target), x, labels, reduction="none")
    assert gradient.isnan().all(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "log_softmax",
        "logcumsumexp",
        "cosine_similarity",
        "cdist",
        "cross_entropy",
        "binary_cross_entropy_with_logits",
    ],
)
def test_samples_of_opinfo(device, name):
    pytest.importorskip("expecttest", reason="torch's database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info, count = next(info for info in op_db if info.name.removeprefix("nn.functional.") == name), 0
    for sample in samples_of(info, device, torch.float64):
        args, options = sample.args, sample.kwargs
        if name == "cdist" and args[1:2] not in [(), (2,)]:
            continue
        if name == "cosine_similarity":
            options = {"dim": 1, **options}
            if "eps" in options or sample.input.shape != args[0].shape:
                continue
        ours = lambda x, a=args[: 1 if name == "cdist" else None], o=options: getattr(gradops, name)(x, *a, **o)  # noqa: E731
        check_like_torch(ours, lambda x, s=sample: info.op(x, *s.args, **s.kwargs), sample.input)
        count += 1
    assert count


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}, {"ignore_index": 1}], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("samples", [7, 5000])
def test_few_samples_take_one_node_and_many_take_more(options, is_weighted, samples):
    x, labels = torch.randn(samples, 3, 2, dtype=torch.float64), torch.randint(3, (samples, 2))
    options = options | {"target": labels, "weight": torch.tensor([0, 1.0, 3]).double() if is_weighted else None}
    ours, theirs = (lambda x, loss=loss: loss(x, **options) for loss in (gradops.cross_entropy, F.cross_entropy))
    torch.testing.assert_close(value_and_gradients(ours, [x]), value_and_gradients(theirs, [x]))
    assert ours(x.requires_grad_()).grad_fn.name().startswith("Gradops") == (samples == 7)
    if samples == 7:
        assert torch.autograd.gradcheck(ours, [x], check_forward_ad=True, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(ours, [x], check_fwd_over_rev=True, fast_mode=True)

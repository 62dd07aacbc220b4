"""softmax, the losses, logcumsumexp, cosine_similarity and cdist against mpmath, to second order, on hard inputs."""

import mpmath as mp
import pytest
import torch
from helpers import value_and_gradients

import gradops

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def log_sum(xs):
    return mp.log(mp.fsum(map(mp.exp, xs)))


def length(xs):
    return mp.sqrt(mp.fsum(x * x for x in xs))


def truth_of(formula, x, grad, direction):
    """The values, the gradient of grad . values, and its change along the direction, by differences."""
    with mp.workdps(400):
        x, grad, direction = ([mp.mpf(y) for y in tensor.flatten().tolist()] for tensor in (x, grad, direction))
        step = mp.mpf(10) ** -90

        def slopes(at):
            moved = [
                [[y + sign * step * (j == k) for j, y in enumerate(at)] for sign in (1, -1)] for k in range(len(at))
            ]
            return [(mp.fdot(grad, formula(up)) - mp.fdot(grad, formula(down))) / (2 * step) for up, down in moved]

        up, down = (slopes([y + sign * step * d for y, d in zip(x, direction, strict=True)]) for sign in (1, -1))
        orders = formula(x), slopes(x), [(a - b) / (2 * step) for a, b in zip(up, down, strict=True)]
        return [torch.tensor([float(y) for y in order], dtype=torch.float64) for order in orders]


def check(function, formula, x, *, grad=None, direction=None, ulps=(4, 8, 32), each=(True, True, True)):
    """`each` says for each order whether every entry counts by its own size, or by the largest."""
    grad = torch.rand_like(function(x)) + 0.5 if grad is None else grad.to(x)
    direction = torch.rand_like(x) + 0.5 if direction is None else direction.to(x)
    value, slope = value_and_gradients(function, [x], grad)
    leaf = x.detach().requires_grad_()
    (recorded,) = torch.autograd.grad(function(leaf), leaf, grad, create_graph=True)
    (second,) = torch.autograd.grad(recorded, leaf, direction)
    forward = torch.func.jacfwd(lambda y: (function(y) * grad).sum())(x)
    truths, info = truth_of(formula, x, grad, direction), torch.finfo(x.dtype)
    for order, got in [(0, value), (1, slope), (1, recorded), (1, forward), (2, second)]:
        if ulps[order] is None:
            continue
        size = truths[order].abs() if each[order] else truths[order].abs().max()
        errors = (got.detach().flatten().cpu().double() - truths[order]).abs() / (size + info.tiny) / info.eps
        assert errors.max() <= ulps[order], (order, got, truths[order])


LOGITS = [[20.3, 0.1, -1.7], [0.3, 70.7, 1e-3], [1e4, 1e4 - 17.25, 1e4 - 30.5], [-3.1, -50.7, -21.3]]
each_row = pytest.mark.parametrize("row", LOGITS, ids=str)


def only(k, count=3):
    return torch.eye(count)[k]


@each_type
@each_row
@pytest.mark.parametrize("k", range(3))
def test_softmax_and_its_logarithm(target, dtype, row, k):
    x, options = torch.tensor(row, dtype=dtype, device=target), {"grad": only(k), "direction": only(0)}
    check(gradops.softmax, lambda xs: [mp.exp(y - log_sum(xs)) for y in xs], x, **options)
    check(gradops.log_softmax, lambda xs: [y - log_sum(xs) for y in xs], x, **options)


@each_type
@each_row
@pytest.mark.parametrize("label", range(3))
@pytest.mark.parametrize("smoothing", [0, 2**-40])
def test_cross_entropy(target, dtype, row, label, smoothing):
    def formula(xs):
        return [(1 - mp.mpf(smoothing)) * (log_sum(xs) - xs[label]) + smoothing * (log_sum(xs) - mp.fsum(xs) / 3)]

    x, labels = torch.tensor(row, dtype=dtype, device=target), torch.tensor(label, device=target)
    check(lambda x: gradops.cross_entropy(x, labels, label_smoothing=smoothing), formula, x, direction=only(0))


@each_type
@pytest.mark.parametrize(("share", "weight"), [(0, 1), (1, 1), (1, 3.5), (0.25, 0.5)])
def test_the_loss_on_logits(target, dtype, share, weight):
    def formula(xs):
        return [(1 - share) * mp.log1p(mp.exp(y)) + weight * share * mp.log1p(mp.exp(-y)) for y in xs]

    x = torch.tensor([-80, -20.5, -1e-3, 0, 1.5, 20.5, 80], dtype=dtype, device=target)
    shares, weights = torch.full_like(x, share), torch.full_like(x, weight)
    check(
        lambda x: gradops.binary_cross_entropy_with_logits(x, shares, reduction="none", pos_weight=weights), formula, x
    )


@each_type
@pytest.mark.parametrize(
    "row", [[0, -30.5, -20.25], [-500, 500, 499.5, -3], [1e4 + k / 3 for k in range(19)], [1e-6, -25, 3]], ids=str
)
def test_logcumsumexp(target, dtype, row):
    x = torch.tensor(row, dtype=dtype, device=target)
    formula = lambda xs: [log_sum(xs[: k + 1]) for k in range(len(xs))]  # noqa: E731
    # The second derivative is a difference of terms of size 1, so a small one has only their absolute error.
    check(
        lambda x: gradops.logcumsumexp(x, 0) + x * x,
        lambda xs: [y + z * z for y, z in zip(formula(xs), xs, strict=True)],
        x,
        each=(True, True, False),
    )
    check(lambda x: gradops.logcumsumexp(x, 0), formula, x, ulps=(4, 8, None))


@each_type
@pytest.mark.parametrize("scales", [(1, 1), (1e-15, 1e12), (1e17, 1e18)], ids=str)
@pytest.mark.parametrize("angle", [1, 1e-5])
def test_cosine_similarity(target, dtype, scales, angle):
    u = torch.rand(4, dtype=torch.float64) + 0.5
    x = torch.stack([u * scales[0], (u + angle * torch.tensor([1, -1, 0.5, 0])) * scales[1]]).to(target, dtype)
    formula = lambda xs: [mp.fdot(xs[:4], xs[4:]) / length(xs[:4]) / length(xs[4:])]  # noqa: E731
    direction = x * torch.tensor([[1, -1, 2, 0.0], [0, 1, -1, 2]], device=target)
    check(lambda x: gradops.cosine_similarity(*x), formula, x, direction=direction, each=(True, False, False))


@each_type
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (100, 1e-3), (0, 1e-25), (0, 1e25)])
def test_cdist(target, dtype, centre, spread):
    x = (centre + spread * torch.randn(5, 3, dtype=torch.float64)).to(target, dtype)

    def formula(xs):
        return [length([xs[3 * i + m] - xs[3 * j + m] for m in range(3)]) for i in range(2) for j in range(2, 5)]

    has_curvature = torch.finfo(dtype).tiny < spread**2 < torch.finfo(dtype).max  # a documented limit
    options = {
        "direction": torch.randn(5, 3),
        "ulps": (4, 8, 32 if has_curvature else None),
        "each": (True, False, False),
    }
    check(lambda x: gradops.cdist(x[:2], x[2:]), formula, x, **options)

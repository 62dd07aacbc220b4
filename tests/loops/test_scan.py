"""gradops.scan gives what the Python loop gives."""

import collections
import random

import pytest
import torch
import torch.nn.functional as F
from looping import check_every_mode, flat, leaves, scan_by_loop, with_derivatives
from torch.testing import assert_close

import gradops
from gradops import _C


def cell(h, a, x):
    h = (a * h + x).tanh()
    return h, h * x


def assert_as_the_loop(call, inputs, order=2, **tolerances):
    ours, theirs = (with_derivatives(call(scan), inputs, order) for scan in (gradops.scan, scan_by_loop))
    assert_close(ours, theirs, **tolerances)
    count = len(flat(call(scan_by_loop)))
    assert all(x.is_contiguous() for x in ours[:count])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((5,), 0),
        ((1, 3), 0),
        ((700, 1), 0),
        ((70, 33), 0),
        ((3, 1100), 0),
        ((2, 3, 8320), 1),
        ((9, 2, 64), 0),
        ((3, 21, 37), 1),
        ((150, 19), -1),
        ((2, 3, 5, 4), -2),
    ],
)
def test_any_dimension_is_the_time(target, shape, dim, reverse):
    a, x = leaves(shape, shape, device=target)
    (h,) = leaves(a.select(dim, 0).shape, device=target)
    assert_as_the_loop(lambda scan: scan(cell, h, a, x, dim=dim, reverse=reverse), [h, a, x])


@pytest.mark.parametrize("seed", range(40))
def test_random_steps_on_random_layouts(target, seed):
    rng = random.Random(seed)
    lanes, length = [rng.choice([1, 2, 5, 36]) for _ in range(rng.randint(0, 2))], rng.choice([1, 2, 9, 40])
    place = rng.randint(0, len(lanes))
    dim = rng.choice([place, place - len(lanes) - 1])

    def some_of(sizes):
        return [rng.choice([size, size, 1]) for size in sizes]

    def laid_out(shape):
        order = rng.sample(range(len(shape)), len(shape))
        (x,) = leaves([2 * shape[d] for d in order], device=target)
        x = x[tuple(rng.choice([slice(shape[d]), slice(1, None, 2)]) for d in order)]
        return x.permute([order.index(d) for d in range(len(shape))]).detach().requires_grad_()

    states = [laid_out(lanes) for _ in range(rng.randint(1, 3))]
    inputs = [laid_out([*some_of(lanes[:place]), length, *some_of(lanes[place:])]) for _ in range(rng.randint(1, 3))]
    weights = [laid_out(some_of(lanes)[rng.randint(0, len(lanes)) :]) for _ in range(2)]
    unary = [torch.tanh, torch.sigmoid, F.softplus, torch.cos, torch.detach, lambda x: (x * x + 1).log(), lambda x: x]
    binary = [
        torch.add,
        torch.sub,
        torch.mul,
        lambda a, b: torch.where(a > 0.5, a, 0.3 * b),
        lambda a, b: a / (2 + b.sin()),
    ]
    count = len(states) + len(inputs) + len(weights)
    calls = [
        (rng.choice(unary), rng.choice(binary), rng.randrange(k), rng.randrange(k)) for k in range(count, count + 12)
    ]
    picks = [rng.randrange(count + 12) for _ in range(5)]

    def step(state, *slices):
        values = [*state, *slices, *weights]
        for f, g, a, b in calls:
            values.append(g(f(values[a]), values[b]).tanh())
        return tuple(0.5 * h + 0.4 * values[k] for h, k in zip(state, picks, strict=False)), (
            values[picks[3]] + slices[-1],
            values[picks[4]] * slices[0],
        )

    reverse = rng.random() < 0.5
    assert_as_the_loop(
        lambda scan: scan(step, tuple(states), *inputs, dim=dim, reverse=reverse), states + inputs + weights
    )


def test_every_mode(device):
    def function(h, c, x, w):
        def step(state, x):
            c = state[1] * w.sigmoid() + (x * state[0]).sin()
            return (c.tanh() * (x + 1).sqrt(), c), c / (1 + state[0] ** 2)

        return tuple(flat(gradops.scan(step, (h, c), x, dim=1, reverse=True)))

    check_every_mode(function, leaves((2,), (1,), (2, 3), (2,), device=device))


def test_the_fourth_derivative(target):
    h, a, x = leaves((3,), (4, 3), (4, 1), device=target)
    assert_as_the_loop(lambda scan: scan(cell, h, a, x), [h, a, x], order=4)


def test_a_step_of_many_programs(target):
    states, inputs = leaves(*[(3,)] * 10, device=target), leaves(*[(4, 3)] * 9, device=target)

    def step(state, *slices):
        for _ in range(3):
            state = tuple((state[k - 1] * slices[k % 9] + state[k]).sin() for k in range(10))
        return state, gradops.betainc(state[0].exp(), slices[0] + 1, state[1].sigmoid())

    assert_as_the_loop(lambda scan: scan(step, tuple(states), *inputs), states + inputs, order=1)


@pytest.mark.parametrize("dim", [0, -1])
def test_shapes_and_types_are_those_of_the_loop(device, dim):
    x, y, w = leaves((4,), (4, 3) if dim == 0 else (3, 4), (2, 1), device=device)
    h, total = torch.zeros(2, 3, dtype=torch.float64, device=device), x.new_zeros(())

    def step(state, x, y):
        return (state[0] * w + y, state[1] + x), (
            state[0],
            y.float(),
            x > 0.5,
            w,
            x.expand(5, 1, 1) * torch.ones_like(y),
        )

    assert_as_the_loop(lambda scan: scan(step, (h, total), x, y, dim=dim), [x, y, w])


def test_a_state_may_start_as_a_number_and_grow(device):
    x, w = leaves((5, 3), (2, 1), device=device)
    assert_as_the_loop(lambda scan: scan(lambda h, x: (h := w * h + x, h), 0.1, x), [x, w])
    last, _ = gradops.scan(lambda h, x: (h + x, None), torch.zeros(3, device=device), x)
    assert_close(last, x.sum(0))


def test_a_number_keeps_its_digits_in_the_wider_type(device):
    mask, x = torch.zeros(2, device=device), torch.zeros(2, dtype=torch.float64, device=device)
    assert gradops.scan(lambda h, mask, x: (h + mask * x, None), 0.1, mask, x)[0].item() == 0.1


def test_bool_states_and_integer_inputs(target):
    (x,) = leaves((6, 4), device=target)
    times, lengths = torch.arange(6, device=target), torch.tensor([0, 2, 5, 9], device=target)

    def step(state, x, t):
        total, has_fired = state
        total = torch.where((t < lengths) & ~has_fired, total + x * (t / 2), total)
        return (total, has_fired | (total > 3)), (total, has_fired)

    first = torch.zeros_like(x[0]), torch.zeros(4, dtype=torch.bool, device=target)
    assert_as_the_loop(lambda scan: scan(step, first, x, times), [x], order=1)


def test_nested_and_named_tuples():
    Pair = collections.namedtuple("Pair", "mean square")
    x = torch.rand(4, 2)
    last, outputs = gradops.scan(lambda s, x: (Pair(s.mean + x, s.square + x * x), [x, (None, -x)]), Pair(0, 0), x)
    assert_close((last.mean, last.square, outputs[0], outputs[1][1]), (x.sum(0), (x * x).sum(0), x, -x))
    assert outputs[1][0] is None
    assert_close(gradops.scan(lambda _, x: (None, x.exp()), None, x)[1], x.exp())


@pytest.mark.parametrize(("length", "lanes"), [(0, 3), (3, 0), (0, 0)])
def test_empty_inputs(target, length, lanes):
    h, x, w = leaves((lanes,), (length, lanes), (lanes,), device=target)
    last, every = gradops.scan(lambda h, x: cell(h, w, x), h, x)
    assert torch.equal(last, h) and last is not h and every.shape == x.shape
    assert_close(torch.autograd.grad(last.sum() + every.sum(), (h, x, w)), (torch.ones_like(h), 0 * x, 0 * w))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_keep_their_state_in_float32(target, dtype):
    x = torch.full((3000, 2), 0.125, dtype=dtype, device=target, requires_grad=True)
    w = torch.ones(2, dtype=dtype, device=target, requires_grad=True)
    last, every = gradops.scan(lambda h, x: (h := h + w * x, h), 0, x)
    assert last.dtype == every.dtype == dtype
    assert torch.equal(every, x.double().cumsum(0).to(dtype))
    assert torch.equal(torch.autograd.grad(last.sum(), w)[0], x.double().sum(0).to(dtype))


def test_a_million_steps():
    x, decay = torch.rand(1_000_000, requires_grad=True), torch.tensor(0.75, requires_grad=True)
    every = gradops.scan(lambda h, x: (h := decay * h + x, h), 0, x)[1]
    of_x, of_decay = torch.autograd.grad(every.sum(), (x, decay))
    assert_close(every[-1], (x[-100:].flip(0) * 0.75 ** torch.arange(100)).sum())
    assert_close(of_x[:-100], torch.full((999_900,), 4.0))
    assert_close(of_decay, (x.double().sum() * 16).float(), rtol=1e-4, atol=0)


def test_a_lane_has_the_same_bits_in_any_company(target):
    a, x, w = leaves((30, 300), (30, 300), (300,), device=target, dtype=torch.float32)

    def run(lanes, dim, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        given = [y[:, lanes].movedim(0, dim).contiguous() for y in (a, x)]
        every = gradops.scan(lambda h, a, x: cell(h * w[lanes], a, x), 0, *given, dim=dim)[1].movedim(dim, 0)
        of_x, of_w = torch.autograd.grad(every.sum(), (x, w))
        torch.set_num_threads(before)
        # For a GPU, torch sums the gradient of w over the times.
        return [every, of_x[:, lanes]] + [of_w[None, lanes]] * (target == "cpu" and "cuda" not in _C.instruction_set())

    whole = run(slice(None), 0, 1)
    for lanes, dim, threads in [(slice(7, 8), 0, 1), (slice(3, 290), 1, 1), (slice(None), 0, 2)]:
        assert_close(run(lanes, dim, threads), [y[:, lanes] for y in whole], rtol=0, atol=0)


def test_it_is_one_node_that_saves_only_its_inputs_and_states():
    h, a, x = leaves((3,), (50, 3), (50, 3))

    def saved_by(step):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            every = gradops.scan(step, h, a, x)[1]
        assert [edge[0].variable for edge in every.grad_fn.next_functions if edge[0]] == [h, a, x]
        return sorted(sizes)

    assert saved_by(cell) == [3, 150, 150, 150]
    assert saved_by(lambda h, a, x: (0.9 * h + a * x, h)) == [3, 150, 150]  # no gradient reads the states
    every = gradops.scan(cell, h, a, copy := x.clone())[1]
    copy += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        every.sum().backward()


def test_a_slope_of_your_own(target):
    spike = gradops.fuse(lambda v: (v > 0).to(v.dtype), slope=lambda v: 1 / (1 + 5 * v.abs()) ** 2)
    current, decay = leaves((9, 4), (4,), device=target)

    def step(v, i):
        v = decay * v + i
        fired = spike(v - 1)
        return v - fired.data * v, fired * v

    assert_as_the_loop(lambda scan: scan(step, torch.zeros_like(decay), current), [current, decay])
    assert gradcheck_of_tangents(lambda x: gradops.scan(step, 0, x)[1], current)


def gradcheck_of_tangents(f, x):
    return torch.allclose(torch.func.jacfwd(f)(x), torch.func.jacrev(f)(x))


def test_stable_formulas(device):
    x = torch.tensor([200.0, -200.0], device=device, requires_grad=True)
    last, _ = gradops.scan(lambda h, x: (h + torch.log(1 + torch.exp(x)), None), 0, x)
    assert last == 200 and torch.autograd.grad(last, x)[0].tolist() == [1, 0]


def test_an_exact_slope_does_no_harm(device):
    x = torch.tensor([15.0], device=device, requires_grad=True)
    last, _ = gradops.scan(lambda h, x: (h, None) if h is None else (gradops.sigmoid(x), None), 0, x)
    assert_close(torch.autograd.grad(-(1 - last).log(), x)[0], torch.ones_like(x))


def test_a_mask_drops_an_infinite_slope(target):
    x = torch.tensor([[0.0, 4.0], [4.0, 0.0]], device=target, requires_grad=True)
    last, every = gradops.scan(lambda h, x: (h + torch.where(x > 0, x.sqrt(), 0), x.sqrt()), 0, x)
    assert torch.autograd.grad(last.sum(), x, retain_graph=True)[0].tolist() == [[0, 0.25], [0.25, 0]]
    assert torch.autograd.grad(every[x > 0].sum(), x)[0].tolist() == [[0, 0.25], [0.25, 0]]


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda k: gradops.scan(lambda h, k: (h, k.sqrt().cos()), 0, k)[1][0], -0.5),
        (lambda k: gradops.scan(lambda h, k: (k.sqrt(), h.cos()), 0, k)[1][1], -0.5),
        (lambda k: gradops.scan(lambda h, k: ((k.sqrt(), h[0]), h[1].cos()), (0, 0), k)[1][2], -0.5),
        (lambda k: gradops.scan(lambda h, k: (h, k.sqrt()), 0, k)[1].cos()[0], -0.5),
        (lambda k: gradops.scan(lambda h, k: (k.sqrt(), None), 0, k, reverse=True)[0].cos(), -0.5),
        (lambda k: gradops.scan(lambda h, k: (h, k.cos()), 0, gradops.sqrt(k))[1][0], -0.5),
        (lambda k: gradops.scan(lambda h, k: (h, gradops.cbrt(k**3)), 0, k)[1][0], 1),
    ],
)
def test_a_vanishing_slope_is_no_mask(device, call, limit):
    k = torch.tensor([0.0, 1.0, 1.0], device=device, requires_grad=True)
    for slope in (torch.autograd.grad(call(k), k)[0][0], torch.func.jacfwd(call)(k)[0]):
        assert slope.isnan() or slope == limit

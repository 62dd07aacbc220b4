"""A fused function computes what the plain one does, whatever its Python code does."""

import concurrent.futures
import os
import random
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusing import assert_fuses_alike, blindly, leaves, nodes_of
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradops


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2 + 1

    @staticmethod
    def backward(context, grad):
        return -3 * grad * context.saved_tensors[0].cos()


def hooked(x, y, state):
    z = x * y
    if z.requires_grad:
        z.register_hook(lambda grad: None if grad is None else grad * 0.5)
    return z + 1


def escapes(x, y, state):
    state.escaped.append(x)
    if x.requires_grad and not x.is_leaf:
        x.retain_grad()
    return x * y


def without_grad(x, y, state):
    with torch.no_grad():
        z = x.sin() * y
    return z * x


def overwritten(x, y, state):
    z = x + y
    w = z.tanh() * 0.5
    z.mul_(0.5)
    return z + w


def through_a_view(x, y, state):
    z = (x + y).clone()
    first = (z + 1).sigmoid()
    z.view(-1)[:1] += 1 if z.is_contiguous() else 0
    return first * z


def through_numpy(x, y, state):
    z = (state.shared + x).sin()
    state.array += 0.125
    return z + state.shared


def through_detach(x, y, state):
    z = x + 1
    z.detach().add_(0.5)
    return z * y


def made_a_leaf(x, y, state):
    z = x.detach() * 2
    before = (z + y).sin()
    state.escaped.append(z.requires_grad_())
    return before + z.sin()


def inner_gradient(x, y, state):
    z = x * y + 1
    if not z.requires_grad:
        return z
    return torch.autograd.grad(z.sin() * z, z, torch.ones(z.shape, dtype=z.dtype), create_graph=True)[0]


STEPS = [
    *[lambda x, y, state, f=f: f(x) for f in [torch.sin, torch.tanh, torch.sigmoid, F.silu, F.softplus, torch.neg]],
    *[lambda x, y, state, f=f: f(x, y) for f in [torch.add, torch.sub, torch.mul, torch.maximum] * 2],
    lambda x, y, state: x * state.number + 1,
    lambda x, y, state: x / (y * y + 1),
    lambda x, y, state: torch.log(1 + x.exp()) - torch.log(1 - y.tanh().sigmoid()),
    lambda x, y, state: (x * x + y * y + 1).sqrt(),
    lambda x, y, state: 1 - state.remember(x.sigmoid()),
    lambda x, y, state: torch.where(state.remember(x > 0.51), y, x.cos()),
    lambda x, y, state: x.detach() * y,
    lambda x, y, state: (x * y).sum() / 8,
    lambda x, y, state: (x + y).mean(-1, keepdim=True),
    lambda x, y, state: x * (y.detach() * 3.3).long(),
    lambda x, y, state: (x > 0.51).double() * y + (x.float() > 0.61),
    lambda x, y, state: x + 1 if y.sum() > 0.51 else x - 1,
    lambda x, y, state: x + y.flatten().tolist()[0],
    lambda x, y, state: x.mT.mT * 2 if x.dim() == 2 else x[None],
    lambda x, y, state: x.softmax(-1),
    lambda x, y, state: x + torch.randn_like(y),
    lambda x, y, state: x.data * y,
    lambda x, y, state: Reverse.apply(x),
    lambda x, y, state: checkpoint(lambda a, b: (a * b).sin() * a, x, y, use_reentrant=False),
    *[hooked, escapes, without_grad, overwritten, through_a_view, through_numpy, through_detach, made_a_leaf],
    inner_gradient,
]


class Program:
    def __init__(self, seed):
        self.seed, self.escaped, self.number = seed, [], 0.3
        self.array = torch.zeros(1, dtype=torch.float64).numpy()
        self.shared = torch.from_numpy(self.array)

    def remember(self, x):
        self.escaped.append(x)
        return x

    def __call__(self, *inputs):
        draw, values = random.Random(self.seed), list(inputs)
        steps = STEPS[: draw.choice([14, 26, len(STEPS)])]
        for _ in range(draw.randrange(2, 16)):
            values.append(
                draw.choice(steps)(
                    values[-1 if draw.random() < 0.6 else draw.randrange(len(values))], draw.choice(values), self
                )
            )
            if draw.random() < 0.6 and len(values) > 2:
                del values[draw.randrange(len(values) - 1)]
        return values[-draw.randint(1, 3) :]


def observed(seed, wrap):
    torch.manual_seed(seed)
    program, found = Program(seed), []
    function, inputs = wrap(program), leaves((3, 4), (4,), (3, 4), ())
    inputs[2].requires_grad_(False)
    for program.number in [0.3, 2, 0.7]:
        outputs = function(*inputs)
        found += [y.requires_grad for y in outputs + program.escaped] + [y.stride() for y in outputs] + outputs
        if terms := [y.sin().sum() for y in outputs if y.requires_grad]:
            wanted = [x for x in inputs + program.escaped if x.requires_grad]
            first = torch.autograd.grad(sum(terms), wanted, create_graph=True, materialize_grads=True)
            sum(terms).backward(retain_graph=True)
            found += [
                *first,
                *[torch.zeros_like(x) if x.grad is None else x.grad.clone() for x in wanted if x.retains_grad],
            ]
            if terms := [y.sin().sum() for y in first if y.requires_grad]:
                # Within a gradient, the part of an intermediate depends on what each op happens to save.
                found += torch.autograd.grad(sum(terms), wanted[:3], materialize_grads=True)
        found += program.escaped
        program.escaped = []
    return found


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize("first", range(0, int(os.environ.get("GRADOPS_FUZZ_SEEDS", 200)), 50))
def test_random_programs(first, is_blind):
    for seed in range(first, first + 50):
        expected = observed(seed, lambda program: program)
        with blindly(is_blind):
            got = observed(seed, gradops.fuse)
        torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-8, msg=lambda text, seed=seed: f"{seed}: {text}")


def wave(x, a):
    return torch.where(x > 0.5, x + (a * x).sin() ** 2 / (a + 1e-3), torch.maximum(x * a, -x).tanh())


def test_a_run_saves_only_the_inputs_that_its_gradient_reads():
    x, a, b = leaves((50, 40), (40,), (50, 40))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.untyped_storage().nbytes()) or t, lambda t: t
    ):
        y = gradops.fuse(lambda x, a, b: wave(x, a) + b)(x, a, b)
    assert len(nodes_of(y)) == 1 and sum(saved) <= x.nbytes + a.nbytes + 8


WRITES = {
    "in place": lambda x: x.add_(1),
    "data": lambda x: x.data.mul_(2),
    "with no route": lambda x: x.data.lerp_(2 * x.data, 0.5),
    "by index": lambda x: x.__setitem__(0, 5),
    "the middle of its data": lambda x: x.data[1:-1].zero_(),
    "out": lambda x: torch.cumsum(torch.ones(1).double(), 0, out=x.data[1:2]),
    "a list": lambda x: torch._foreach_add_([x.data[1:2]], 1),
    "our own op": lambda x: gradops.inplace.add_(x.data[1:2], 1),
    "running statistics": lambda x: torch.batch_norm_update_stats(x.new_ones(2, 1), x.data[1:2], x.new_ones(1), 0.5),
    "a change of shape first": lambda x: x.unsqueeze_(0).squeeze_(0).data[1:2].zero_(),
    "dlpack": lambda x: torch.from_dlpack(x.detach())[1:2].zero_(),
    "numpy": lambda x: x.detach().numpy().__setitem__(1, 5),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_input_that_torch_would_not_save_may_be_overwritten(write, size, is_inside):
    (x,) = leaves((size,))
    y = gradops.fuse(lambda h: (h + 1).tanh())(h := x * 1)
    (gradops.fuse(WRITES[write]) if is_inside else WRITES[write])(h)
    assert not torch.equal(h, x)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, (x + 1).tanh())))


def test_an_input_from_numpy_may_be_refilled():
    (x,), array = leaves((5000,)), torch.ones(5000, dtype=torch.float64).numpy()
    y = gradops.fuse(lambda x, shift: (x + shift).tanh())(x, torch.from_numpy(array))
    array[1:-1] = 5
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, (x + 1).tanh())))


def test_a_write_from_another_thread_raises():
    y = gradops.fuse(lambda h: (h + 1).tanh())(h := leaves((5000,))[0] * 1)
    concurrent.futures.ThreadPoolExecutor(1).submit(h.data.add_, 1).result()
    with pytest.raises(RuntimeError, match=r"gradops\.fuse.*modified by an inplace operation.*clone"):
        y.sum().backward()


def test_overwriting_an_input_raises_as_in_torch_and_under_hooks():
    for call in [
        gradops.fuse(lambda x: x.sin() * 2),
        partial(checkpoint, gradops.fuse(lambda x: (x + 1).exp()), use_reentrant=False),
    ]:
        y = call(x := leaves((5000,))[0] * 1)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_two_losses_with_an_optimiser_each():
    x, p, q = leaves(*[(5000,)] * 3)
    first, second = gradops.fuse(lambda x: ((x * p).sin(), (x * q).cos()))(x.detach())
    first.sum().backward()
    torch.optim.Adam([p], foreach=True).step()
    second.sum().backward()
    torch.testing.assert_close(q.grad, -x * (x * q).sin())


def test_no_hook_runs_for_a_leaf_that_a_result_does_not_depend_on():
    (x, p, q), calls = leaves((3,), (3,), (3,)), []
    p.register_hook(calls.append)
    q.register_post_accumulate_grad_hook(calls.append)
    gradops.fuse(lambda: ((x * 2).sin(), (x + p).cos(), (x + q).cos()))()[0].sum().backward()
    assert not calls


def test_the_default_type_may_change():
    def function(mask):
        torch.set_default_dtype(torch.float64)
        try:
            return mask * 0.5, torch.where(mask, 1.0, 0.0) + 1
        finally:
            torch.set_default_dtype(torch.float32)

    assert_fuses_alike(function, [torch.tensor([True, False])])


@pytest.mark.parametrize("wrap", [gradops.fuse, gradops.patch()])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_sparse_gradient(wrap, shape):
    def function(table, gain):
        return F.embedding(torch.tensor([0]), table * gain, sparse=True).sum()

    inputs = leaves((2, 3), shape)
    for got, expected in zip(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (wrap(function), function)), strict=True
    ):
        torch.testing.assert_close(got.to_dense(), expected.to_dense())


def test_another_thread_may_begin_the_backward_pass():
    def function(x):
        return concurrent.futures.ThreadPoolExecutor(1).submit(torch.autograd.grad, (x * x).sum(), x).result()

    assert_fuses_alike(function, leaves((3,)))


def test_each_result_may_have_a_backward_pass_of_its_own():
    x, w = leaves((3,), (3,))
    first, second, third = gradops.fuse(lambda x, h: (x.sin() * 2, x.cos() * 3, h * h + 1))(x, w.exp())
    for y in (first, second, third):
        y.sum().backward()
    torch.testing.assert_close([x.grad, w.grad], [2 * x.cos() - 3 * x.sin(), 2 * (2 * w).exp()])
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def test_a_detached_state_cuts_the_graph():
    (w,), step = leaves((3,)), gradops.fuse(lambda h, w: (h.detach() * w).tanh())
    h = torch.ones(3)
    for _ in range(3):
        (h := step(h, w)).sum().backward()
    assert len(nodes_of(h)) == 1


def test_a_weight_that_is_frozen_for_a_while():
    def function(x, w):
        before = x * w + 1
        w.requires_grad_(False)
        frozen = x * w + 2
        w.requires_grad_(True)
        return before * frozen

    assert_fuses_alike(function, leaves((3,), (3,)), order=1)


def test_data_that_is_replaced():
    def function(x, w):
        before = x * w + 1
        w.data = torch.zeros_like(w)
        return before + w

    assert_fuses_alike(function, leaves((3,), (3,)), order=0)


def test_running_statistics_are_read_before_they_change():
    def function(x):
        mean, variance = torch.zeros(4).double(), torch.ones(4).double()
        before = mean * 2 + variance
        return before, F.batch_norm(x, mean, variance, training=True), mean * 2 + variance

    assert_fuses_alike(function, leaves((3, 4)))


def test_memory_can_be_read_in_any_way():
    def function(x):
        pool = concurrent.futures.ThreadPoolExecutor(1)
        readers = [
            torch.Tensor.numpy,
            torch.Tensor.tolist,
            torch.from_dlpack,
            lambda y: pool.submit(torch.sin, y).result(),
        ]
        return [str(read(x * 2 + 1)) for read in readers], (x * 2).untyped_storage().tolist(), (x * 2).data_ptr() > 0

    assert gradops.fuse(function)(torch.ones(2)) == function(torch.ones(2))


def test_a_write_behind_the_dispatcher_raises():
    def function(x):
        y = x * 2 + 1
        torch.autograd.graph.increment_version(x)
        return y

    with pytest.raises(RuntimeError, match=r"gradops\.fuse.*give it a clone$"):
        gradops.fuse(function)(torch.ones(2))


def test_an_exception_leaves_whole_tensors_and_no_state():
    kept = []

    def function(x):
        kept.append(x * 2 + 1)
        raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        gradops.fuse(function)(torch.ones(2))
    assert kept[0].tolist() == [3, 3]
    assert nodes_of(leaves((2,))[0].sin() * 2) == ["MulBackward0", "SinBackward0"]


def test_modes_and_transforms_may_begin_within():
    def function(x):
        y = x * 2 + 1
        with FlopCounterMode(display=False) as counter:
            z = (y * 3) @ y.T
        with torch.inference_mode():
            constant = x * 5 + 1
        slopes = torch.func.vmap(torch.func.grad(lambda row: (row.sin() * y[0]).sum()))(x * 3)
        return (
            z,
            slopes * constant.clone(),
            torch.func.jvp(torch.sin, (y + 1,), (y * 2,))[1] * counter.get_total_flops(),
        )

    assert_fuses_alike(function, leaves((3, 4)))


def test_a_long_loop_holds_little_and_stays_right():
    def function(x):
        for k in range(3000):
            x = (x * 0.9).tanh() + 1 / (k + 1)
        return x

    assert_fuses_alike(function, leaves((3,)), order=1)
    references = []

    def total():
        result = 0
        for _ in range(40):
            references.append(weakref.ref(term := torch.ones(1 << 20)))
            result = result + term
            assert sum(x() is not None for x in references) < 16
        return result

    assert gradops.fuse(total)()[0] == 40


def test_nothing_outlives_the_results():
    (x,) = leaves((3,))
    reference = weakref.ref(h := x.exp())
    storage = weakref.ref(h.untyped_storage())
    y = gradops.fuse(lambda h: (h * 2).sin())(h)
    del h
    y.sum().backward()
    assert reference() is None and storage() is None

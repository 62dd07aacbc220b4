"""The op that runs any graph, against the same function in stock torch."""

import itertools

import pytest
import torch
from graphs import LSTM_CELL, RandomGraph, lstm_cell, run
from helpers import assert_same, threads
from op_table import FLOAT_TYPES
from torch import func

from gradops import _C

# A pattern of each rewrite in simplify.cpp, as operations on the inputs $0, $1 and $2.
SIGNED = ["$3 $1", "$1 $3", "$3 $3", "$3 -1", "-1 $3", "$3 2.5", "0 $3"]
REWRITTEN = ["_flat 0 $0", "mul 0 1 $0", "mul 0 $0 1", "neg 0 $0; square 0 $3", "pow 0 $0 2", "neg 1 $0 $1"]
REWRITTEN += [f"{name} {mask} $0 $1 $2" for name in ["mul", "_times"] for mask in [1, 2]]
REWRITTEN += [
    "mul 1 1 $1 $2",
    "_select 2 $0 $1 $2 $2",
    "_select 4 $0 $1 $2 $2",
    "square 1 $0 $1",
    "_exp_from_output 1 $0 $1",
]
REWRITTEN += [f"neg 0 $0; {name} 0 {pair}" for name in ["add", "sub", "mul", "div", "_times"] for pair in SIGNED]
REWRITTEN += ["neg 0 $0; neg 0 $3", "neg 0 $0; sin 1 $3 $1", "_times 0 $0 inf", "_times 0 0 $0"]


def derivatives(function, tensors, order):
    """The outputs, and then the gradients of a function of each order's results."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    orders = [function(*leaves)]
    for _ in range(order):
        loss = sum((k + 1) * y.atan().sum() for k, y in enumerate(orders[-1])) + sum(x.sin().sum() for x in leaves)
        orders.append(torch.autograd.grad(loss, leaves, create_graph=True))
    return [list(results) for results in orders]


@pytest.mark.parametrize("seed", range(25))
def test_values_and_three_derivatives(target, seed):
    graph = RandomGraph(seed)
    tensors = graph.tensors(device=target)
    torch.testing.assert_close(derivatives(graph, tensors, 3), derivatives(graph.in_torch, tensors, 3))


@pytest.mark.parametrize("seed", range(25))
def test_forward_mode_and_vmap(device, seed):
    graph = RandomGraph(seed, shape=(2, 3, 4))
    tensors, tangents = (tuple(graph.tensors(device=device)) for _ in range(2))
    k, batch = seed % len(tensors), list(tensors)
    batch[k] = torch.stack([tensors[k], tangents[k]], -1)

    def transformed(f):
        def in_one(x):
            return sum(y.sin().sum() for y in f(*tensors[:k], x, *tensors[k + 1 :]))

        batched = func.vmap(f, tuple(-1 if j == k else None for j in range(len(batch))))
        return func.jvp(f, tensors, tangents), batched(*batch), func.hessian(in_one)(tensors[k])

    torch.testing.assert_close(transformed(graph), transformed(graph.in_torch))


@pytest.mark.parametrize(("inputs", "operations", "outputs"), [(3, 600, 2), (40, 200, 30), (150, 400, 90)])
@pytest.mark.parametrize("seed", range(3))
def test_a_graph_beyond_the_limits_of_a_program(target, seed, inputs, operations, outputs):
    graph = RandomGraph(seed, inputs, operations, outputs, shape=(3, 11))
    tensors = graph.tensors(device=target)
    torch.testing.assert_close(derivatives(graph, tensors, 2), derivatives(graph.in_torch, tensors, 2))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_an_element_has_the_same_bits_in_any_call(target, seed, dtype):
    """A large call computes rows and numbers once, and may use threads. One with dense inputs has nothing to hoist."""
    graph = RandomGraph(seed, operations=30, shape=(9, 20, 130))
    graph.returned = [(node, 0, 0) for node, _, _ in graph.returned]
    tensors = graph.tensors(dtype, target)
    got = threads(3)(graph)(*tensors)
    assert_same(graph(*(x.expand(graph.shape).contiguous() for x in tensors)), got)
    assert_same(graph(tensors[0].mT.contiguous().mT, *tensors[1:]), got)
    exact = graph.in_torch(*(x.double() for x in tensors))
    eps = torch.finfo(dtype).eps
    tolerances = {"rtol": eps, "atol": eps / 4} if dtype.itemsize == 2 else {"rtol": 64 * eps, "atol": 64 * eps}
    torch.testing.assert_close([y.double() for y in got], exact, **tolerances)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (70, 1, 300)], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_sums_of_any_shape_and_layout(target, seed, shape):
    graph = RandomGraph(seed, outputs=5, shape=shape)
    tensors = graph.tensors(device=target)
    tensors[0] = tensors[0].transpose(0, -1).contiguous().transpose(0, -1)
    torch.testing.assert_close(derivatives(graph, tensors, 1), derivatives(graph.in_torch, tensors, 1))


def launches_of(work):
    before = _C.instruction_set()
    _C.use_instruction_set("cuda-simulator")
    try:
        return len(_C.count_simulated_launches(work))
    finally:
        _C.use_instruction_set(before)


needs_simulator = pytest.mark.skipif("cuda-simulator" not in _C.instruction_sets(), reason="it counts the launches")


def test_an_lstm_cell(target):
    tensors = torch.randn(5, 7, 33, dtype=torch.float64, device=target).unbind()
    torch.testing.assert_close(
        derivatives(lambda *x: run(LSTM_CELL, *x), tensors, 3), derivatives(lstm_cell, tensors, 3)
    )


@needs_simulator
def test_the_second_derivative_of_an_lstm_cell_is_one_kernel():
    leaves = [torch.randn(64, requires_grad=True) for _ in range(7)]
    first = torch.autograd.grad(run(LSTM_CELL, *leaves[:5]), leaves[:5], leaves[5:], create_graph=True)
    directions = torch.randn(5, 64).unbind()
    assert launches_of(lambda: torch.autograd.grad(first, leaves, directions)) == 1


@needs_simulator
def test_what_depends_only_on_a_row_is_computed_apart():
    text, x = "v1 tt; lgamma 0 $1; mul 0 $0 $2; return $3", torch.rand(128, 128)
    assert [launches_of(lambda y=y: run(text, x, y)) for y in [x, x[0], x[:, :1], x[0, 0], x[0].expand(128, 128)]] == [
        1,
        *[2] * 4,
    ]
    assert launches_of(lambda: run(text, x[:8], x[0])) == 1


def test_a_rule_that_stands_alone(target):
    a, x = torch.rand(2, 50, dtype=torch.float64, device=target)
    (got,) = run("v1 tt; exp 0 $0; betainc 0 $2 1 $1; mul 0 $3 $1; return $4", a, x)
    torch.testing.assert_close(got, x ** (a.exp() + 1))


def test_run_time_numbers_change_at_no_cost(device):
    x = torch.randn(5, device=device, requires_grad=True)
    for number in [0.5, -3.0, 7]:
        (y,) = run("v1 nt; mul 0 $0 $1; sin 0 $2; return $3", number, x)
        torch.testing.assert_close(
            [y, *torch.autograd.grad(y.sum(), x)], [(number * x).sin(), number * (number * x).cos()]
        )


def test_inputs_and_outputs_of_mixed_types(target):
    x, mask = torch.randn(4, 70, device=target, requires_grad=True), torch.rand(4, 1, device=target) < 0.5
    half, count = torch.randn(70, device=target).half().requires_grad_(), torch.arange(70, device=target).short()
    text = (
        "v1 tttt; mul 0 $0 $2; _select 0 $1 $4 $3; _less 0 $0 $2; _trunc 0 $5; "
        "return $6:bool $5:bfloat16 $7:int16 $5 $6:int64:sum=1:drop=1"
    )

    def in_torch():
        y = torch.where(mask, x * half, count)
        return [x < half, y.bfloat16(), y.short(), y, (x < half).sum(-1)]

    got, expected = run(text, x, mask, half, count), in_torch()
    assert_same(got, expected)
    assert [y.requires_grad for y in got] == [False, True, False, True, False]
    grad = torch.randn_like(got[1])
    torch.testing.assert_close(*(torch.autograd.grad(y[1], [x, half], grad) for y in (got, expected)))


def test_derivatives_keep_the_precision_of_inputs_that_they_do_not_read(target):
    x = torch.tensor([100.0], device=target, requires_grad=True)
    (y,) = run("v1 tt; exp 0 $0; log 0 $2; add 0 $3 $1 1; return $4", x, torch.tensor([1], device=target))
    assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (101, 1)
    half, full, grad = torch.randn(9, device=target).bfloat16(), torch.randn(9, device=target), torch.tensor(0.1)
    (y,) = run("v1 tt; mul 0 $0 $1; return $2:sum=1:drop=1", half, full.requires_grad_())
    assert_same(torch.autograd.grad(y, full, grad.to(target))[0], half.float() * grad)
    text = "v1 tt; exp 0 $0; add 0 $2 $1 1; return $3"
    _, tangent = func.jvp(lambda x: run(text, x, full.detach()), (half,), (half,))
    torch.testing.assert_close(tangent[0], half.float() * half.float().exp())


@pytest.mark.parametrize("count", range(19, 27))
def test_an_early_output_beside_many_temporaries(target, count):
    x = torch.rand(64, dtype=torch.float64, device=target)
    parts = ["v1 t", "cos 0 $0", "sin 0 $0", *(f"sin 0 ${k}" for k in range(2, count + 1))]
    parts += [f"add 0 ${count - k} ${count + 1 + k} 1" for k in range(count - 1)]
    parts += [f"betainc 0 1 1 ${2 * count}", f"return $1 ${2 * count + 1}"]
    sines = list(itertools.accumulate(range(count), lambda y, _: y.sin(), initial=x / 32))[1:]
    torch.testing.assert_close(run("; ".join(parts), x / 32), [(x / 32).cos(), sum(sines)])


@pytest.mark.parametrize("text", REWRITTEN)
def test_a_rewrite_keeps_every_value(target, text):
    """The truth is the ops of the rules, one by one."""
    values = list(torch.cartesian_prod(*[torch.tensor([0, 1, -2.5, 3e38, torch.inf, torch.nan], device=target)] * 3).T)
    alpha = " 1" if " add " in text or " sub " in text else ""
    got = run(f"v1 ttt; {text}{alpha}; return ${2 + len(text.split(';'))} $0", *values)[0]
    for name, mask, *words in map(str.split, text.split(";")):
        given = [values[int(x[1:])] if x[0] == "$" else torch.full_like(values[0], float(x)) for x in words]
        several = f"_{name.lstrip('_')}_backward_{' xy z'[int(mask)]}"
        op = name if mask == "0" else f"{name}_backward" if len(words) == 2 else several
        values.append(getattr(torch.ops.gradops, op)(*given))
    assert_same(got, values[-1])


def test_long_integers_keep_their_digits(target):
    count = torch.tensor([2**24, 2**24 + 1, 2**52 + 1], device=target)
    same, following = run("v1 t; _equal 0 $0 16777217; add 0 $0 1 1; return $1:bool $2:int64", count)
    assert same.tolist() == [False, True, False] and following.tolist() == (count + 1).tolist()


def test_a_value_with_partials_of_its_own(device):
    """A spike, whose slope is that of a soft step."""
    text = "v1 tt; _less 0 0 $0; mul 0 $0 $1; cos 0 $3; custom $2 $0 $4; mul 0 $5 $0; return $6"

    def in_torch(x, k):
        return [((x > 0) + (x * k.detach()).sin() / k.detach() - ((x * k).sin() / k).detach()) * x]

    x, k = torch.randn(2, 9, dtype=torch.float64, device=device)
    ours, truth = (derivatives(lambda x, f=f: f(x, k), [x], 3) for f in [lambda *given: run(text, *given), in_torch])
    torch.testing.assert_close(ours, truth)
    assert torch.autograd.grad(run(text, x, k.requires_grad_())[0].sum(), k, allow_unused=True) == (None,)


SPECIAL = [0, 0.5, 1, 1.5, 2.5, 2.75, 1e-8, 6e-8, 3e-8, 1e-40, 1e-45, 65504, 65519.99, 65520, 3.39e38, 3.4e38, 1e39]
SPECIAL += [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-24, 2**23 + 0.5, 2**60, torch.inf, torch.nan]
UNARY = {"_floor": torch.floor, "_ceil": torch.ceil, "_trunc": torch.trunc, "_round": torch.round, "_sign": torch.sign}
UNARY |= {f"_to_{t}": lambda x, t=t: x.to(getattr(torch, t)).to(x.dtype) for t in ["float32", "float16", "bfloat16"]}
BINARY = {"_less": torch.lt, "_less_equal": torch.le, "_equal": torch.eq, "_not_equal": torch.ne}
BINARY |= {"_and": torch.logical_and, "_or": torch.logical_or, "_xor": torch.logical_xor}
BINARY |= {"_maximum": torch.maximum, "_minimum": torch.minimum}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_the_rules_that_only_graphs_have(target, name, dtype):
    x = torch.cat([torch.tensor(SPECIAL, dtype=dtype), torch.randn(40, dtype=dtype) * 10 ** torch.randn(40)])
    x = torch.cat([x, -x])
    operands = [x] if name in UNARY else [y.contiguous() for y in torch.broadcast_tensors(x, x[:, None])]
    leaves = [x.clone().requires_grad_() for x in operands]
    expected, count = (UNARY | BINARY)[name](*leaves).to(dtype), len(operands)
    start = f"v1 {'t' * count}; {name} 0 {' '.join(f'${k}' for k in range(count))}; return ${count}"
    for text in [start, f"{start} $0"]:  # its own kernel, and a step of a program
        given = [x.to(target).detach().requires_grad_() for x in operands]
        got = run(text, *given)[0].cpu()
        assert_same(got, expected)
        assert name not in UNARY or torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())
        slopes = torch.autograd.grad(got.sum(), given)
        truth = torch.autograd.grad(expected.sum(), leaves, retain_graph=True) if expected.requires_grad else None
        assert_same([y.cpu() for y in slopes], list(truth or map(torch.zeros_like, leaves)))


def test_the_last_output_may_overwrite_the_gradient():
    """The gradient is read by every step, and only the engine holds it."""
    for seed in range(20):
        graph = RandomGraph(seed, operations=400 if seed % 2 else 14, shape=(3000,))
        leaves = [x.requires_grad_() for x in graph.tensors()]
        losses = [sum(y.sin().sum() for y in f(*leaves)) + leaves[0].sum() for f in (graph, graph.in_torch)]
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, materialize_grads=True) for y in losses))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("seed", range(2))
def test_compiled(device, seed, backend):
    graph = RandomGraph(seed + 1)
    tensors = graph.tensors(device=device)
    text, numbers = graph.text, [x for x in graph.with_numbers(tensors) if not torch.is_tensor(x)]
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: torch.ops.gradops._graph(x, numbers, text), backend=backend, fullgraph=True)

    def step(function):
        leaves = [x.detach().requires_grad_() for x in tensors]
        outputs = function(*leaves)
        return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves, materialize_grads=True)

    torch.testing.assert_close(step(compiled), step(graph.in_torch))


@pytest.mark.parametrize("seed", range(3))
def test_exported_and_stored(tmp_path, seed):
    graph = RandomGraph(seed)
    module, tensors = type("Model", (torch.nn.Module,), {"forward": lambda self, *x: graph(*x)})(), graph.tensors()
    torch.export.save(torch.export.export(module, tuple(tensors)), tmp_path / "graph.pt2")
    loaded = torch.export.load(tmp_path / "graph.pt2").module()
    torch.testing.assert_close(derivatives(loaded, tensors, 1), derivatives(graph.in_torch, tensors, 1))


def test_a_graph_outlives_the_cache():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    (y,) = run("v1 t; sin 0 $0; mul 0 $1 0.123; return $2", x)
    for k in range(5000):
        run(f"v1 t; mul 0 $0 {k}; return $1", x.detach())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 0.123 * x.cos())

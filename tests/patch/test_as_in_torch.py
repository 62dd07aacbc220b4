"""What programs observe of a call beside its numbers is the same under the patch."""

import contextlib
import itertools
from functools import partial

import linalg_table
import pytest
import reduction_table
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, ran_on_gradops, value_and_gradients
from op_table import FLOAT_TYPES, STOCK_OPS
from patching import ALL, STOCK, leaf, routed
from torch import distributions
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from truth import hard_points

import gradops
from gradops._patch.names import OPS

each_patch = pytest.mark.parametrize("patch", [gradops.patch(), gradops.patch(only=OPS)], ids=["default", "named"])
WITH_NUMBERS = {
    **{f"x ** {y}": lambda x, y=y: x**y for y in (2, 3, 0.5, -0.5, -1, -2, 1.7)},
    **{f"x / {y}": lambda x, y=y: x / y for y in (3, 0.25, 0)},
    "x / a CPU scalar": lambda x: x / torch.tensor(3.0),
    "3 / x": lambda x: 3 / x,
    "x * 0.3": lambda x: x * 0.3,
    "x % 0.3": lambda x: x % 0.3,
    "x + 0.3 x": lambda x: torch.add(x, x.flip(0), alpha=0.3),
    "0.3 - x": lambda x: 0.3 - x,
}


def assert_same_in_each_grad_mode(function, operands):
    """To the bit, with the sign of a zero."""
    plain, recorded = function(*operands), function(*(x.clone().requires_grad_() for x in operands)).detach()
    assert_same(recorded, plain)
    assert_same(recorded.signbit() | recorded.isnan(), plain.signbit() | plain.isnan())


@each_patch
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_values_do_not_depend_on_grad_mode(device, stock_op, dtype, patch):
    if dtype.itemsize == 2 and (
        stock_op.name in ("gammainc", "gammaincc") or (stock_op.name, device) == ("angle", "cuda")
    ):
        dtype = torch.float32  # torch has no others
    hard = torch.tensor(hard_points(stock_op, dtype, 100, order=1, seed=1), dtype=dtype).T
    operands = [torch.cat(pair).to(device) for pair in zip(stock_op.operands((4000,), dtype), hard, strict=True)]
    with patch:
        assert_same_in_each_grad_mode(stock_op.in_torch, operands)


@each_patch
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("function", WITH_NUMBERS.values(), ids=WITH_NUMBERS)
def test_values_with_numbers_do_not_depend_on_grad_mode(device, function, dtype, patch):
    x = torch.cat([torch.randn(40000), torch.tensor([0.0, -0.0, -0.6, torch.inf, -torch.inf])]).to(device, dtype)
    with patch:
        assert_same_in_each_grad_mode(function, [x])


def unused_inputs(function, operands, wanted):
    """For each first derivative that is wanted: which of the operands and the incoming gradient it does not use."""
    leaves = [x.clone().requires_grad_() for x in operands]
    grad = torch.ones_like(value := function(*leaves), requires_grad=True)
    slopes = torch.autograd.grad(value, [leaves[k] for k in wanted], grad, create_graph=True)
    twice = partial(torch.autograd.grad, inputs=leaves, allow_unused=True, retain_graph=True)
    return [[y is None for y in twice(slope.sum())] if slope.requires_grad else None for slope in slopes]


@each_patch
def test_an_unused_input_gets_none_as_in_torch(stock_op, patch):
    operands = stock_op.operands()
    places = range(len(operands))
    for wanted in (chosen for count in places for chosen in itertools.combinations(places, count + 1)):
        try:
            expected = unused_inputs(stock_op.in_torch, operands, wanted)
        except RuntimeError:  # torch lacks one of these derivatives
            continue
        got = patch(unused_inputs)(stock_op.in_torch, operands, wanted)
        assert [ours for ours, theirs in zip(got, expected, strict=True) if theirs] == [x for x in expected if x]


@pytest.mark.parametrize("function", [torch.clamp, torch.clamp_min, torch.clamp_max])
def test_the_gradient_of_a_clamp_does_not_use_its_operands(function):
    x, bound = leaf(1.0, 3.0), leaf(2.0, 2.0)
    with gradops.patch():
        for y in (function(x, 2.0), function(x, bound)):
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            assert ran_on_gradops(y) and torch.autograd.grad(slope.sum(), [x, bound], allow_unused=True) == (None, None)


def test_copysign_is_flat_at_zero(device):
    x, y = torch.tensor([[0.0, -0.0, 0.0, 2.0, -2.0], [1.0, 1.0, -1.0, -1.0, -1.0]], device=device)
    for function in (torch.copysign, lambda x, y: x.clone().copysign_(y), lambda x, y: x.copysign(-1) + 0 * y):
        assert_same(gradops.patch()(value_and_gradients)(function, [x, y]), value_and_gradients(function, [x, y]))


def test_a_grad_fn_is_a_node():
    assert isinstance(gradops.tanh(leaf(0.5)).grad_fn, torch.autograd.graph.Node)
    assert_runs(
        "import torch\n"
        "with torch.inference_mode(), torch.device('meta'): import gradops\n"
        "assert isinstance(gradops.norm(torch.ones(2, requires_grad=True)).grad_fn, torch.autograd.graph.Node)"
    )


@pytest.mark.parametrize("only", ["sigmoid", ["sigmoid", "log"], OPS], ids=["one", "two", "all"])
def test_naming_an_op_keeps_its_slope(only):
    def loss(x):
        return F.binary_cross_entropy(x.sigmoid(), torch.zeros_like(x), reduction="sum")

    x = torch.tensor([5.0, 15.0, 17.0, 30.0])
    torch.testing.assert_close(
        gradops.patch(only=only, stabilize=False)(value_and_gradients)(loss, [x]), value_and_gradients(loss, [x])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_shape_of_zero_is_drawn(device, dtype):
    shapes = torch.tensor([0.0, 5.0], dtype=dtype, device=device, requires_grad=True)
    with gradops.patch():
        assert distributions.NegativeBinomial(shapes, probs=shapes.new_tensor(0.5)).sample()[0] == 0
        for draw in [
            distributions.Gamma(shapes, 1.0, validate_args=False).rsample(),
            distributions.Beta(shapes, 2.0, validate_args=False).rsample(),
            distributions.Dirichlet(shapes, validate_args=False).rsample(),
        ]:
            (slope,) = torch.autograd.grad(draw[0], shapes)
            assert 0 < draw[0] < 1e-37 and slope[0] == 0 and slope.isfinite().all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("patches_first", [False, True])
def test_products_are_counted(device, mode, patches_first):
    def flops(scope):
        x, counter = torch.randn(256, 4, 4, device=device, requires_grad=True), FlopCounterMode(display=False)
        with contextlib.ExitStack() as blocks:
            for block in [mode(), scope, counter] if patches_first else [mode(), counter, scope]:
                blocks.enter_context(block)
            if (y := (x @ x).sum()).requires_grad:
                y.backward()
        return counter.get_total_flops()

    assert flops(gradops.patch()) == flops(STOCK) > 0


def test_a_checkpointing_policy_saves_a_product(device):
    def keep_products(context, op, *args, **kwargs):
        seen.append(op)
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.bmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def step(x):
        contexts = partial(create_selective_checkpoint_contexts, keep_products)
        return checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts)

    x, seen = torch.randn(256, 4, 4, device=device), []
    got = gradops.patch()(value_and_gradients)(step, [x])
    assert torch.ops.aten.bmm.default in seen
    torch.testing.assert_close(got, value_and_gradients(step, [x]))


def types_under_autocast(function, operands, lower):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    with torch.autocast(leaves[0].device.type, lower):
        try:
            return [y.dtype for y in tree_leaves(function(*leaves))]
        except RuntimeError:  # the patch may take types that torch refuses
            return None


OTHER_CALLS = {
    "x ** 2": lambda x: x**2,
    "2 ** x": lambda x: 2**x,
    "1 / x": lambda x: 1 / x,
    "ldexp of integers": lambda x: torch.ldexp(x, torch.ones_like(x, dtype=torch.int32)),
    "square_": lambda x: x.clone().square_(),
    "F.normalize": F.normalize,
    "F.softmin": partial(F.softmin, dim=1),
    "F.softsign": F.softsign,
    "cross_entropy": lambda x: F.cross_entropy(x, x.argmax(1)),
    "cross_entropy of shares": lambda x: F.cross_entropy(x, x.detach()),
    "cross_entropy with smoothing": lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1, reduction="none"),
    "with logits": lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
    "cdist": lambda x: torch.cdist(x, x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "small products": lambda x: torch.bmm(*[x.expand(64, 8, 8)] * 2),
    "Gamma": lambda x: distributions.Gamma(x, 1.0).rsample(),
    "Beta": lambda x: distributions.Beta(x, x).rsample(),
    "Dirichlet": lambda x: distributions.Dirichlet(x).rsample(),
}


@each_patch
@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
def test_every_route_has_the_type_of_torch_under_autocast(device, lower, patch):
    calls = {name: (function, [torch.rand(8, 8) + 0.1]) for name, function in OTHER_CALLS.items()}
    calls |= {str(op): (op.in_torch, op.operands()) for op in STOCK_OPS}
    cases = [*reduction_table.ALL_CASES, *linalg_table.CASES]
    calls |= {str(case): (case.in_torch, case.operands(3, (2,))) for case in cases}
    differences = {}
    for (name, (function, operands)), first, rest in itertools.product(calls.items(), *[[lower, torch.float32]] * 2):
        given = [x.to(device, rest if k else first) if x.is_floating_point() else x for k, x in enumerate(operands)]
        expected, got = (scope(types_under_autocast)(function, given, lower) for scope in (lambda f: f, patch))
        if expected and got != expected:
            differences[name, first, rest] = got, expected
    assert differences == {}


def test_square_and_ldexp_follow_the_policy_of_pow():
    """As on CUDA, where a hand-written RMS norm counts on it."""

    def in_float32(x, y):
        with torch.autocast("cpu", enabled=False):
            return torch.pow(*(z.float() if torch.is_tensor(z) else z for z in (x, y)))

    x = leaf(300.0, 1.0, dtype=torch.float16)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu", torch.float16):
        for overload in ("Tensor_Scalar", "Scalar", "Tensor_Tensor"):
            library.impl(f"pow.{overload}", in_float32, "AutocastCPU")
        for function in (torch.square, lambda x: torch.ldexp(x, torch.full_like(x, 10))):
            assert_same(gradops.patch()(function)(x), function(x))
        assert ran_on_gradops(gradops.patch()(torch.square)(x)) and torch.square(x)[0] == 90000


def test_the_threads_of_data_parallel_follow_the_block(gpu):
    def apply():
        return torch.nn.parallel.parallel_apply([lambda x: routed()] * 2, [torch.ones(1, device=gpu)] * 2)

    assert gradops.patch()(apply)() == [ALL, ALL] and apply() == [[], []]
    with gradops.patch():
        assert gradops.patch(only="tanh")(apply)() == [["tanh"], ["tanh"]]


def test_the_first_patch_registers_no_kernel():
    """The dispatcher has no lock, so that would race with a thread that is calling those ops."""
    assert_runs("""if True:
        import torch, gradops
        kernels = lambda: [torch._C._dispatch_dump(name) for name in torch._C._dispatch_get_all_op_names()]
        before = kernels()
        with gradops.patch(stabilize=True), gradops.audit():
            pass
        assert kernels() == before
    """)


def test_an_interrupted_import_of_dtensor_can_be_repeated():
    assert_runs("""if True:
        import sys, torch, gradops
        from gradops._integrations import dtensor
        def interrupt(frame, event, argument):
            if frame.f_code is dtensor.overload_of.__code__ and next(calls) == 50:
                raise KeyboardInterrupt
        calls = iter(range(10**6))
        sys.settrace(interrupt)
        try:
            import torch.distributed.tensor
            sys.exit("it was not interrupted")
        except KeyboardInterrupt:
            sys.settrace(None)
        import torch.distributed.tensor.experimental
        from torch.distributed.tensor import DTensor, Shard
        known = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        assert {dtensor.overload_of(op) for op in gradops._C.kernel_ops() if op.kind != "totals"} <= known.keys()
        assert torch.distributed.tensor.placement_types.Shard is Shard
    """)

"""gradops.inplace against the out-of-place ops."""

import itertools

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import BY_NAME, FLOAT_TYPES
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import gradops
from gradops import inplace

# For each function, the operands that keep x from being overwritten if they require grad.
BLOCKING = {
    **dict.fromkeys(["add", "sub", "neg"], ()),
    **dict.fromkeys(["mul", "div"], (1,)),
    **dict.fromkeys(["pow", "atan2"], (0, 1)),
    **dict.fromkeys(["square", "sqrt", "reciprocal", "abs", "exp", "log", "atan"], (0,)),
}
BINARY = [name for name in BLOCKING if len(BY_NAME[name].domains) == 2]
each_name = pytest.mark.parametrize("name", BLOCKING)
each_binary = pytest.mark.parametrize("name", BINARY)
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.mT,
    "stepped": lambda x: x[:, ::2],
    "long rows": lambda x: x[:, 1:],
    "short rows": lambda x: x[:, :3],
    "one element": lambda x: x[1, 2],
    "empty": lambda x: x[:0],
}


def in_place(name, home=inplace):
    return lambda *operands: getattr(home, f"{name}_")(*operands, *BY_NAME[name].parameters)


def positive(name, shape=(4, 5), **options):
    return [x.abs() for x in BY_NAME[name].operands(shape, **options)]


def test_the_table_is_complete():
    assert {f"{name}_" for name in BLOCKING} == set(inplace.__all__) == {n for n in vars(inplace) if n[0] != "_"}


@each_name
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_overwrites_any_view_and_nothing_else(target, name, dtype):
    for view in VIEWS.values():
        base, *rest = positive(name, (9, 1141), dtype=dtype, device=target)
        x, others, expected = view(base), [view(y) for y in rest], base.clone()
        view(expected).copy_(BY_NAME[name](x, *others))
        version = x._version
        assert in_place(name)(x, *others) is x
        assert x._version == version + 1
        assert_same(base, expected)


@each_name
@pytest.mark.parametrize("home", [inplace, torch.ops.gradops], ids=["inplace", "raw"])
@pytest.mark.parametrize("view", ["whole", "stepped", "transposed"])
def test_every_choice_of_operands_that_require_grad(device, name, home, view):
    op, view = BY_NAME[name], VIEWS[view]
    for wanted in itertools.product([False, True], repeat=len(op.domains)):
        leaves = [x.requires_grad_(flag) for x, flag in zip(positive(name, device=device), wanted, strict=True)]
        base, others = leaves[0] * 1, [view(y)[0] for y in leaves[1:]]
        x, expected = view(base), op(view(leaves[0]), *others)
        result = in_place(name, home)(x, *others)
        overwrites = home is not inplace or not any(wanted[k] for k in BLOCKING[name])
        assert (result is x) == overwrites
        expected_base = leaves[0] * 1
        if overwrites:
            view(expected_base).copy_(expected)
        assert_same([result, base], [expected, expected_base])
        if any(wanted):
            inputs = [leaf for leaf in leaves if leaf.requires_grad]
            got, want = (
                torch.autograd.grad(y.sin().sum() + whole.cos().sum(), inputs)
                for y, whole in [(result, base), (expected, expected_base)]
            )
            torch.testing.assert_close(got, want, rtol=1e-13, atol=1e-14)


@each_name
@pytest.mark.parametrize("home", [inplace, torch.ops.gradops], ids=["inplace", "raw"])
def test_gradcheck(device, name, home):
    def function(x, *rest):
        base = x * 1
        return in_place(name, home)(base[1:], *(y[0] for y in rest)) * base[:1] + (0 if home is inplace else base[1:])

    operands = [(x / 4 + 0.5).requires_grad_() for x in positive(name, (3, 2), device=device)]
    assert gradcheck(function, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, operands, check_fwd_over_rev=True)


@each_binary
@pytest.mark.parametrize("home", [inplace, torch.ops.gradops], ids=["inplace", "raw"])
@pytest.mark.parametrize(
    "other", [lambda x: x, torch.detach, lambda x: x.mT, lambda x: x[1], lambda x: x.detach()[0, 0]]
)
def test_x_as_both_operands(target, name, home, other):
    start = positive(name, (40, 40), device=target)[0]
    expected = value_and_gradients(lambda x: BY_NAME[name](x, other(x)), [start])
    got = value_and_gradients(lambda leaf: in_place(name, home)(x := leaf * 1, other(x)), [start])
    torch.testing.assert_close(got, expected, rtol=1e-13, atol=1e-13)
    assert_same(in_place(name, home)(start, other(start)), expected[0])


def test_shifted_overlap(target):
    x = torch.arange(1000.0, device=target)
    inplace.add_(x[1:], x[:-1])
    assert x[1:].tolist() == list(range(1, 1999, 2))


def _made_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


def _view_without_grad(x):
    base = x.requires_grad_() * 1
    with torch.no_grad():
        return base[1:]


CANNOT_HOLD = {
    "a leaf that": lambda x: x.requires_grad_(),
    "a view of a leaf": lambda x: x.requires_grad_()[1:],
    "several views": lambda x: (x.requires_grad_() * 1).unbind()[0],
    "did not record": _view_without_grad,
    "share memory": lambda x: x[:1].expand(3, 5),
    "elements share": lambda x: x.flatten().unfold(0, 5, 2),
    "another type": lambda x: (x + 1).long(),
    "inference mode": _made_in_inference_mode,
}


@each_name
@pytest.mark.parametrize("reason", CANNOT_HOLD)
def test_x_cannot_hold_the_result(device, name, reason):
    start, *rest = positive(name, device=device)
    x, others = CANNOT_HOLD[reason](start), [y[0] for y in rest]
    before = x.clone()
    assert_same(in_place(name)(x, *others), BY_NAME[name](before, *others))
    with pytest.raises(RuntimeError, match=f"gradops.{name}_: cannot overwrite .: .*{reason}"):
        in_place(name, torch.ops.gradops)(x, *others)
    assert_same(x, before)


@each_binary
def test_the_other_operand_changes_the_result(device, name):
    x, y = positive(name, device=device)
    before = x.clone()
    for operands in [(x[0], y), (x[:1], y), (x.float(), y), (1.5, y), (x[0, 0], y[:1, 0])]:
        result = in_place(name)(*operands)
        assert result is not operands[0]
        assert_same(result, BY_NAME[name](*operands))
    assert_same(x, before)
    for other in [2, 1.5, y.half(), y[0, 0].cpu(), torch.tensor(2)]:
        x = before.clone()
        assert in_place(name)(x, other) is x
        assert_same(x, BY_NAME[name](before, other))
    with pytest.raises(RuntimeError, match=f"gradops.{name}: .* does not broadcast"):
        in_place(name)(x, y[:, :2])


@pytest.mark.parametrize("name", [name for name in BLOCKING if name != "atan2"])
def test_complex(device, name):
    operands = [torch.randn(3, dtype=torch.complex128, device=device) for _ in BY_NAME[name].domains]
    expected = value_and_gradients(BY_NAME[name], operands)
    torch.testing.assert_close(value_and_gradients(lambda x, *rest: in_place(name)(x * 1, *rest), operands), expected)
    result = in_place(name)(*operands)
    assert (result is operands[0]) == (name != "abs")
    torch.testing.assert_close(result, expected[0])


def test_leaves_are_overwritten_without_grad():
    for mode in [torch.no_grad, torch.inference_mode]:
        weight = torch.ones(3, requires_grad=True)
        with mode():
            assert inplace.square_(inplace.sub_(weight, torch.ones(3), alpha=4)) is weight
        assert (weight.tolist(), weight._version, weight.is_leaf) == ([9, 9, 9], 2, True)


@each_name
def test_overwriting_a_saved_tensor_raises(device, name):
    x, *rest = positive(name, device=device)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    in_place(name)(x, *rest)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_name
@pytest.mark.parametrize("home", [inplace, torch.ops.gradops], ids=["inplace", "raw"])
def test_transforms(device, name, home):
    op, operands = BY_NAME[name], tuple(positive(name, device=device))
    function = lambda x, *rest: in_place(name, home)(x * 1, *rest)  # noqa: E731
    first = lambda f: lambda *xs: f(*xs)[0]  # noqa: E731
    for transform in [func.vmap, func.functionalize, func.jacfwd, lambda f: func.vmap(func.hessian(first(f)))]:
        torch.testing.assert_close(transform(function)(*operands), transform(op)(*operands))
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x.clone(), torch.rand_like(x)) for x in operands]
        expected = forward_ad.unpack_dual(op(*duals))
        assert in_place(name, home)(*duals) is duals[0]
        assert_same(tuple(forward_ad.unpack_dual(duals[0])), tuple(expected))
    batch = operands[0].clone()
    func.vmap(in_place(name, home))(batch, *operands[1:])
    assert_same(batch, op(*operands))


def test_vmap_over_the_other_operand_alone():
    x, y = torch.rand(3), torch.rand(2, 3)
    assert_same(func.vmap(inplace.mul_, (None, 0))(x.clone(), y), x * y)


def chain(x, y):
    hidden = inplace.neg_(inplace.add_(x, y, alpha=2))
    hidden = inplace.sqrt_(inplace.abs_(inplace.div_(inplace.mul_(hidden, 3), y)))
    hidden = inplace.log_(inplace.reciprocal_(inplace.square_(inplace.pow_(hidden, y))))
    return inplace.atan2_(inplace.exp_(inplace.atan_(inplace.sub_(1, hidden))), y)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compile(device, backend, mode):
    torch.compiler.reset()
    compiled = torch.compile(chain, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 4), (5, 9)]:
        x, y = positive("add", shape, device=device)
        ours, theirs = x.clone(), x.clone()
        with mode():
            assert_same([compiled(ours, y), ours], [chain(theirs, y), theirs])
    assert_same(*(value_and_gradients(lambda x, y, f=f: f(x * 1, y), [x, y]) for f in (compiled, chain)))


@each_name
def test_opcheck(device, name):
    op = BY_NAME[name]
    arguments = op.arguments(positive(name, device=device))
    torch.library.opcheck(getattr(torch.ops.gradops, f"{name}_").default, arguments)


def test_export():
    class Chain(torch.nn.Module):
        forward = staticmethod(chain)

    x, y = positive("add")
    program = torch.export.export(Chain(), (x.clone(), y))
    for module in [program.module(), program.run_decompositions().module()]:
        ours, theirs = x.clone(), x.clone()
        assert_same([module(ours, y), ours], [chain(theirs, y), theirs])


@each_name
def test_allocates_nothing(name):
    for view in VIEWS.values():
        operands = [view(x) for x in positive(name, (9, 200))]
        with torch.profiler.profile(profile_memory=True) as profile:
            in_place(name)(*operands)
        assert not any(event.cpu_memory_usage for event in profile.events())
    with torch.profiler.profile(profile_memory=True) as profile:
        gradops.neg(torch.ones(3))
    assert any(event.cpu_memory_usage for event in profile.events())


def test_forward_over_forward_on_a_linear_operand():
    x = torch.tensor([1.0, 2.0])
    got = torch.func.jacfwd(torch.func.jacfwd(lambda x: inplace.exp_(2 * x).sum()))(x)
    torch.testing.assert_close(got, torch.diag(4 * torch.exp(2 * x)))


def test_a_number_as_the_only_operand():
    assert_same([inplace.sqrt_(4), inplace.neg_(2.5)], [torch.tensor(2.0), torch.tensor(-2.5)])

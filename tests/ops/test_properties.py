"""Property-based tests over shapes, strides and types."""

import math

import pytest
import torch
from helpers import assert_same, value_and_gradients
from op_table import FLOAT_TYPES
from reduction_table import NAMES, Case
from reduction_table import OPS as ROW_OPS

import gradops

hypothesis = pytest.importorskip("hypothesis")
from hypothesis import strategies as st  # noqa: E402

seeded = hypothesis.settings(
    derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(hypothesis.HealthCheck)
)
shapes = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 5, 33, 130]), max_size=4).filter(
    lambda shape: torch.Size(shape).numel() < 20_000
)
floats = st.floats(allow_nan=False, allow_infinity=False)


@st.composite
def tensors(draw, shape, types):
    """Any view that broadcasts to the shape: its strides may skip, overlap or be zero."""
    sizes = [size if draw(st.integers(0, 3)) else 1 for size in shape[draw(st.integers(0, min(1, len(shape)))) :]]
    dense = torch.empty_permuted(sizes, draw(st.permutations(range(len(sizes))))).stride()
    strides = [draw(st.sampled_from([stride, stride, stride, 2 * stride, 1, 0])) for stride in dense]
    offset, generator = draw(st.integers(0, 4)), torch.Generator().manual_seed(draw(st.integers(0, 9)))
    length = offset + 1 + sum(size * stride for size, stride in zip(sizes, strides, strict=True))
    storage = (3 * torch.randn(length, generator=generator)).to(draw(st.sampled_from(types)))
    return storage.as_strided(sizes, strides, offset)


def assert_like_dense_floats(function, inputs):
    """The inputs are converted, unless all have one half type: that has kernels of its own."""
    result = function(*inputs)
    if result.itemsize == 2 and all(x.dtype == result.dtype or x.dim() == 0 for x in inputs):
        dense = [x.expand(result.shape).flatten().clone() if x.dim() else x for x in inputs]
    else:
        computes_in = torch.promote_types(result.dtype, torch.float32)
        dense = [x.to(computes_in).flatten().clone() for x in torch.broadcast_tensors(*inputs)]
    assert_same(result, function(*dense).to(result.dtype).view(result.shape))


@seeded
@hypothesis.given(data=st.data())
def test_layout_and_type_do_not_change_the_result(target, op, data):
    shape = data.draw(shapes)
    types = FLOAT_TYPES + ([] if op.keeps_integers else [torch.int32, torch.bool])
    grad, *operands = (data.draw(tensors(shape, types)) for _ in range(1 + len(op.domains)))
    operands = [
        torch.empty(0, dtype=x.dtype, device=target).set_(
            x.untyped_storage().to(device=torch.device(target)), x.storage_offset(), x.shape, x.stride()
        )
        for x in operands
    ]
    value = op(*operands)
    assert_like_dense_floats(op, operands)
    on_meta = op(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in operands))
    assert (on_meta.shape, on_meta.stride(), on_meta.dtype) == (value.shape, value.stride(), value.dtype)
    if len(operands) == 1:
        assert_like_dense_floats(lambda *inputs: op.backward(*inputs)[0], [grad.to(target), *operands])


@hypothesis.settings(seeded, max_examples=400)
@hypothesis.given(x=floats, y=floats.filter(bool))
def test_mod_is_pythons(target, x, y):
    assert gradops.mod(torch.tensor(x, dtype=torch.float64, device=target), y).item() == x % y


@hypothesis.settings(seeded, max_examples=200)
@hypothesis.given(x=floats, y=floats)
def test_identities_of_partials(target, x, y):
    point = torch.tensor([x, y], dtype=torch.float64, device=target)
    _, cos, sin = value_and_gradients(gradops.hypot, point)
    assert (cos**2 + sin**2).item() == pytest.approx(1 if x or y else 0, rel=2e-15, abs=0)
    assert sum(value_and_gradients(gradops.logaddexp, point)[1:]).item() == pytest.approx(1, rel=1e-15, abs=0)
    assert sum(y.item() ** 2 for y in value_and_gradients(gradops.sin, point[:1])) == pytest.approx(1, rel=2e-15, abs=0)


@pytest.mark.parametrize("name", NAMES)
@hypothesis.settings(seeded, max_examples=60)
@hypothesis.given(data=st.data())
def test_reductions_over_any_dimensions_and_strides(target, name, data):
    """The same bits as on the rows of a matrix, whose accuracy test_reductions.py checks."""

    def as_rows(x):
        kept = [d for d in range(len(shape)) if d not in dims]
        return x.permute([*kept, *sorted(dims)]).reshape(-1, math.prod(shape[d] for d in dims)).contiguous()

    shape = data.draw(st.lists(st.sampled_from([2, 3, 4, 19]), min_size=1, max_size=4))
    several = any(isinstance(options.get("dim"), tuple) for options in ROW_OPS[name].calls)
    dims = data.draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))[: None if several else 1]
    case = Case(name, {"dim": dims, "keepdim": data.draw(st.booleans())} if several else {"dim": dims[0] - len(shape)})
    operands = []
    for x in case.random(shape, torch.float32, target):
        order = data.draw(st.permutations(range(len(shape))))
        operands.append(x.permute(order).contiguous().permute([order.index(d) for d in range(len(shape))]))
    grad = torch.randn_like(case.in_torch(*operands))
    value, *gradients = value_and_gradients(case, operands, grad)
    for_results = as_rows if list(value.shape) == shape else torch.flatten
    assert_same(
        [for_results(value), *map(as_rows, gradients)],
        value_and_gradients(Case(name, {"dim": 1}), map(as_rows, operands), for_results(grad)),
    )
    direct = getattr(gradops, f"{name}_backward")(grad, *operands, **case.options)
    assert_same(list(direct) if len(operands) > 1 else [direct], gradients)

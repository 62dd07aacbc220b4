"""The rules within Inductor's own loops."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_runs, assert_same, value_and_gradients
from op_table import FLOAT_TYPES, OPS
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from truth import hard_points

import gradops
from gradops import inplace
from gradops._integrations.inductor import conditions

EDGES = [0.0, -0.0, 1.0, -1.0, float("inf"), -float("inf"), float("nan"), 1e-44]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_and_run(function, operands, **options):
    """The value and the gradients, and the generated code of each graph."""
    return run_and_get_code(value_and_gradients, torch.compile(function, fullgraph=True, **options), operands)


def opaque_calls(sources):
    return [name for source in sources for name in re.findall(r"^ *buf\d+ = torch.ops.gradops.(\w+)", source, re.M)]


def kernel_count(source):
    return len(re.findall(r"async_compile.(?:cpp_pybinding|triton)\(", source))


def values_and_products(grad, operands, ops):
    """A graph without autograd, which compiles sooner. Its backward ops are the ones that autograd calls."""
    return [[op(*xs), *op.backward(grad, *xs)] for op, xs in zip(ops, operands, strict=True)]


def hard_operands(op, dtype, count, device):
    edges = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=torch.float64)] * 2)[:, [0, 1, 0][: len(op.domains)]]
    points = torch.tensor(hard_points(op, dtype, count - len(edges), order=1, seed=0), dtype=torch.float64)
    return [x.contiguous() for x in torch.cat([edges, points]).to(device, dtype).T]


def assert_within_one_ulp(got, exact):
    info = torch.finfo(got.dtype)
    assert_same(got.isnan(), exact.isnan())
    got, exact = (y.double().nan_to_num(0).clamp(-info.max, info.max) for y in (got, exact))
    is_flushed = (exact.abs() < 2.0**-126) & (got == 0)  # which truth.ulps allows under float32's normal numbers
    assert (is_flushed | ((got - exact).abs() <= info.eps * 2 ** exact.abs().clamp(min=info.tiny).log2().floor())).all()


# Each type on the widest registers, then AVX2, and no vectors. The other cases would repeat these.
@pytest.mark.parametrize(
    ("dtype", "bits", "stride"),
    [
        (FLOAT_TYPES[1], None, 1),
        (FLOAT_TYPES[2], None, 4),
        (FLOAT_TYPES[3], 256, 4),
        (FLOAT_TYPES[0], 256, 3),
        (FLOAT_TYPES[0], 1, 3),
    ],
    ids=str,
)
def test_the_results_are_those_of_the_kernels(device, dtype, bits, stride):
    """mpmath vouches for the kernels. test_compile.py has every op in float32, with dynamic shapes and their tails."""
    ops = [op for op in OPS if op.is_fused][FLOAT_TYPES.index(dtype) % stride :: stride]
    operands = [hard_operands(op, dtype, 192, device) for op in ops]
    grad = torch.tensor([1, 0, -3, 1e4, 1e-4, 1, 1], dtype=dtype, device=device).repeat(28)[:192]
    with config.patch({"cpp.simdlen": bits}):
        results, sources = run_and_get_code(torch.compile(values_and_products, fullgraph=True), grad, operands, ops)
    assert not opaque_calls(sources)
    wide = torch.float64 if dtype.itemsize == 2 else dtype
    expected = values_and_products(grad.to(wide), [[x.to(wide) for x in xs] for xs in operands], ops)
    for op, got, exact in zip(ops, results, expected, strict=True):
        for y, want in zip(got, exact, strict=True):
            if dtype.itemsize == 2:
                assert_within_one_ulp(y, want)
            else:
                assert_same({str(op): y}, {str(op): want})
                assert torch.equal(y.signbit()[y == 0], want.signbit()[y == 0]), op


def chain_of_ten(x, y):
    h = gradops.softplus(gradops.mul(gradops.gelu(x), gradops.sigmoid(y)), 2.0)
    h = gradops.atan2(gradops.log1p(h), gradops.exp(y) + 1)
    return gradops.tanh(gradops.pow(gradops.erf(h), 3))


def test_a_chain_of_ten_is_one_kernel_each_way(device):
    operands = list(torch.randn(2, 1003, device=device))
    results, sources = compile_and_run(chain_of_ten, operands)
    assert [kernel_count(source) for source in sources] == [1, 1]
    assert opaque_calls(sources) == ["_follows_pole"]  # the last tanh asks what follows the compiled code
    if device == "cpu":
        assert [source.count("for(int64_t x0=") for source in sources] == [1, 1]
    torch.testing.assert_close(results, value_and_gradients(chain_of_ten, operands))


def test_numbers_types_and_in_place_ops(device):
    def model(x, whole, flags, half):
        overwritten = x * 3
        inplace.exp_(inplace.mul_(overwritten[:, :5], whole[:5]))
        numbers = [gradops.pow(x, 2), gradops.pow(x, 2.5), gradops.pow(2, x), gradops.div(x, x.shape[0])]
        numbers += [gradops.add(x, whole, x.shape[1]), gradops.clip(x, max=0.5), gradops.copysign(x, -0.0)]
        extreme = [gradops.softplus(x * 100, 0.7), gradops.softplus(x, 1e-50), gradops.smooth_l1(x, 1e30)]
        mixed = [gradops.sin(whole), gradops.hypot(x, flags), gradops.mul(half, x[0, 0]), gradops.atan2(half, x)]
        return [
            overwritten,
            *numbers,
            *extreme,
            *mixed,
            gradops.mod(whole, 3),
            gradops.exp(x[0, 0]),
            gradops.log(x[:0]),
        ]

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, columns in [(3, 7), (4, 37)]:
        x, whole = torch.rand(rows, columns, device=device), torch.arange(columns, device=device) - 2
        operands = [x, whole, whole > 1, torch.randn(rows, 1, device=device, dtype=torch.bfloat16)]
        if rows == 3:
            assert opaque_calls(run_and_get_code(compiled, *operands)[1]) == ["mod"]  # it gives integers
        assert_same(compiled(*operands), model(*operands))


def test_reductions_fuse_and_keep_the_zero_rule(device):
    def loss(x, scale):
        return (torch.where(x > 0, torch.sqrt(x), 0) * torch.exp(scale)).sum(-1)

    operands = [torch.randn(9, 50, device=device).relu(), torch.randn(50, device=device)]
    with gradops.patch():
        results, sources = compile_and_run(loss, operands)
        torch.testing.assert_close(results, value_and_gradients(loss, operands))
    assert results[1].isfinite().all()
    assert not opaque_calls(sources)


def test_the_patch_also_fuses_what_is_not_differentiated():
    """So the backward formula of the loss shares its sigmoid with the model."""

    def loss(x):
        return F.binary_cross_entropy_with_logits(x, counts.lgamma(), reduction="none") * x.sigmoid()

    counts, operands = torch.rand(64) + 3, [torch.randn(64)]
    with gradops.patch():
        results, (forward, backward) = compile_and_run(loss, operands)
    torch.testing.assert_close(results, value_and_gradients(loss, operands))
    assert "/* lgamma */" in forward
    assert ".neg().exp()" not in backward


def test_the_patch_keeps_the_norm_for_its_gradient():
    compiled, x = torch.compile(lambda x: x.norm(dim=-1)), torch.tensor([[3e-30, 4e-30], [3e30, 4e30]])
    assert not value_and_gradients(compiled, [x])[1].any()
    with gradops.patch():
        torch.testing.assert_close(value_and_gradients(compiled, [x])[1], torch.tensor([[0.6, 0.8]] * 2))


def test_higher_orders_and_forward_mode(device):
    def derivatives(x):
        slope = torch.func.grad(lambda x: (gradops.mish(x) * gradops.softplus(x, 0.3)).sum())
        second = torch.func.grad(lambda x: slope(x).sum())
        return second(x), torch.func.grad(lambda x: second(x).sum())(x), torch.func.jvp(slope, (x,), (x,))[1]

    x = torch.randn(40, dtype=torch.float64, device=device)
    results, sources = run_and_get_code(torch.compile(derivatives, fullgraph=True), x)
    assert not opaque_calls(sources)
    torch.testing.assert_close(results, derivatives(x), rtol=1e-13, atol=1e-14)


def test_a_patched_graph_saves_no_more_than_a_stock_one():
    def saved_bytes():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            torch.compile(lambda x: F.silu(x.sin() * x.exp()).tanh().log1p())(torch.rand(1024, requires_grad=True))
        return sum(sizes)

    assert 0 < gradops.patch()(saved_bytes)() <= saved_bytes()


def test_a_patched_backward_pass_allocates_no_more_than_a_stock_one():
    def allocations():
        operands = list(torch.randn(3, 64, 64))
        _, (_, backward) = compile_and_run(lambda x, a, b: (F.silu(x @ a) * (x @ b)) @ x, operands)
        return len(re.findall(r"buf\d+ = empty_strided", backward))

    assert 0 < gradops.patch()(allocations)() <= allocations()


@pytest.mark.parametrize(
    "flag", [{"cpp.enable_unsafe_math_opt_flag": True}, {"cpp.enable_floating_point_contract_flag": "fast"}], ids=str
)
def test_unsafe_flags_keep_the_ops_opaque(flag):
    conditions.warn_once.cache_clear()
    x = torch.randn(40) * 10
    with config.patch({**flag, "force_disable_caches": True}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, sources = run_and_get_code(torch.compile(lambda x: gradops.sin(gradops.expm1(x))), x)
    assert sum("do not fuse" in str(warning.message) for warning in caught) == 1
    assert opaque_calls(sources) == ["expm1", "sin"]
    assert_same(result, gradops.sin(gradops.expm1(x)))


def test_a_cached_graph_serves_only_its_own_build_and_switch(monkeypatch):
    def generated():
        torch.compiler.reset()
        return run_and_get_code(torch.compile(lambda x: gradops.erf(x)), torch.ones(16))[1]

    assert conditions.build_id() in generated()[0]
    another = f"not {conditions.build_id()}"  # other builds share the cache
    monkeypatch.setattr(conditions, "build_id", lambda: another)
    assert f"// gradops {another}" in generated()[0]
    monkeypatch.setenv("GRADOPS_FUSE", "0")
    assert opaque_calls(generated()) == ["erf"]


def test_a_graph_without_our_ops_is_the_same_code():
    script = """
import sys, torch
from torch._inductor.utils import run_and_get_code
def generate():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: (x.sin() * y.exp()).tanh().sum(0))
    operands = [torch.ones(4, 32, requires_grad=True), torch.ones(32, requires_grad=True)]
    sources = run_and_get_code(lambda: compiled(*operands).sum().backward())[1]
    return [line for source in sources for line in source.splitlines() if not line.startswith("# AOT ID")]
stock = generate()
import gradops
assert generate() == stock and len(stock) > 100
"""
    assert_runs(script, TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")


def test_a_missing_part_of_inductor_gives_one_warning():
    script = """
import warnings, torch, torch._inductor.compile_fx
del torch._inductor.lowering.maybe_copy_cpu_scalar
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import gradops
    x = torch.randn(9)
    assert torch.equal(torch.compile(lambda x: gradops.tanh(gradops.exp(x)))(x), gradops.tanh(gradops.exp(x)))
print(*(warning.message for warning in caught if "gradops" in str(warning.message)), sep="\\n")
"""
    (warning,) = assert_runs(script).splitlines()
    assert "maybe_copy_cpu_scalar" in warning


def test_an_aot_inductor_package(tmp_path, device):
    class Model(torch.nn.Module):
        def forward(self, x):
            h = F.normalize(F.gelu(x), dim=-1) + gradops.log_ndtr(x)
            return torch.linalg.inv(h + 9 * torch.eye(3, device=x.device)), gradops.softplus(h, 2.0).logsumexp(-1)

    x = torch.randn(50, 3, 3, device=device)
    with gradops.patch():
        program = torch.export.export(Model(), (x[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.testing.assert_close(tuple(torch._inductor.aoti_load_package(package)(x)), Model()(x))


def test_the_longest_rules_are_called_and_not_fused():
    def function(a, p):
        return gradops.betainc(a, 2 * a, p).sin()

    operands = [torch.rand(5) + 1, torch.rand(5)]
    got, sources = compile_and_run(function, operands)
    assert opaque_calls(sources) == ["betainc", "_betainc_backward_xyz"]
    torch.testing.assert_close(got, value_and_gradients(function, operands))


def test_what_depends_only_on_a_row_leaves_the_inner_loop():
    def function(x, scale):
        return x / gradops.clip(scale, 0.5)

    operands = [torch.randn(64, 64), torch.rand(64, 1)]
    got, sources = compile_and_run(function, operands)
    torch.testing.assert_close(got, value_and_gradients(function, operands))
    assert "/* clip */" in "".join(sources) and not re.search(r"on_scalars<[^>]*clip", "".join(sources))


@pytest.mark.parametrize(("shape", "dynamic"), [((3, 2050), False), ((1030, 32), False), ((7, 11), True)])
def test_a_costly_loop_takes_several_registers_at_once(shape, dynamic):
    def function(ops, x, y):
        return ops.sigmoid(x - y).sum(-1) + ops.tanh(x).sum(0).mean() + ops.exp(x[:, ::2]).mean() + ops.sin(x).mean()

    x, y = torch.randn(shape), torch.randn(shape[-1])
    got, sources = compile_and_run(lambda x, y: function(gradops, x, y), [x, y], dynamic=dynamic)
    expected = value_and_gradients(lambda x, y: function(torch, x, y), [x.double(), y.double()])
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert re.search(r"VectorizedN<float, ?[24]>", sources[0])


def test_an_operand_of_several_kernels_is_computed_once():
    def function(x):
        y = x + torch.eye(2)
        return gradops.linalg.inv(y).sum((1, 2)) + gradops.linalg.det(y)

    _, sources = compile_and_run(function, [torch.rand(5, 2, 2) / 4])
    assert len(set(re.findall(r"gradops\._matrices_(?:inv|lu|det)\.default\((\w+)", sources[0]))) == 1

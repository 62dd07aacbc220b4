"""The rules within Triton's kernels, as far as that goes without a GPU. With one, test_fusion.py runs them."""

import re
import runpy
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import gradops
from gradops import _C, _build_info

if not _build_info.CUDA:
    pytest.skip("gradops was built without CUDA", allow_module_level=True)

triton = pytest.importorskip("triton")

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
)


def assert_compiles_without_spills(folder, text, signature, constants, architecture):
    """`text` is one function. It runs in four warps."""
    from triton.backends.compiler import GPUTarget

    path = folder / f"kernel_{len(text)}.py"  # Python caches the source of a path
    path.write_text(f"import triton\nimport triton.language as tl\n@triton.jit\n{text}")
    function = runpy.run_path(str(path))[re.match(r"def (\w+)", text)[1]]
    source = triton.compiler.ASTSource(function, signature, constants)
    (folder / "kernel.cubin").write_bytes(triton.compile(source, GPUTarget("cuda", architecture, 32)).asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.findall(r"STACK:(\d+)", usage) == ["0"], usage


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rule", [rule for rule in _C.rules() if not rule.stands_alone], ids=lambda rule: rule.name)
def test_triton_compiles_every_step(tmp_path, rule, dtype, architecture):
    from gradops._integrations.inductor import ptx

    def statement(grad_mask):
        count = rule.operand_count + bool(grad_mask) + len(rule.parameters) + rule.has_wide_parameter
        text, constraints = ptx.assembly(rule.family, rule.index, grad_mask, dtype), ptx.constraints(count, dtype)
        inputs = ", ".join(f"tl.load(at + {128 * k})" for k in range(count))
        result = f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{inputs}], at.dtype.element_ty, True, 1)"
        return f"tl.store(at, {result})"

    has_value = not rule.output_of and ((rule.name, "") in rule.ops or not rule.ops)  # one with no ops has only that
    grad_masks = {1 << k for k in range(rule.operand_count if rule.ops else 0)} | ({0} if has_value else set())
    assert grad_masks
    for of_direction in filter(None, [grad_masks & {0}, grad_masks - {0}]):
        lines = ["def steps(data):", "at = data + tl.arange(0, 128)", *map(statement, sorted(of_direction))]
        signature = {"data": f"*fp{8 * dtype.itemsize}"}
        assert_compiles_without_spills(tmp_path, "\n    ".join(lines), signature, {}, architecture)


@pytest.fixture
def _pretended_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "_get_device_properties", lambda index: H100, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (H100.major, H100.minor))
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")


def generated_code(function, *descriptions):
    """What Inductor makes of fake CUDA tensors, each of a shape and a type."""
    from torch._inductor.compile_fx import GraphLowering, V
    from torch._inductor.debug import DebugContext

    with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()) as mode:
        operands = [torch.empty(shape, dtype=dtype, device="cuda:0") for shape, dtype in descriptions]
    graph = make_fx(function, tracing_mode="fake")(*operands)
    lowering = GraphLowering(graph, operands, shape_env=mode.shape_env)
    with V.set_fake_mode(mode), V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
        lowering.run(*operands)
        return lowering.codegen()[0].value


def only_kernel(code):
    (text,) = re.findall(r"^@triton.jit\n(def triton_.*?)(?:'''|\n\n\n)", code, re.M | re.S)
    signature = dict(re.findall(r"'(\w+)': '([\w*]+)'", re.search(r"'signature': \{(.*?)\}", code)[1]))
    return text, signature


@pytest.mark.usefixtures("_pretended_gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_inductor_makes_one_kernel_of_a_chain(tmp_path, dtype):
    def chain(grad, x, bias):
        h = gradops.softplus(gradops.mul(gradops.gelu(x + bias), 3), 2.0)
        return [gradops.tanh_backward(grad, gradops.atan2(h, x)) + gradops.pow(h, 2)]

    code = generated_code(chain, ((64, 96), dtype), ((64, 96), dtype), ((96,), dtype))
    assert not re.search(r"^ *buf\d+ = torch.ops.gradops", code, re.M)
    text, signature = only_kernel(code)
    assert text.count("tl.inline_asm_elementwise") == 6
    assert_compiles_without_spills(tmp_path, text, signature, {"XBLOCK": 512}, 90)


@pytest.mark.usefixtures("_pretended_gpu")
def test_a_negative_zero_is_no_constant_of_triton(tmp_path):
    """Triton would make it positive."""
    code = generated_code(lambda x: gradops.copysign(x, -0.0), ((64,), torch.float32))
    text, signature = only_kernel(code)
    assert "neg.f32" in text and "-0.0" not in text
    assert_compiles_without_spills(tmp_path, text, signature, {"XBLOCK": 64}, 90)

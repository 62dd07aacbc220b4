"""Loading, threads and memory."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_runs, assert_same, run_python, value_and_gradients
from op_table import OPS
from truth import computed

import gradops
from gradops import _C


def test_import_loads_no_other_part_of_torch():
    script = "import sys, torch; before = set(sys.modules); import gradops; print(*set(sys.modules) - before)"
    assert [name for name in assert_runs(script).split() if name.startswith(("torch", "sympy"))] == []


@pytest.mark.parametrize("name", _C.instruction_sets())
def test_environment_forces_an_instruction_set(name):
    assert assert_runs("from gradops import _C; print(_C.instruction_set())", GRADOPS_ISA=name).strip() == name


def test_unknown_instruction_set_lists_the_choices():
    result = run_python("import gradops", GRADOPS_ISA="mmx")
    assert "GRADOPS_ISA is set, but this CPU has no instruction set 'mmx'; it can run" in result.stderr


def test_another_torch_gets_the_command_that_fixes_it():
    result = run_python("import torch; torch.__version__ = '9.9.9'; import gradops")
    assert "but this is 9.9.9: run `pip install" in result.stderr


def test_one_openmp_runtime_and_it_is_used():
    script = """
import os, torch, gradops
torch.set_num_threads(3)
x = torch.empty(1 << 20)
before = len(os.listdir("/proc/self/task"))
gradops.tanh(x)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line or "/libomp" in line}
print(len(os.listdir("/proc/self/task")) - before, len(runtimes))
"""
    assert assert_runs(script).split() == ["2", "1"]


def test_many_python_threads():
    def everything(_):
        return [
            y for op in OPS for order in (1, min(2, op.highest_order)) for y in computed(op, op.operands((300,)), order)
        ]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(everything, range(8)))
    assert_same(results, [everything(0)] * 8)


def test_one_graph_from_many_threads():
    x = torch.rand(100, requires_grad=True)
    y = gradops.hypot(gradops.exp(x), x).sum()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: torch.autograd.grad(y, x, retain_graph=True), range(200)))
    assert_same(results, [torch.autograd.grad(y, x)] * 200)


def test_ops_release_the_gil():
    """With no forced switches, the other thread can run only while this one has let go."""
    x, go, ran, interval = torch.rand(1 << 20), threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(gradops.lgamma(x) is not None and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_graphs_hold_no_cycles(op):
    operands = op.operands(grad=True)
    gc.disable()
    try:
        value = op(*operands)
        gradients = torch.autograd.grad(value.sum(), operands, create_graph=True)
        storages = [weakref.ref(x.untyped_storage()) for x in [value, *operands]]
        del value, operands, gradients
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer holds on to freed memory")
def test_a_long_loop_leaks_nothing():
    def resident_after(rounds):
        for _ in range(rounds):
            for op, operands in zip(OPS, inputs, strict=True):
                value_and_gradients(op, operands)
                computed(op, operands, min(2, op.highest_order))
        with open("/proc/self/statm") as counts:
            return int(counts.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    inputs = [op.operands() for op in OPS]
    warm = resident_after(20)
    assert resident_after(300) - warm < 1 << 20  # over 100,000 calls, so under 10 bytes each


@pytest.mark.parametrize("step", ["gradops.tanh(y)", "gradops.relu(y)", "gradops.hypot(y, y)"])
def test_a_deep_graph_is_freed_without_overflowing_the_stack(step):
    assert_runs(f"""
import torch, gradops
y = torch.ones(1, requires_grad=True)
for _ in range(100_000):
    y = {step}
del y
""")

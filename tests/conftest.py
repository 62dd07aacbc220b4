import inspect

import pytest
import torch
from op_table import BINARY_OPS, OPS, STOCK_OPS

from gradops import _C, _build_info

GPUS = ["cuda"] if _build_info.CUDA and torch.cuda.is_available() else []


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also test over 2^31 elements, which takes 14 GB")
    parser.addoption(
        "--fail-aloud", action="store_true", help="print each failure at once, for a run that may be cut off"
    )
    parser.addoption("--part", default="1/1", help="K/N runs every Nth of the selected tests, from the Kth on")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, count = map(int, config.getoption("--part").split("/"))
    items[:] = items[part - 1 :: count]


def pytest_exception_interact(node, call):
    if node.config.getoption("--fail-aloud"):
        reason = " ".join(call.excinfo.exconly().split())[:300]
        node.config.get_terminal_writer().line(f"\nFAILED {node.nodeid}: {reason}")


def pytest_pycollect_makeitem(obj):
    """Without a GPU, a test that takes `gpu` has no cases."""
    return [] if not GPUS and inspect.isfunction(obj) and "gpu" in inspect.signature(obj).parameters else None


def pytest_terminal_summary(terminalreporter):
    if not GPUS:
        reason = "torch sees no GPU" if _build_info.CUDA else "gradops was built without CUDA"
        terminalreporter.write_line(f"The cases that need a GPU were left out, because {reason}.")


def pytest_generate_tests(metafunc):
    """A test that takes one of these names runs for each such row of the table."""
    for name, rows in {"op": OPS, "stock_op": STOCK_OPS, "binary_op": BINARY_OPS}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, rows, ids=str)


@pytest.fixture(autouse=True)
def _route_every_class_of_call_on_a_gpu():
    """The tests' tensors are small, and are to reach the kernels all the same."""
    _C.override_gpu_classes(routes_all=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return request.param


@pytest.fixture(params=["seen", "unseen"])
def sees_numbers(request, _route_every_class_of_call_on_a_gpu):
    """Runs a test on the CPU a second time, with the patch acting as on a GPU, where it cannot look at a tensor."""
    _C.override_gpu_classes(routes_all=True, holds_for_all_devices=request.param == "unseen")
    yield request.param == "seen"
    _C.override_gpu_classes(routes_all=True)


@pytest.fixture(params=GPUS)
def gpu(request):
    return request.param


@pytest.fixture(params=[*_C.instruction_sets(), *GPUS])
def target(request):
    """A device, once for each instruction set of this CPU. A build with the CUDA simulator lists that as one."""
    before = _C.instruction_set()
    if request.param != "cuda":
        _C.use_instruction_set(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    _C.use_instruction_set(before)
